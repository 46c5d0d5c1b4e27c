"""GPU code generation: one set of schedules, written out by TVM as CUDA or as WGSL."""

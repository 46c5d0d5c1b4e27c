"""What the compiler writes and the runtime reads: the file, its manifest and the native ABI."""

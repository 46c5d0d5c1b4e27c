"""What a graph's value can be besides a plain tensor, and the tensors that stand for it."""

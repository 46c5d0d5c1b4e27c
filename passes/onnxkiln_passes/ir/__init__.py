"""The typed SSA IR: sizes, scalar formulas, graphs, and the ops that build them."""

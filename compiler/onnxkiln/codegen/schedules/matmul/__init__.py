"""Matrix products, and whatever else is computed as one, on a register tile."""

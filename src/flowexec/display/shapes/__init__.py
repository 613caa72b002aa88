"""What follows from inferred shapes: the memory that a step takes, and where each size is from."""

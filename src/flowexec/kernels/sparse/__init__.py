"""Ops on ragged and sparse tensors, each of which is held as a few dense ones."""

"""Ops on strings, and the tables, ragged and sparse tensors that models prepare text with."""

"""Graphs, their nodes and tensors, and the ways to add to them."""

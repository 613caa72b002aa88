"""Ops that make tensors, or move their elements without calculating."""

"""Ops that calculate: elementwise functions, reductions, products and transforms."""

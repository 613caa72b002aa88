"""Definitions that every layer shares: errors, dtypes, shapes, ops, kernels, the registry."""

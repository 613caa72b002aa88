"""Definitions that every layer shares: errors, dtypes, shapes, ops, kernels, the registry."""

import time

# The cache compares this with the sources' times, to learn whether they are the code that runs.
IMPORTED_AT_NS = time.time_ns()

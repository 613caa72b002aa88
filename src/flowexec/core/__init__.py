"""This package holds the definitions that every other layer shares.

Read it in this order:

1. `errors` is the exception tree, and `options` checks the numbers that users pass as options.
2. `types` describes values: dtypes, shapes, symbolic sizes, and how users' data becomes an array.
3. `ops` describes operations: their definitions, shape functions, kernels and compiled forms.
4. `system` wraps the process and the machine: threads, forks, files and the cache. Look its modules
   up as you meet them.

These invariants hold throughout:

- Nothing here imports another layer, so nothing here knows of a graph, a plan or a session.
- Code that rejects an input raises an `OpError` with the reason alone. The layer that knows the
  node adds the location, with `errors.locate`.
- `import flowexec` loads much of this package, so a module that it loads imports slow dependencies
  inside the functions that need them.
- An `__init__.py` does not import its own submodules, because threads that race to the first import
  of such a package can deadlock. `types.dims` and `ops.lowering` are safe exceptions, since
  `import flowexec` loads them.
"""

import time

# The cache compares this with the times of the source files, to detect a change since the import.
IMPORTED_AT_NS = time.time_ns()

"""This package wraps the process and the machine for the other layers.

Its modules are mostly independent, so read each one when you meet it:

- `threads` starts threads, `workers` pools them, and `cores` says how many may compute at once.
- `forks` resets locks and thread state in a forked child.
- `cache` is the cache on disk, `memo` is a small cache in memory, and `files` writes atomically.
- `source` finds the user's line for an error, and `progress` reports a long job on the terminal.
- `cpython` exposes CPython's and NumPy's binary interfaces, `collector` pauses the garbage
  collector, and `notation` defines protobuf messages.

These invariants hold throughout:

- Every thread that starts here is a daemon, so none can keep the process from exiting.
- Neither threads nor the locks that they hold survive `fork`, so an object that keeps them derives
  from `forks.ForkAware`.
- A fault in the cache on disk is a miss, and never an error.
"""

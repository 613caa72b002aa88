"""From fetches and feeds to a plan.

`passes.pruning` makes a program (`ir`) of a graph, and `plan.make_plan` does the rest, in order:

1. `passes.simplify` rewrites the program with small rules.
2. `passes.partition` cuts it into regions of built-in nodes, and the kernels between them.
3. `fusion` finds the segments of each region, and has a `backend` compile them.
4. `codegen` writes each region as a Python function, with a line for each node or segment.

All of that happens before a step, and depends on no real shape. The package imports no back end:
the session hands them in.
"""

"""This package calls one unit of a plan, in each of the ways that a unit can run.

Read `call` first. It has sync kernels, regions on a worker, and the base class of the rest:

    coroutine   an `async def` kernel, in a task
    callback    an `AsyncOpKernel`, which calls `done`
    chain       a run of C and C++ kernels
    subgraphs   a control-flow node, whose subgraphs become frames of the step

A call that has been added to a scope ends exactly once, in `Scope.end_call`.
"""

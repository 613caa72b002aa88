"""Running a plan: steps, kernel calls, event loops, and the lifetime of kernels.

The way through it, for one awaited step:

    lifecycle   admits the step, queues it, waits while it runs, and unwinds it if it stops
    step        starts the units of the plan as their inputs become ready, which a `frame` counts
    straight    takes the place of `step` if the order of the units is known beforehand
    calls/      call one kernel each, inline, on a worker, in a task or with a callback
    scope       is where every call ends, on any thread; it wakes the step through `wakers`

Invariants:

- A step has one *driver*, the caller's thread or task. Only the driver touches its frames.
- Every call belongs to one scope, and ends there exactly once. A scope's first failure wins.
- Failing and waking take no lock, and ending only reentrant ones, so a finalizer may do them.
- A kernel is closed only when no step can call it and no call of it is running.

What can be decided for a plan is decided once, in `binding`. `policies/` stand between a node and
its kernel. `stalls` and `deadlocks` end the waits that nothing else would end.
"""

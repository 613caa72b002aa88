"""This package runs plans: it starts kernels, waits for them, cancels them and closes them.

A *step* is one run of a plan. Its *driver* is the caller's thread or task. To follow an awaited
step from its feeds to a kernel and back, start in `session/executable.py`, and then read:

    lifecycle   admits the step, queues it, awaits its work, and unwinds it if it stops
    step        is that work: it starts each unit once the unit's inputs exist
    frame       holds the values, and counts the inputs that each unit still lacks
    calls/      calls one kernel: inline, on a worker thread, in a task or with a callback
    hosting/    passes the inputs to the user's code, and checks its outputs
    scope       takes the call's end or failure, on any thread, and wakes the driver
    wakers      is how the driver sleeps and is woken

Invariants:

- Only the driver touches a step's frames.
- Every call belongs to one scope, and ends there exactly once. A scope's first failure wins.
- Failing a scope and waking a driver take no lock, and ending a call takes only reentrant locks. A
  finalizer may therefore do any of the three.
- A kernel is closed only when no step can call it and none of its calls is running.

The other modules can be read as they are needed:

    binding     constructs kernels, and decides once for each plan how its units are called
    straight    replaces `step` with generated code, if the order of the units is fixed
    policies/   puts limits, retries, batches and caches between a node and its kernel
    runtime     holds what a session keeps between steps, and `shutdown` closes it
    step_queue  enforces `max_steps`
    stalls      ends the waits that nothing else would end, with `deadlocks` and `watchdog`
    watching/   traces steps and checks their numbers; `counters` and `telemetry` count them

A run is *nested* if a kernel started it. A step or a call is *stranded* if its event loop has
closed, and a call is *left behind* if it is still running after its step's caller has left.
"""

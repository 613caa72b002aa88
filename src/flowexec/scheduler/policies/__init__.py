"""This package applies a node's policies: its limit, timeout, batch, retries, cache and fallback.

A node with policies makes a `Request` for its outputs, and hands it to a pipeline of *stages*. Each
stage either answers the request, or makes requests of its own to the next stage:

    fallback, budget -> cache -> retries -> batch -> limit -> timeout -> an attempt at the kernel

Invariants:

- A request ends exactly once. It is either *settled*, with outputs or an error, or *withdrawn*.
- A stage never blocks. It runs on whichever thread caused the event: a step's driver, a timer's
  loop, or the worker of a kernel that has ended.
- A stage therefore calls no kernel itself, and has a helper thread go through large inputs. An
  `Attempt` sends the call to the loop, worker or driver that suits the kernel.
- Past a cache or a batch, requests belong to a `SharedScope` and not to any caller's step.

Read `request` first, then `policy_call` (the step's side), `stages` (which builds the pipeline) and
`attempt` (the kernel's side). The stages themselves are in `recovery`, `caching`, `batching` and
`limits`, and `sharing` has what caches and batches have in common. `bodies` runs the subgraph of an
`fx.batched` or `fx.guarded` node as the kernel.
"""

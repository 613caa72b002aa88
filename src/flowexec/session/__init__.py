"""This package turns fetches and feeds into cached plans, and runs of those plans into results.

To follow a call, read these in order, and then `scheduler/`:

    session      `Session.run`, which resolves `fetches` and finds the plan in its cache
    compiled     `CompiledFunction`, whose one plan is made by its `preparation`
    executable   checks the `feeds`, and chooses the cheapest way to run a step of the plan
    shortcut     generated code that skips those layers when the arrays need no conversion

Streams come next. `stream` and `async_stream` are the iterators, over either a `window` of
`item_steps` for `map`, or one `streamed_step` and its `emissions`.

Invariants:

- Callers that need the same plan at the same time share one planning of it (`planning`).
- Every call advances the session's two counters, on its way in and on its way out. `close` and
  `stats` rely on that, since a small plan runs with no `Step`.
- Blocking and awaited calls share their coroutines, and differ in `is_awaited`.
"""

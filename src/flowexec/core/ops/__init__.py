"""This package defines what an op is. The built-in ops themselves are in `flowexec.kernels`.

An op has a *definition*, which gives its inputs, outputs, attrs and shape function, and one or more
*kernels*, which compute it. To add an op, read these modules in order:

1. `op_def` holds the definition. `specs` parses it from strings such as `"x: T[n, 3]"`, with the
   help of `attrs` and `patterns`.
2. `inference` is the interface of a shape function.
3. `kernel` has the forms that a kernel can take, and `context` is what a kernel class is given.
   `control` is the interface of an op that runs subgraphs.
4. `emitter` is the language in which an elementwise op describes its compiled form, and `lowering`
   is the language for any other op.
5. `registry` holds all ops and kernels, and chooses the kernel for a node.

`policies` describes limits, retries, batches and caches. `policy_checks` and `batch_axes` check
that they suit an op, and `functions` checks users' functions. `watching` is the interface of
tracing, and `recipes` lets another process rebuild an op.

These invariants hold throughout:

- A shape function is given what is known of the inputs, and runs no kernel. It raises only for a
  mismatch that is proven, since an unknown size may still match in a step.
- A compiled form is optional. The op's ordinary, uncompiled *NumPy kernel* defines its results.
- Definitions hold no state of a session, so all sessions share them.
"""

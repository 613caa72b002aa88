"""This package is the back end for NVIDIA's GPUs.

The host never reads a GPU's memory within a segment. All sizes therefore follow from the call's
inputs, every requirement is checked before the first launch, and a call waits for no result. The
exception is a gather's indices, whose check is deferred.

The first group of modules rewrites a program. `offloading` assigns a device to each value, with
`subgraphs` for control flow, and `copies` inserts the transfers. `plain` adapts the *plain
kernels*, which are the ops' NumPy kernels run on CuPy, for the nodes that are not compiled.

The second group compiles segments. `backend` lowers each on a `tape`, as calls of cuBLAS
(`products`) and launches of generated kernels (`maps` and `rows`, written with `kernel` and
`emitter`). `call` computes their sizes and addresses with `evaluation`, and queues them.
"""

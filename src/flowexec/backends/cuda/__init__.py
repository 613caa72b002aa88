"""The back end for NVIDIA's GPUs.

`offloading` runs the passes that say where each value lives and add the copies. `backend` then
compiles the segments that the compiler finds. It lowers each on a `tape`, as launches of cuBLAS
(`products`) and of kernels that it writes (`maps`, `rows`). A `call` fills in their sizes and
addresses, and queues them.

The host never reads a GPU's memory within a segment, so all sizes follow from the call's inputs,
and a call waits for nothing.
"""

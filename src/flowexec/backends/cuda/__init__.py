"""The back end for NVIDIA's GPUs.

`offloading` runs the passes that say where each value lives and add the copies. `backend` then
compiles each elementwise loop that the compiler finds, from the CUDA source that `source` writes.
"""

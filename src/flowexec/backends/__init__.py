"""The back ends, which turn the compiler's segments into code for a device.

`lowering` writes a segment on a tape (`statements`) with symbolic sizes, `control` and `lists` add
loops, branches and TensorLists to that, and `buffers` gives each value its place. None of those
knows a device. `cpu` and `cuda` each offer a `Backend`, which the session hands to the compiler.
"""

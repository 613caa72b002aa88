"""The back ends turn the compiler's segments into code for a device.

A segment is compiled once, for all shapes. *Lowering* runs each op's rule on abstract arrays, whose
sizes are symbolic integers, and records the resulting statements on a *tape*. A rule states
whatever it assumes as a *requirement*, which each call checks. No inferred shape is trusted without
one. A call that breaks a requirement has no effect, and is rerun on the NumPy kernels.

The modules at this level are independent of the device. Read them in this order:

1. `statements` defines the statements and the tape.
2. `lowering` writes a segment on a tape. It uses `sizes` for arithmetic on shapes, `control` for If
   and While, `lists` for TensorLists, and `checks` for assertions.
3. `buffers` lays out the temporary arrays in memory.

`support` lists the dtypes that all back ends compile, and `tracing` reports a call to a trace.
`cpu` and `cuda` each offer a `Backend`, and neither imports the other.
"""

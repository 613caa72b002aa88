"""This package derives facts from inferred shapes. It reruns shape functions, but never a kernel.

For summaries, `binding` infers shapes again with given sizes, and `memory` and `operations`
estimate what a step costs.

For `explain_shape`, read `slots`, `probing` and `lineage`, which follow a size back to its source.
`advice` then says how to pin an unknown size, using the input shapes that `declaring` finds and
`trials` checks.
"""

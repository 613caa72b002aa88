"""From fetches and feeds to a plan.

`pruning` makes a `program` of a graph, and `plan.make_plan` runs the other passes on it in order:
`simplify`, `gpu`, `nesting`, `partition`, `chains`, `fusion`, and `codegen` for each region.
"""

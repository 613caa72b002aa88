"""Finds out whether the body of an `fx.batched` could mix the rows of different requests.

This is an abstract interpretation. It visits the body's nodes in order, and describes each tensor
by how it relates to the batch, as one of the classes in `values`. A body is sound if each of its
results has its rows along the first axis.

The analysis is conservative: a body that it accepts treats each row by itself, as long as users'
ops do, and an op that has no rule is never accepted on rows. A refusal is carried along as a value,
so it counts only if a result depends on it.

| Module | Job |
|---|---|
| `analysis` | gives the verdict, and tries each rank for tensors whose rank is unknown |
| `interpreter` | visits the nodes, and picks the rule for each |
| `values` | the descriptions of tensors, and how two of them are joined |
| `site` | what a rule sees of one node |
| `axis_maps` | rules for the ops that keep the batch axis as it is |
| `folding` | rules for the ops that create that axis, fold it into another or unfold it |
| `own_rows` | follows `arange(rows)` into a gather or a scatter that keeps to each row |
| `ragged` | rules for strings, and for ragged and sparse tensors that are made from the rows |
| `counting` | arithmetic on shapes that hold the number of rows |
| `padding` | finds uses of the length that calls are padded to |
| `control`, `lists`, `users_ops` | rules for control flow and state, TensorLists and users' ops |
"""

"""This package finds out whether the body of an `fx.batched` could mix the rows of requests.

It is an abstract interpreter. It visits the body's nodes in order, and describes each tensor by how
it relates to the batch, as one of the classes in `values`. A body is accepted if each of its
results has its rows along the first axis.

The analysis is conservative: a body that it accepts treats each row by itself, as long as users'
ops do, and an op that has no rule is never accepted on rows. A refusal is carried along as a value,
so it counts only if a result depends on it.

Read the first four modules in order. The rule for a new op usually goes in `axis_maps`.

| Module | Job |
|---|---|
| `values` | has the descriptions of tensors, and joins two of them |
| `site` | shows one node to a rule, and has the check that most rules end in |
| `interpreter` | visits the nodes, picks the rule for each, and finds the rows in users' ops |
| `analysis` | gives the verdict, and tries each rank for tensors whose rank is unknown |
| `axis_maps` | has the rules for ops that keep the batch axis whole |
| `folding` | has the rules for ops that create that axis, fold it into another or unfold it |
| `own_rows` | follows `arange(rows)` into a gather or a scatter that keeps to each row |
| `ragged` | has the rules for strings, and for ragged and sparse tensors made from the rows |
| `sizes` | follows the number of rows and the padded lengths, and finds uses of those lengths |
| `control`, `lists` | have the rules for control flow and variables, and for TensorLists |
"""

"""This package defines the ops that hold subgraphs, and the checks, lists and emits that they use.

A builder calls the user's function once, to build a subgraph. The tensors that the subgraph
captures from outside become further inputs of its node.

Read `subgraph_ops` first, for what these ops share, and then `branches` (If), `loops` (While) and
`mapping` (MapRows). `guarding` and `batching` define the nodes that have policies, and `policies`
has their builders. `invariants` refines the shapes in a loop. `lists` and `list_shapes` define the
TensorLists of imported loops.
"""

"""From a GraphDef to nodes, in two stages.

`outlining` turns the file's nodes and functions into the blocks of `outline`, with the older
control flow rebuilt by `many_way_switches`, `loop_frames` and `conditionals`, and the reads of
TensorArrays checked by `flows`. `builder` then adds a node for each entry, through `op_nodes` or
`functions`, or else a stand-in from `obstacles`.
"""

from flowexec.formats.importing.graphs import import_graph_def, load

__all__ = ["import_graph_def", "load"]

"""This package shows graphs, shapes and traces as text, HTML and SVG.

It only reads a graph, and never constructs a kernel or runs a step. Users' text is always escaped,
and a drawing holds no address or other value that changes between runs.

To follow `Graph.show`, read these in turn:

1. `structure/` makes one tree of blocks, layers and ops from the graph.
2. `view` adds shapes and traced times to that tree.
3. `diagram/` chooses the boxes and edges to show, and writes their captions.
4. `svg` has `layout/` place them and `painting` draw them, and returns a `picture.Picture`.
5. `drawing` is what the user gets. `explorer/` is its interactive form.

`summary` shows the same tree as a table. `explanation` and `shapes/` explain inferred shapes,
`trace` and `timeline` show traced steps, and `export` writes graphs for other tools.
"""

"""This package reads GraphDefs, SavedModels and ONNX models into graphs, and saves graphs.

Three rules hold throughout:

- A file is not trusted. Damage gives an error that names the file, `graph_def/limits` bounds the
  work that a small file can cause, and `folders` keeps `fx.load_model` inside the model's folder.
- A node that cannot be built becomes a *stand-in*, which carries the reason (its *obstacle*) and
  fails only the steps that need it. `fx.load_model` refuses a model whose outputs need a stand-in.
- The readers take large weights out of a file before protobuf parses it, so that memory holds each
  weight once.

Start with `models`, which is `fx.load_model`, and `signatures`, which defines what a reader takes
and returns. Then read the subpackage of the format that you need.

| Module | Job |
|---|---|
| `readers`, `recognising` | choose the reader from a file's first bytes |
| `sources`, `folders` | open the user's file, and the files that it refers to |
| `graph_def/` | encodes and decodes the GraphDef format |
| `importing/`, `saving` | turn a GraphDef into nodes, and a graph into a GraphDef |
| `saved_model/` | turns one signature of a SavedModel into nodes, through `importing/` |
| `onnx/` | turns an ONNX model into nodes, or into one op that ONNX Runtime computes |
| `model_cache` | caches converted graphs, with `recording` and `graph_pickles` |
"""

"""This package turns an ONNX model into nodes of flowexec's own ops.

A load passes through these modules, starting from `importing`:

1. `reading` parses the file and leaves its weights on disk. `weights` reads each one when it is
   first needed, in the layout that is needed.
2. `bodies` turns each graph and function into plain data, and orders the nodes.
3. `converting` builds each node that the outputs need. It uses the first of these that exists: the
   model's own function, a *rule* from `rules`, the function by which ONNX defines the op
   (`schemas`), or a user's op (`custom_ops`).

The shapes that a file declares are trusted only for the model's inputs; all others are inferred. A
node that cannot be built does not stop the conversion, so that one error can list every missing op.

To support another op, write a rule: `rules/table.py` explains how. An op that ONNX defines by a
function needs a rule only to be faster, to keep more sizes or to take more dtypes.

`runtime` is separate from all this. It makes a whole model one op, which ONNX Runtime computes.
"""

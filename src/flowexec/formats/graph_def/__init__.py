"""This package encodes and decodes the GraphDef format, for both importing and saving.

Nothing here knows of a `Graph`, and nothing needs TensorFlow. `schema` defines the protobuf
messages, and `reading` parses a file into them. `tensors` and `attr_values` convert the values
inside. `wire` and `weights` bypass protobuf for large tensors, so that those are not copied.
`envelope` and `notes` are what flowexec adds to the files that it saves. `limits` bounds the work
that a file of any format can cause.
"""

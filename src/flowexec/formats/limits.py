"""What a file may ask for. Each limit is above any real model, and stops a small hostile file."""

FILE_BYTES = 2**31 - 1  # Protobuf's own limit.
# Of all the constants that are written as a value to repeat.
REPEATED_BYTES = 2**30 - 1
# Of loops, branches and function calls within each other.
NESTING = 48
# The nodes that calls of functions add, beyond those in the file; and the outputs of all nodes,
# beyond one each.
EXPANSION = 1_000_000

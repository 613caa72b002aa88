"""This package describes values: their dtypes and shapes, and how users' data becomes an array.

Read the modules about types in this order:

1. `dtypes` lists the supported dtypes.
2. `dims` defines a size, which is an int, a symbolic size such as `2*n`, or None if it is unknown.
3. `shapes` defines a shape made of such sizes.
4. `facts` is everything that is known of a tensor before a step runs.
5. `sizes` records the values that the names in symbolic sizes take during one step.

Of the modules about data, `arrays` converts users' values, which `array_likes` reads, and
`ownership` makes arrays read-only or copies them. `structure` flattens nested containers, `bulk`
tells whether data is large, and `templates` makes arrays that have no data.

These invariants hold throughout:

- A conversion may round a float to a narrower float. It raises an error for any other loss.
- Two sizes conflict only if `dims.provably_differ` says so. `!=` compares their forms alone.
- No function changes the contents or the flags of an array that a user passed in.
"""

"""Comparing inferred shapes with real ones."""


def assert_fits(shape, real, sizes):
    """Each size of `shape`, read as Python with `sizes` for its names, is the real one."""
    if shape.dims is not None:
        assert len(shape) == len(real), (shape, real)
        stated = [
            b if a is None else eval(str(a), dict(sizes)) for a, b in zip(shape, real, strict=True)
        ]
        assert stated == list(real), (shape, real, sizes)

"""These limits stop a small hostile file from exhausting memory or time. No real model reaches
them.
"""

from flowexec.core.errors import ResourceExhaustedError

FILE_BYTES = 2**31 - 1  # This is protobuf's own limit.
# The total size of the constants that a file gives as one value to repeat.
REPEATED_BYTES = 2**30 - 1
# The depth to which loops, branches and function calls may be nested.
NESTING = 48
# An import may make GROWTH nodes and tensors, plus GROWTH_FACTOR for each one in the file.
GROWTH, GROWTH_FACTOR = 300_000, 10


def check_nesting(depth: int, what: str) -> None:
    if depth > NESTING:
        raise ResourceExhaustedError(f"its {what} are nested over {NESTING} deep")


class Budget:
    """A bound on the nodes and tensors that one import makes.

    The file's size is not such a bound, since a function, a shared branch or a loop may be built
    many times.
    """

    def __init__(self, size_of_file: int) -> None:
        self._limit, self._spent = GROWTH + GROWTH_FACTOR * size_of_file, 0

    def require(self, count: int) -> None:
        """Raise unless the budget has room for `count` more, without spending any."""
        if self._spent + count > self._limit:
            raise ResourceExhaustedError(
                f"it would grow to over {self._limit:,} nodes and tensors,"
                " the limit for a file of its size"
            )

    def spend(self, count: int) -> None:
        self.require(count)
        self._spent += count

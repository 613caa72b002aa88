"""What a file may ask for. Each limit is above any real model, and stops a small hostile file."""

from flowexec.core.errors import ResourceExhaustedError

FILE_BYTES = 2**31 - 1  # Protobuf's own limit.
# Of all the constants that are written as a value to repeat.
REPEATED_BYTES = 2**30 - 1
# Of loops, branches and function calls within each other.
NESTING = 48
# The nodes and tensors that an import may make: so many, and more for each in the file.
GROWTH, GROWTH_FACTOR = 300_000, 10


def check_nesting(depth: int, what: str) -> None:
    if depth > NESTING:
        raise ResourceExhaustedError(f"its {what} are nested over {NESTING} deep")


class Budget:
    """Bounds an import's work, since a call, a shared branch or a loop is built more than once."""

    def __init__(self, size_of_file: int) -> None:
        self._limit, self._spent = GROWTH + GROWTH_FACTOR * size_of_file, 0

    def require(self, count: int) -> None:
        if self._spent + count > self._limit:
            raise ResourceExhaustedError(
                f"it would grow to over {self._limit:,} nodes and tensors,"
                " the limit for a file of its size"
            )

    def spend(self, count: int) -> None:
        self.require(count)
        self._spent += count

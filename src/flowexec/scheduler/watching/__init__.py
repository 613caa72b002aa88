"""This package *watches* steps, which is to trace them or to check their numbers.

`spans` has the records of a trace, `watches` makes them, and `numerics` has the checks. A step that
is not watched runs none of this code.
"""

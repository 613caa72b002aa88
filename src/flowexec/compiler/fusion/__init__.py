"""Choosing what runs natively.

`fuser` has `loops` and `layers` make the pieces of a region, and `runs` join them into segments.
"""

import enum


class Fusion(enum.Enum):
    NEVER = enum.auto()
    WHEN_LARGE = enum.auto()
    ALWAYS = enum.auto()

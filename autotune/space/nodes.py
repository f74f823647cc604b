"""Sets of node indices, written as in `3,17-21`."""

from __future__ import annotations

import re
from collections.abc import Iterable

NONE = "none"
_MAX_NODE_INDEX = 999_999
_EXPECTED_SYNTAX = f"{NONE}, or node positions from 0 to {_MAX_NODE_INDEX} such as 3,17-21"


def parse_nodes(text: str) -> frozenset[int]:
    """Returns the node indices in `text`, or raises ValueError with the expected syntax."""
    if text.lower() == NONE:
        return frozenset()
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(_EXPECTED_SYNTAX)
        ranges.append((int(match[1]), int(match[2] or match[1]) + 1))
    indices: list[int] = []
    for start, stop in sorted(ranges):  # Overlaps are skipped, so that repeats cost nothing.
        indices += range(max(start, indices[-1] + 1 if indices else 0), stop)
    return frozenset(indices)


def format_nodes(indices: Iterable[int]) -> str:
    """Returns the canonical form: ascending, with consecutive indices joined into ranges."""
    ranges: list[tuple[int, int]] = []
    for index in sorted(set(indices)):
        if ranges and ranges[-1][1] == index - 1:
            ranges[-1] = (ranges[-1][0], index)
        else:
            ranges.append((index, index))
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in ranges]
    return ",".join(parts) or NONE


def normalize_nodes(text: str) -> str:
    """Returns the canonical form of a set of nodes, for use as a `Knob.syntax`."""
    return format_nodes(parse_nodes(text))

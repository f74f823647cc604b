"""Near-ties in the reference, which rounding may resolve either way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autotune.accuracy.statistics import upcast_array
from autotune.model.tensors import Array, Tensors

# From this many rows, a k-d tree matches most of them, so that time does not grow quadratically.
_MIN_ROWS_FOR_TREE = 1024


class Alternative(NamedTuple):
    """The elements of one output that change when some ties are resolved the other way."""

    output_name: str
    flat_indices: Array
    values: Array


class RowLayout(NamedTuple):
    """How an output divides into one row for each index that a TopK or an NMS selects."""

    shape: tuple[int, ...]  # The output's, with its first axes merged if they are the groups.
    axis: int  # Of `shape`: the one that runs along the selected indices.
    group_count: int

    def split_rows(self, array: Array) -> Array:
        """Returns `array` with the axes (group, row, element)."""
        rows = np.moveaxis(array.reshape(self.shape), self.axis, 0)
        return rows.reshape(len(rows), self.group_count, -1).swapaxes(0, 1)

    def join_rows(self, rows: Array, output_shape: tuple[int, ...]) -> Array:
        others = [size for axis, size in enumerate(self.shape) if axis != self.axis]
        moved = np.moveaxis(rows.swapaxes(0, 1).reshape(-1, *others), 0, self.axis)
        return moved.reshape(output_shape)


class RowCandidates(NamedTuple):
    """The rows that one TopK or NMS may select. The reference's come first in each group."""

    layouts: Mapping[str, RowLayout]  # By output name.
    rows: Mapping[str, Array]  # By output name, with the axes (group, candidate, element).
    scores: Array  # (group, candidate). NaN pads the groups that have fewer candidates.
    margins: Array  # (group, 1). Scores that differ by no more than this are tied.


class Ties(NamedTuple):
    alternatives: Sequence[Alternative] = ()
    candidates: Sequence[RowCandidates] = ()


def resolve_ties(actual: Tensors, expected: Tensors, ties: Ties) -> dict[str, Array]:
    """Returns `expected`, with each near-tie resolved in the way that is closest to `actual`."""
    resolved = dict(expected)
    for candidates in ties.candidates:
        resolved |= _match_rows(actual, candidates)
    for name in {alternative.output_name for alternative in ties.alternatives}:
        resolved[name] = resolved[name].copy()
    for name, indices, values in ties.alternatives:
        target = upcast_array(actual[name].flat[indices])
        with np.errstate(over="ignore", invalid="ignore"):
            is_closer = abs(values - target) < abs(resolved[name].flat[indices] - target)
        resolved[name].flat[indices[is_closer]] = values[is_closer]
    return resolved


def _match_rows(actual: Tensors, candidates: RowCandidates) -> dict[str, Array]:
    """Gives each row of `actual` the closest unused candidate whose score ties at its position.

    Rows are matched across all outputs at once, so that a box keeps its own label.
    """
    layouts, scores, margins = candidates.layouts, candidates.scores, candidates.margins
    actual_rows = np.concatenate(
        [upcast_array(layout.split_rows(actual[name])) for name, layout in layouts.items()], -1
    )
    known_rows = np.concatenate([upcast_array(candidates.rows[name]) for name in layouts], -1)
    actual_rows, known_rows = (
        np.nan_to_num(rows, posinf=0, neginf=0) for rows in (actual_rows, known_rows)
    )
    spreads = np.abs(known_rows).mean((0, 1), dtype=np.float64)
    # A difference of 1 in an id must outweigh the rounding error of the other columns.
    is_integer = (known_rows == np.rint(known_rows)).all((0, 1))
    weights = 1 / np.where(is_integer | (spreads == 0), 1, spreads)

    group_count, row_count, _ = actual_rows.shape
    groups = np.arange(group_count)
    matches = np.tile(np.arange(row_count), (group_count, 1))
    is_used = np.zeros(scores.shape, bool)
    pending_positions = np.arange(row_count)
    if row_count >= _MIN_ROWS_FOR_TREE:
        nearest = _find_nearest_rows(actual_rows * weights, known_rows * weights)
        is_settled = _find_settled_rows(nearest, scores, margins).all(0)
        matches[:, is_settled] = nearest[:, is_settled]
        is_used[groups[:, None], nearest[:, is_settled]] = True
        pending_positions = np.flatnonzero(~is_settled)
    for position in pending_positions:
        with np.errstate(invalid="ignore"):
            is_open = ~is_used & (np.abs(scores - scores[:, position, None]) <= margins)
        window = np.flatnonzero(is_open.any(0))
        if window.size:
            with np.errstate(over="ignore"):
                errors = np.abs(known_rows[:, window] - actual_rows[:, position, None])
            distances = np.where(is_open[:, window], errors @ weights, np.inf)
            has_match = np.isfinite(distances.min(1))
            matches[has_match, position] = window[distances.argmin(1)][has_match]
        is_used[groups, matches[:, position]] = True
    return {
        name: layout.join_rows(candidates.rows[name][groups[:, None], matches], actual[name].shape)
        for name, layout in layouts.items()
    }


def _find_nearest_rows(rows: Array, candidate_rows: Array) -> Array:
    """Returns the index of each row's nearest candidate. Axes are (group, row, element)."""
    from scipy.spatial import KDTree

    pairs = zip(rows, candidate_rows, strict=True)
    nearest = np.stack([KDTree(candidates).query(group, p=1)[1] for group, candidates in pairs])
    return np.asarray(nearest.clip(max=candidate_rows.shape[1] - 1))  # If distances overflow.


def _find_settled_rows(nearest: Array, scores: Array, margins: Array) -> Array:
    """Returns which rows have a `nearest` candidate that ties with them and with no other row."""
    groups = np.arange(len(nearest))[:, None]
    claim_counts = np.zeros(scores.shape, np.int64)
    np.add.at(claim_counts, (groups, nearest), 1)
    with np.errstate(invalid="ignore"):
        is_tied = np.abs(scores[groups, nearest] - scores[:, : nearest.shape[1]]) <= margins
    return np.asarray(is_tied & (claim_counts[groups, nearest] == 1))

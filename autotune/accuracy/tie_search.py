"""Computes what a model would output if rounding resolved its near-ties the other way."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from autotune.accuracy.selection import RANKING_OPERATORS, ROUNDING_OPERATORS, Selection, TailRunner
from autotune.accuracy.statistics import upcast_array
from autotune.accuracy.ties import Alternative, RowCandidates, RowLayout, Ties
from autotune.accuracy.tolerance import compute_tie_margins
from autotune.model.tensors import Array, Tensors

# Each variant of a ranking brings in one runner-up for each index that it selects.
_MAX_VARIANTS = 64
# This many of them are combined with each variant of an earlier selection.
_MAX_COMBINED_VARIANTS = 2


class _Ranking(NamedTuple):
    """One ArgMax, TopK or NMS in one run. Each array has one row for each group."""

    indices: Array
    scores: Array  # Of `indices`. Higher is better.
    margins: Array
    tied_indices: Array  # Indices whose scores tie with the lowest selected, best first; then -1.


def find_ties(
    tails: Mapping[Selection, TailRunner],
    results: Tensors,
    deviations: Tensors,
    output_names: Sequence[str],
) -> Ties:
    """`results` is the reference run, and `deviations` the rounding noise of its scores."""
    rankings = {
        selection: _compute_ranking(selection, results, deviations.get(selection.scores))
        for selection in tails
        if selection.op_type in RANKING_OPERATORS and results[selection.result].size
    }
    collectors = [
        collector
        for selection, ranking in rankings.items()
        if (collector := _RowCollector(selection, ranking, tails[selection], results, output_names))
    ]
    in_rows = {name for collector in collectors for name in collector.layouts}
    alternatives = []
    for selection, tail in tails.items():
        names = [n for n in output_names if n in selection.dependents and n not in in_rows]
        overrides: Iterator[dict[str, Array]]
        if selection in rankings:
            variants = _iterate_ranking_variants(rankings[selection], with_swaps=bool(names))
            overrides = (selection.make_overrides(results, indices) for indices in variants)
        else:
            overrides = _iterate_threshold_variants(
                selection, results, deviations.get(selection.scores)
            )
        for override in overrides:
            variant = tail.run(results, override)
            for collector in collectors:
                collector.add_variant(variant, selection)
            for name in (name for name in names if variant[name].shape == results[name].shape):
                if (changed := np.flatnonzero(variant[name] != results[name])).size:
                    alternatives.append(Alternative(name, changed, variant[name].flat[changed]))
    return Ties(alternatives, [collector.get_candidates() for collector in collectors])


def _compute_ranking(selection: Selection, results: Tensors, deviation: Array | None) -> _Ranking:
    scores = selection.sign * upcast_array(selection.get_scores(results))
    indices = selection.get_indices(results)
    margins = selection.get_scores(
        results, compute_tie_margins(results[selection.scores], deviation)
    )
    selected = np.take_along_axis(scores, indices, 1)
    np.put_along_axis(scores, indices, np.nan, 1)
    with np.errstate(invalid="ignore"):
        lowest = selected.min(1, keepdims=True)
        # One noisy score shifts the rows that it passes, so a group has one margin: its widest.
        is_contender = scores + margins >= lowest
        margins = np.maximum(
            np.take_along_axis(margins, indices, 1).max(1, keepdims=True),
            margins.max(1, keepdims=True, where=is_contender, initial=0),
        )
        is_tied = scores >= lowest - margins
    groups = np.flatnonzero(is_tied.any(1))
    count = min(int(is_tied.sum(1).max()), _MAX_VARIANTS * indices.shape[1])
    order = np.argsort(-scores[groups], 1, kind="stable")[:, :count]
    runners_up = np.full((len(scores), count), -1)
    runners_up[groups] = np.where(np.take_along_axis(is_tied[groups], order, 1), order, -1)
    return _Ranking(indices, selected, margins, runners_up)


def _iterate_ranking_variants(ranking: _Ranking, with_swaps: bool) -> Iterator[Array]:
    """Yields indices with runners-up in the last positions, then with tied neighbours swapped."""
    count = ranking.indices.shape[1]
    for start in range(0, ranking.tied_indices.shape[1], count):
        block = ranking.tied_indices[:, start : start + count][:, ::-1]
        indices = ranking.indices.copy()
        np.copyto(indices[:, -block.shape[1] :], block, where=block >= 0)
        yield indices
    for start in (0, 1) if with_swaps else ():
        first, second = np.s_[:, start : count - 1 : 2], np.s_[:, start + 1 :: 2]
        with np.errstate(invalid="ignore"):
            is_tied = np.abs(ranking.scores[first] - ranking.scores[second]) <= ranking.margins
        if is_tied.any():
            indices = ranking.indices.copy()
            np.copyto(indices[first], ranking.indices[second], where=is_tied)
            np.copyto(indices[second], ranking.indices[first], where=is_tied)
            yield indices


def _iterate_threshold_variants(
    selection: Selection, results: Tensors, deviation: Array | None
) -> Iterator[dict[str, Array]]:
    """Yields the operand moved up and down by its margin. One that rounding leaves alone stays."""
    if deviation is not None and deviation.any():
        operand = results[selection.scores]
        margins = compute_tie_margins(operand, deviation)
        margins = margins.clip(max=0.5) if selection.op_type in ROUNDING_OPERATORS else margins
        for shift in (margins, -margins):
            yield {selection.scores: np.asarray(operand + shift, operand.dtype)}


class _RowCollector:
    """Collects the rows that one TopK or NMS can give. It is false if no output has such rows."""

    def __init__(
        self,
        selection: Selection,
        ranking: _Ranking,
        tail: TailRunner,
        results: Tensors,
        output_names: Sequence[str],
    ) -> None:
        self._selection, self._ranking = selection, ranking
        self._tail, self._results = tail, results
        self.layouts: dict[str, RowLayout] = {}
        if ranking.indices.shape[1] > 1:
            overrides = selection.make_overrides(results, np.roll(ranking.indices, 1, 1))
            rolled = tail.run(results, overrides)
            for name in selection.dependents.intersection(output_names):
                if layout := _find_layout(results[name], rolled[name], *ranking.indices.shape):
                    self.layouts[name] = layout
        self._scores = [ranking.scores]
        self._rows = {k: [layout.split_rows(results[k])] for k, layout in self.layouts.items()}

    def __bool__(self) -> bool:
        return bool(self.layouts)

    def add_variant(self, variant: Tensors, varied: Selection) -> None:
        """Adds the new rows of a run in which `varied`, this selection or an earlier, differs."""
        selection, ranking = self._selection, self._ranking
        indices = selection.get_indices(variant)
        if indices.shape != ranking.indices.shape or varied.dependents.isdisjoint(self.layouts):
            return
        if varied is selection:
            self._add_rows(variant, indices != ranking.indices)
        elif selection.result in varied.dependents and (indices != ranking.indices).any():
            scores = selection.sign * _get_selected_scores(selection, variant)
            self._add_rows(variant, ~np.isin(scores, np.concatenate(self._scores, 1)))
        elif varied.result not in selection.dependents:
            # The rows have changed and not their order, as when a label is tied.
            self._add_rows(variant, self._find_changed_rows(variant, self._results))
            for runners_up in islice(
                _iterate_ranking_variants(ranking, False), _MAX_COMBINED_VARIANTS
            ):
                overrides = selection.make_overrides(self._results, runners_up)
                before, after = (self._tail.run(run, overrides) for run in (self._results, variant))
                is_changed = self._find_changed_rows(after, before)
                self._add_rows(after, is_changed & (runners_up != ranking.indices))

    def _find_changed_rows(self, first: Tensors, second: Tensors) -> Array:
        differences = [
            layout.split_rows(first[k] != second[k]) for k, layout in self.layouts.items()
        ]
        return np.asarray(np.concatenate(differences, -1).any(-1))

    def _add_rows(self, run: Tensors, is_new: Array) -> None:
        positions = np.flatnonzero(is_new.any(0))
        scores = self._selection.sign * _get_selected_scores(self._selection, run)
        self._scores.append(np.where(is_new, scores, np.nan)[:, positions])
        for name, layout in self.layouts.items():
            self._rows[name].append(layout.split_rows(run[name])[:, positions])

    def get_candidates(self) -> RowCandidates:
        rows = {name: np.concatenate(parts, 1) for name, parts in self._rows.items()}
        scores = np.concatenate(self._scores, 1)
        return RowCandidates(self.layouts, rows, scores, self._ranking.margins)


def _get_selected_scores(selection: Selection, run: Tensors) -> Array:
    scores = upcast_array(selection.get_scores(run))
    return np.take_along_axis(scores, selection.get_indices(run), 1)


def _find_layout(output: Array, rolled: Array, group_count: int, count: int) -> RowLayout | None:
    """Returns a layout in which rolling the `count` selected indices rolled the output's rows."""
    if rolled.shape != output.shape or not output.size or output.size % (group_count * count):
        return None
    layouts = [RowLayout((group_count, count, output.size // group_count // count), 1, group_count)]
    layouts += [
        RowLayout(output.shape, axis, group_count)
        for axis, size in enumerate(output.shape)
        if size == count
    ]
    before, after = upcast_array(output), upcast_array(rolled)
    atol = 1e-4 * math.fabs(np.median(np.abs(before[np.isfinite(before)])))
    for layout in layouts:
        expected = np.roll(layout.split_rows(before), 1, 1)
        if np.allclose(layout.split_rows(after), expected, 1e-3, atol, equal_nan=True):
            return layout
    return None

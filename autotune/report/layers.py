"""Compares the layer times of two engines, whose layers are fused and numbered differently."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping


def sum_times_by_kind(layers_ms: Mapping[str, float]) -> dict[str, float]:
    """Returns the total milliseconds of each kind of layer, in descending order.

    A layer's kind is its name without numbers and compiler-generated affixes.
    """
    totals_ms = defaultdict[str, float](float)
    for name, time_ms in layers_ms.items():
        kind = re.sub(r"_myl\d.*|^__myl_|__mye|[._]?\d+", "", name.split("+")[0]) or "merged MatMul"
        totals_ms["/".join(kind.split("/")[-3:])] += time_ms
    return dict(sorted(totals_ms.items(), key=lambda item: -item[1]))


def compare_layer_times(
    layers_ms: Mapping[str, Mapping[str, float]],
) -> list[tuple[str, float, float]]:
    """Returns (kind, baseline ms, winner ms) tuples, the largest difference first.

    The list is empty if `layers_ms` has no profile of the baseline.
    """
    baseline_ms = sum_times_by_kind(layers_ms.get("baseline", {}))
    winner_ms = sum_times_by_kind(layers_ms.get("winner", {}))
    if not baseline_ms:
        return []
    rows = [
        (kind, baseline_ms.get(kind, 0), winner_ms.get(kind, 0)) for kind in baseline_ms | winner_ms
    ]
    return sorted(rows, key=lambda row: -abs(row[1] - row[2]))

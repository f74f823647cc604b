"""Finds the fastest set of nodes to keep in FP32 with which an engine passes, in few builds.

The search starts with every node in FP32 and converts parts of that set to the reduced precision. A
probe converts one part, so its excess and score measure that part's error and gain. The parts with
the most gain per unit of error are then converted together.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from autotune.model.analysis import COMPUTE_INTENSIVE_OPERATORS
from autotune.space.outcome import Outcome

type NodeIndices = tuple[int, ...]

MAX_PROBES = 40
# More probes per round need fewer rounds, but each probe then gives less information.
_MIN_PROBES_PER_ROUND, _MAX_PROBES_PER_ROUND = 4, 8
# The fraction of the accuracy limit that a set may use, leaving a margin for other requests and
# other settings.
_TARGET_EXCESS = 0.8
# A smaller difference between the times of two sets may be noise.
_MIN_GAIN = 0.015


class NodeSearchProgress(NamedTuple):
    done: bool = True
    probes: tuple[NodeIndices, ...] = ()  # The sets whose outcomes are needed next.
    fp32_nodes: NodeIndices = ()  # Empty if no set is needed, or no set helps.


class _Probe(NamedTuple):
    excess: float
    score: float
    converted_nodes: NodeIndices


def find_sensitive_nodes(
    operators: Mapping[int, str],
    fused_groups: Sequence[NodeIndices],
    get_outcome: Callable[[NodeIndices], Outcome | None],
    worker_count: int,
) -> NodeSearchProgress:
    """Returns the state of the search, given the outcomes so far of keeping sets of nodes.

    `operators` maps each convertible node to its operator type. Each of `fused_groups` becomes one
    kernel only if its nodes have one precision. `get_outcome` takes the nodes kept in FP32, and
    returns None if that set has not been evaluated.
    """

    def get_excess(nodes: NodeIndices) -> float:
        outcome = get_outcome(nodes)
        return math.inf if outcome is None or outcome.excess is None else outcome.excess

    def get_score(nodes: NodeIndices) -> float:
        outcome = get_outcome(nodes)
        return (outcome and outcome.score) or math.inf

    initial_outcome = get_outcome(())
    if initial_outcome is None:
        return NodeSearchProgress(done=False, probes=((),))
    if initial_outcome.excess is None or initial_outcome.excess <= 1:
        return NodeSearchProgress()

    all_nodes = tuple(operators)
    probes_per_round = min(max(worker_count - 1, _MIN_PROBES_PER_ROUND), _MAX_PROBES_PER_ROUND)
    # `candidate_nodes` is predicted to pass; `verified_nodes` has passed.
    verified_nodes = candidate_nodes = all_nodes
    probed_sets: dict[NodeIndices, None] = {}
    partitions = _partition_nodes(candidate_nodes, operators, fused_groups, probes_per_round)
    while (parts := next(partitions, None)) is not None:
        node_sets = [_remove_nodes(candidate_nodes, part) for part in parts]
        batch = dict.fromkeys(
            nodes for nodes in (candidate_nodes, *node_sets) if nodes and nodes != all_nodes
        )
        if len(probed_sets | batch) >= MAX_PROBES:
            break
        probed_sets |= batch
        if unmeasured_sets := tuple(nodes for nodes in batch if get_outcome(nodes) is None):
            return NodeSearchProgress(done=False, probes=unmeasured_sets)
        probes = sorted(map(_Probe, map(get_excess, node_sets), map(get_score, node_sets), parts))
        if candidate_nodes != verified_nodes and get_excess(candidate_nodes) > _TARGET_EXCESS:
            # The parts passed separately, but their combined error exceeds the target.
            candidate_nodes = verified_nodes
        elif probes[0].excess <= _TARGET_EXCESS:
            verified_nodes = _remove_nodes(candidate_nodes, probes[0].converted_nodes)
            base_excess = min(get_excess(candidate_nodes), probes[0].excess)
            converted_nodes = _select_parts(probes, base_excess, get_score(candidate_nodes))
            candidate_nodes = _remove_nodes(candidate_nodes, converted_nodes) or verified_nodes
        else:
            verified_nodes = candidate_nodes
            max_tied_score = (1 + _MIN_GAIN) * get_score(())
            if candidate_nodes != all_nodes and get_score(candidate_nodes) <= max_tied_score:
                break
            continue
        partitions = _partition_nodes(candidate_nodes, operators, fused_groups, probes_per_round)
    if candidate_nodes != verified_nodes and get_outcome(candidate_nodes) is None:
        return NodeSearchProgress(done=False, probes=(candidate_nodes,))

    best_nodes = (
        candidate_nodes if get_excess(candidate_nodes) <= _TARGET_EXCESS else verified_nodes
    )
    split_sets = (
        _split_groups(best_nodes, operators, fused_groups) if best_nodes != all_nodes else []
    )
    split_sets = split_sets[: max(MAX_PROBES - 1 - len(probed_sets), 0)]
    if unmeasured_sets := tuple(nodes for nodes in split_sets if get_outcome(nodes) is None):
        return NodeSearchProgress(done=False, probes=unmeasured_sets)
    for nodes in (*probed_sets, *split_sets):
        is_faster = get_score(nodes) * (1 + _MIN_GAIN) < get_score(best_nodes)
        if is_faster and get_excess(nodes) <= _TARGET_EXCESS:
            best_nodes = nodes
    return NodeSearchProgress(fp32_nodes=() if best_nodes == all_nodes else best_nodes)


def _partition_nodes(
    nodes: NodeIndices,
    operators: Mapping[int, str],
    fused_groups: Sequence[NodeIndices],
    probes_per_round: int,
) -> Iterator[list[NodeIndices]]:
    """Yields partitions for errors in one region, in every layer, or in a few regions.

    None of them divides a fused group.
    """
    group_of_node = {node: group for group in fused_groups for node in group}
    units = list(dict.fromkeys(group_of_node.get(node, (node,)) for node in nodes))
    if len(units) > 1:
        yield _split_evenly(units, probes_per_round)
    kinds = ["fused" if len(unit) > 1 else operators[unit[0]] for unit in units]
    kind_counts = Counter(kind for kind in kinds if kind not in COMPUTE_INTENSIVE_OPERATORS)
    part_of_kind = {
        kind: rank % (probes_per_round - 1)
        for rank, (kind, _) in enumerate(kind_counts.most_common())
    }
    nodes_by_part: dict[int, list[int]] = {}
    for unit, kind in zip(units, kinds, strict=True):
        nodes_by_part.setdefault(part_of_kind.get(kind, -1), []).extend(unit)
    if len(units) > probes_per_round and len(nodes_by_part) > 1:
        yield [tuple(nodes_by_part[index]) for index in sorted(nodes_by_part)]
    # If half of the nodes or more remain, the error is not localised and finer parts do not help.
    if probes_per_round < len(units) and len(nodes) < len(operators) / 2:
        yield _split_evenly(units, 2 * probes_per_round)


def _split_evenly(units: Sequence[NodeIndices], part_count: int) -> list[NodeIndices]:
    part_count = min(part_count, len(units))
    bounds = [index * len(units) // part_count for index in range(part_count + 1)]
    return [tuple(chain(*units[start:stop])) for start, stop in pairwise(bounds)]


def _split_groups(
    nodes: NodeIndices, operators: Mapping[int, str], fused_groups: Sequence[NodeIndices]
) -> list[NodeIndices]:
    """Returns up to two subsets of `nodes` that convert compute-intensive nodes of fused groups.

    The first converts the last such node of each group, and the second converts all of them.
    """
    intensive_nodes = [
        [node for node in group if operators[node] in COMPUTE_INTENSIVE_OPERATORS]
        for group in fused_groups
        if group[0] in nodes
    ]
    conversions = (tuple(chain(*(group[start:] for group in intensive_nodes))) for start in (-1, 0))
    node_sets = dict.fromkeys(
        _remove_nodes(nodes, converted_nodes) for converted_nodes in conversions if converted_nodes
    )
    return [fp32_nodes for fp32_nodes in node_sets if fp32_nodes]


def _remove_nodes(nodes: NodeIndices, removed_nodes: NodeIndices) -> NodeIndices:
    return tuple(sorted(set(nodes) - set(removed_nodes)))


def _select_parts(probes: Sequence[_Probe], base_excess: float, base_score: float) -> NodeIndices:
    """Returns the parts with the most gain whose errors, added in quadrature, fit the target.

    `base_score` is that of the set with no part converted. It is infinite if it was not measured.
    """
    passing_probes = [probe for probe in probes if probe.excess <= _TARGET_EXCESS]
    if math.isinf(base_score):
        base_score = max(probe.score for probe in probes if math.isfinite(probe.score))

    def compute_cost(probe: _Probe) -> float:
        gain = max(1 - probe.score / base_score, _MIN_GAIN)
        return (probe.excess**2 - base_excess**2) / gain

    squared_excess = base_excess**2
    converted_nodes: list[int] = []
    for probe in sorted(passing_probes, key=compute_cost):
        new_squared_excess = squared_excess + probe.excess**2 - base_excess**2
        if new_squared_excess <= _TARGET_EXCESS**2:
            squared_excess = new_squared_excess
            converted_nodes += probe.converted_nodes
    return tuple(converted_nodes)

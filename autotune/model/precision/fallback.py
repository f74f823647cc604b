"""Finds the kinds of node that a backend cannot build or load in a lower precision.

Importing this loads no heavy library.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

# Builds with the given kinds kept in FP32. Returns the error message, or "" on success.
type TryBuild = Callable[[frozenset[str]], str]


def find_rejected_kinds(
    kinds: Sequence[str], error: str, try_build: TryBuild
) -> frozenset[str] | None:
    """Returns a minimal subset of `kinds` that must stay in FP32 for the build to succeed.

    `error` is the message of the build that converts all `kinds`. Returns None if the build
    fails for every subset that is tried.
    """
    rejected_kinds = frozenset[str]()
    while named_kinds := _find_named_kinds(kinds, error) - rejected_kinds:
        rejected_kinds |= named_kinds
        if not (error := try_build(rejected_kinds)):
            return rejected_kinds
    remaining_kinds = [kind for kind in kinds if kind not in rejected_kinds]
    if not remaining_kinds or try_build(frozenset(kinds)):
        return None
    return _find_kinds_by_bisection(remaining_kinds, frozenset(kinds), try_build)


def _find_named_kinds(kinds: Sequence[str], error: str) -> frozenset[str]:
    """Returns the `kinds` that the message `error` identifies.

    TensorRT's parser reports the operator of a rejected node in parentheses. TensorRT-RTX names
    only cuDNN when it cannot compile a grouped convolution.
    """
    if "cuDNN" in error:
        return frozenset(kind for kind in kinds if kind.endswith(" grouped"))
    operators = re.findall(r"\bnode \S+ \((\w+)\)", error)
    return frozenset(kind for kind in kinds if kind.split()[0] in operators)


def _find_kinds_by_bisection(
    candidates: Sequence[str], fp32_kinds: frozenset[str], try_build: TryBuild
) -> frozenset[str]:
    """Returns `fp32_kinds` without the `candidates` that can be converted.

    At least one of `candidates` must be known to require FP32.
    """
    if len(candidates) == 1:
        return fp32_kinds
    first_half, second_half = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    if not try_build(fp32_kinds.difference(first_half)):
        return _find_kinds_by_bisection(second_half, fp32_kinds.difference(first_half), try_build)
    fp32_kinds = _find_kinds_by_bisection(first_half, fp32_kinds, try_build)
    if not try_build(fp32_kinds.difference(second_half)):
        return fp32_kinds.difference(second_half)
    return _find_kinds_by_bisection(second_half, fp32_kinds, try_build)

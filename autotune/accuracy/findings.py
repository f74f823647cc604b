"""What a check finds in one output, and how a failure is worded."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from autotune.accuracy.tolerance import MAX_MEDIAN_NOISE_RATIO
from autotune.config import AccuracyConfig
from autotune.model.tensors import Array, Tensors
from autotune.model.workload import Request, format_shape
from autotune.store.tensor_files import quote_name

# The loss of an output that cannot be compared. JSON has no infinity.
MAX_LOSS = 1e30
# A suggested limit is at least this many times the loss, since another build may lose more.
_SUGGESTED_LIMIT_FACTOR = 1.1
_MIN_MEDIAN_REQUESTS = 3


class Limit(Enum):
    """The flag that sets the limit of a finding."""

    TOLERANCE = auto()
    THRESHOLD = auto()
    NONE = auto()


class Finding(NamedTuple):
    output_name: str
    loss: float  # What a row records.
    excess: float  # The value of the metric over its limit. 1 or more fails.
    description: str  # It follows the output's name.
    limit: Limit = Limit.NONE
    element: str = ""  # From `describe_element`.
    noise_ratio: float | None = None  # Its median over the requests is limited.


def describe_element(actual: Array, expected: Array, flat_index: int) -> str:
    index = ", ".join(map(str, np.unravel_index(flat_index, actual.shape)))
    values = (array.flat[flat_index].item() for array in (actual, expected))
    texts = [f"{value:.7g}" if isinstance(value, float) else value for value in values]
    return f"element [{index}] is {texts[0]}, expected {texts[1]}"


def describe_failure(request: Request, finding: Finding) -> str:
    details = "; ".join(filter(None, (f"on {request.label}", finding.element)))
    return f"{finding.output_name} {finding.description} ({details})"


def find_medians(findings: Sequence[tuple[Request, Finding]]) -> list[tuple[Request, Finding]]:
    """Applies the limit of the median noise ratio to each output that has enough requests."""
    by_output: dict[str, list[tuple[Request, Finding]]] = {}
    for request, finding in findings:
        if finding.noise_ratio is not None:
            by_output.setdefault(finding.output_name, []).append((request, finding))
    medians = []
    for pairs in (pairs for pairs in by_output.values() if len(pairs) >= _MIN_MEDIAN_REQUESTS):
        pairs.sort(key=lambda pair: pair[1].noise_ratio or 0)
        request, finding = pairs[(len(pairs) - 1) // 2]
        ratio, limit = finding.noise_ratio or 0, MAX_MEDIAN_NOISE_RATIO
        description = (
            f"has a relative error of {finding.loss:.3g} on the median request, which is "
            f"{ratio:.3g} times its rounding noise, and the limit is {limit:g}"
        )
        medians.append((request, finding._replace(excess=ratio / limit, description=description)))
    return medians


def compare_shapes(actual: Tensors, expected: Tensors) -> Iterator[Finding]:
    for name, array in expected.items():
        if name not in actual:
            yield Finding(name, MAX_LOSS, MAX_LOSS, "is missing")
        elif actual[name].shape != array.shape:
            description = (
                f"has the shape {format_shape(actual[name].shape)}, not {format_shape(array.shape)}"
            )
            yield Finding(name, MAX_LOSS, MAX_LOSS, description)


def compare_finiteness(actual: Tensors, expected: Tensors) -> Iterator[Finding]:
    for name, array in expected.items():
        is_finite = np.isfinite(actual[name]) & np.isfinite(array)
        if not is_finite.all():
            is_equal = (actual[name] == array) | (np.isnan(actual[name]) & np.isnan(array))
            if (is_different := ~(is_finite | is_equal)).any():
                description = (
                    "differs from the reference in NaN or infinity, in "
                    f"{np.count_nonzero(is_different)} of {array.size} elements"
                )
                element = describe_element(actual[name], array, int(is_different.argmax()))
                yield Finding(name, MAX_LOSS, MAX_LOSS, description, Limit.NONE, element)


def find_accepting_flags(findings: Iterable[Finding], rule: AccuracyConfig) -> tuple[str, ...]:
    """Returns the flags under which all `findings` pass. Empty if there are no such flags."""
    findings = list(findings)
    failed = [finding for finding in findings if finding.excess >= 1]
    if any(finding.limit is Limit.NONE or finding.loss >= MAX_LOSS for finding in failed):
        return ()
    flags = []
    if losses := [finding.loss for finding in failed if finding.limit is Limit.THRESHOLD]:
        flags.append(f"--accuracyThreshold={_round_up(max(losses)):g}")
    tolerances = {
        name: _round_up(max(finding.loss for finding in findings if finding.output_name == name))
        for name in sorted({f.output_name for f in failed if f.limit is Limit.TOLERANCE})
    }
    if tolerances:
        entries = (f"{quote_name(k)}:{v:g}" for k, v in {**rule.tolerances, **tolerances}.items())
        flags.append(f"--outputTolerance={','.join(entries)}")
    return tuple(flags)


def _round_up(loss: float) -> float:
    """Returns a limit above `loss`, with two significant digits."""
    step = 10.0 ** (math.floor(math.log10(loss)) - 1)
    return math.ceil(_SUGGESTED_LIMIT_FACTOR * loss / step) * step

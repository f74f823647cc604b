"""Applies the accuracy rule to the outputs of an engine."""

from __future__ import annotations

import importlib
import math
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from autotune.accuracy import metrics, tolerance
from autotune.accuracy.findings import (
    MAX_LOSS,
    Finding,
    Limit,
    compare_finiteness,
    compare_shapes,
    describe_element,
    describe_failure,
    find_accepting_flags,
    find_medians,
)
from autotune.accuracy.masks import find_masked
from autotune.accuracy.references import Reference, References
from autotune.accuracy.result import AccuracyResult
from autotune.accuracy.statistics import upcast_array
from autotune.accuracy.ties import resolve_ties
from autotune.config import AccuracyConfig
from autotune.errors import TuneError
from autotune.model.profiles import match_name_patterns
from autotune.model.tensors import Array, Tensors
from autotune.model.workload import Request, Workload

# Integers must be equal: any share of differing elements is above this.
_EXACT_MATCH_LIMIT = 1e-15


class AccuracyChecker:
    """Creating one validates the rule against the model."""

    def __init__(
        self, workload: Workload, rule: AccuracyConfig, directory: Path, noise_factor: float = 1
    ) -> None:
        """`directory` is searched for the accuracy function.

        `noise_factor` is the rounding error of the engine's precision, relative to FP16's.
        """
        self._workload, self._rule, self._noise_factor = workload, rule, noise_factor
        names = [tensor.name for tensor in workload.signature.outputs]
        self._tolerances = match_name_patterns(rule.tolerances, names, "--outputTolerance")
        self.function = _load_function(rule.function, directory) if rule.function else None
        self._logits = [name for name in names if "logits" in name.lower()] or names[:1]

    def check_outputs(
        self,
        run: Callable[[Request], Tensors],
        references: References,
        request_indices: Iterable[int] | None = None,
    ) -> AccuracyResult:
        """Calls `run` once for each request, or for each of `request_indices`."""
        indices = list(references.request_indices if request_indices is None else request_indices)
        agreement: dict[str, list[bool]] = {}
        findings: list[tuple[Request, Finding]] = []
        for index in indices:
            request, reference = self._workload.requests[index], references[index]
            actual = run(request)
            new_findings = list(self._compare_outputs(actual, reference, references))
            findings += [(request, finding) for finding in new_findings]
            if self._rule.algorithm == "nextToken" and all(f.excess < 1 for f in new_findings):
                for name in self._logits:
                    is_same = actual[name].argmax(-1) == reference.outputs[name].argmax(-1)
                    agreement.setdefault(f"{name} top-1 agreement", []).extend(is_same.ravel())
        losses: dict[str, float] = {}
        for _, (name, loss, *_) in findings:
            losses[name] = max(min(loss, MAX_LOSS), losses.get(name, 0))
        steering = [(request, finding) for request, finding in findings if not request.is_held_out]
        if request_indices is None:  # A median needs the whole workload.
            steering += find_medians(steering)
            findings += find_medians(findings)
        excess = min(max((finding.excess for _, finding in steering), default=0), MAX_LOSS)
        failed = [pair for pair in findings if pair[1].excess >= 1]
        failure = describe_failure(*max(failed, key=lambda pair: pair[1].excess)) if failed else ""
        extras = {name: float(np.mean(values)) for name, values in agreement.items()}
        flags = find_accepting_flags((finding for _, finding in findings), self._rule)
        return AccuracyResult(losses, excess, failure, extras, flags, len(indices))

    def _compare_outputs(
        self, actual: Tensors, reference: Reference, references: References
    ) -> Iterator[Finding]:
        expected = reference.outputs
        if mismatches := list(compare_shapes(actual, expected)):
            yield from mismatches
            return
        if reference.ties:
            expected = resolve_ties(actual, expected, reference.ties)
        if mismatches := list(compare_finiteness(actual, expected)):
            yield from mismatches
            return
        function_losses = self._call_function(actual, reference.outputs)
        for name, loss in function_losses.items():
            yield self._apply_threshold(name, "--accuracyFunction loss", loss)
        for name in (name for name in expected if name not in function_losses):
            arrays = actual[name], expected[name]
            if self._rule.threshold and self._is_covered(name, reference, references):
                yield from self._apply_metric(name, *arrays)
            elif name in reference.tolerances:
                yield from self._apply_default_rule(name, *arrays, reference, references)
            else:
                yield self._compare_integers(name, *arrays, arrays[0] != arrays[1])

    def _apply_default_rule(
        self,
        name: str,
        actual: Array,
        expected: Array,
        reference: Reference,
        references: References,
    ) -> Iterator[Finding]:
        bounds = reference.tolerances[name]
        if bounds.integers is not None:
            yield self._compare_integers(
                name, actual, expected, bounds.integers & (actual != expected)
            )
        error = tolerance.measure_error(actual, expected, bounds, self._noise_factor)
        element = describe_element(actual, expected, error.flat_index)

        def apply_limit(metric: str, value: float, limit: float) -> Finding:
            description = f"has {metric.format(f'{value:.3g}')}, and the limit is {limit:.3g}"
            return Finding(
                name, error.relative, value / limit, description, Limit.TOLERANCE, element
            )

        # The user's files may differ from ONNX Runtime's outputs by more than rounding.
        has_fixed_limit = bounds.noise is None or name in (*self._tolerances, *reference.from_files)
        if has_fixed_limit or self._noise_factor > 1:
            limit = self._tolerances.get(name, tolerance.DEFAULT_TOLERANCE)
            yield apply_limit("a relative error of {}", error.relative, limit)
        if has_fixed_limit or bounds.noise is None:
            return
        max_mean_error = tolerance.MAX_MEAN_ERROR
        if references.has_low_precision:  # No engine of such a model can avoid its noise.
            relative_noise = float((bounds.noise.levels / bounds.field_scales).max())
            max_mean_error = max(max_mean_error, tolerance.MAX_MEDIAN_NOISE_RATIO * relative_noise)
        yield apply_limit("a mean relative error of {}", error.mean, max_mean_error)
        loss = f"a relative error of {error.relative:.3g}"
        yield apply_limit(
            f"{loss}, which is {{}} times its rounding noise",
            error.rms_noise_ratio,
            tolerance.MAX_REQUEST_NOISE_RATIO,
        )._replace(noise_ratio=max(error.rms_noise_ratio, error.unweighted_noise_ratio))
        yield apply_limit(
            f"{loss}, with an element that is off by {{}} times its rounding noise",
            error.element_noise_ratio,
            tolerance.MAX_ELEMENT_NOISE_RATIO,
        )

    def _compare_integers(
        self, name: str, actual: Array, expected: Array, is_different: Array
    ) -> Finding:
        count, limit = int(np.count_nonzero(is_different)), self._tolerances.get(name, 0)
        share = count / max(expected.size, 1)
        description = (
            f"differs in {count} of {expected.size} elements that hold integers, and the limit "
            f"is a share of {limit:g}"
        )
        element = describe_element(actual, expected, int(is_different.argmax())) if count else ""
        return Finding(
            name,
            share,
            share / (limit or _EXACT_MATCH_LIMIT),
            description,
            Limit.TOLERANCE,
            element,
        )

    def _apply_metric(self, name: str, actual: Array, expected: Array) -> Iterator[Finding]:
        arrays = upcast_array(actual), upcast_array(expected)
        masked = find_masked(arrays[1])
        loss = metrics.compute_loss(actual, expected, self._rule, masked)
        finding = self._apply_threshold(name, f"{self._rule.algorithm} loss", loss)
        if finding.excess >= 1:
            with np.errstate(over="ignore", invalid="ignore"):
                error = np.abs(arrays[0] - arrays[1])
            index = int((error if masked is None else np.where(masked, 0, error)).argmax())
            finding = finding._replace(element=describe_element(actual, expected, index))
        yield finding
        if masked is not None and self._rule.algorithm != "nextToken":
            value, index = tolerance.measure_masked_error(*arrays, masked)
            limit = tolerance.DEFAULT_TOLERANCE
            description = f"changes a masked value by {value:.3g} of it, and the limit is {limit}"
            element = describe_element(actual, expected, index)
            yield Finding(name, loss, value / limit, description, Limit.NONE, element)

    def _apply_threshold(self, name: str, metric: str, loss: float) -> Finding:
        limit = self._rule.threshold
        assert limit is not None
        loss = max(loss, 0) if math.isfinite(loss) else MAX_LOSS
        description = f"has a {metric} of {loss:.3g}, and the limit is {limit:.3g}"
        return Finding(name, loss, loss / limit, description, Limit.THRESHOLD)

    def _is_covered(self, name: str, reference: Reference, references: References) -> bool:
        """Returns whether the user's metric, and not the default rule, applies to an output."""
        if self.function or name in self._tolerances:
            return False
        if self._rule.algorithm == "nextToken":
            return name in self._logits
        return name in reference.from_files or not references.has_files

    def _call_function(self, actual: Tensors, expected: Tensors) -> dict[str, float]:
        if self.function is None:
            return {}
        try:
            copies = ({k: v.copy() for k, v in side.items()} for side in (actual, expected))
            result = self.function(*copies)
            losses = result if isinstance(result, Mapping) else dict.fromkeys(expected, result)
            return {str(name): float(loss) for name, loss in losses.items()}
        except Exception as error:  # It is the user's code.
            raise TuneError(f"The accuracy function failed: {error!r}.") from None


def _load_function(function: str | bytes, directory: Path) -> Any:
    if isinstance(function, bytes):
        return pickle.loads(function)
    module, _, name = function.partition(":")
    sys.path.append(str(directory))
    try:
        return getattr(importlib.import_module(module.removesuffix(".py")), name)
    except Exception as error:  # Importing runs the user's code.
        raise TuneError(f"Cannot load --accuracyFunction={function}: {error!r}.") from None

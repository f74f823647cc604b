"""Computes the outputs that every engine is compared with, and their rounding noise."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import onnx_ir as ir

from autotune.accuracy import rounding
from autotune.accuracy.references import RawReference, References, write_references
from autotune.accuracy.selection import TailRunner, find_selections
from autotune.accuracy.statistics import upcast_array
from autotune.accuracy.tie_search import find_ties
from autotune.errors import TuneError
from autotune.model import evaluation, files, graph_edits, tensors
from autotune.model.annotation import infer_types_and_shapes
from autotune.model.tensors import Array, Tensors, is_float
from autotune.model.workload import Request, Workload, format_shape

# A request gets as many runs with simulated rounding as give the workload this many samples of
# each output's noise, within these bounds. An output gives at most _SAMPLES_PER_RUN, since its
# elements' errors are correlated.
_NOISE_SAMPLES = 64
_SAMPLES_PER_RUN = 8
_THREADS_PER_REQUEST, _MAX_CONCURRENCY = 4, 4
_MIN_ROUNDING_RUNS, _MAX_ROUNDING_RUNS = 2, 16


class UnsupportedModelError(Exception):
    """ONNX Runtime cannot run the model, as when it has plugins."""


class ReferenceModel:
    """The source model on the CPU, as it is written and with simulated FP16 rounding."""

    def __init__(self, workload: Workload, thread_count: int) -> None:
        self._workload, path = workload, workload.model_files[0]
        # Most operators of a run are too small to use many threads, so requests run side by side.
        self.concurrency = min(max(thread_count // _THREADS_PER_REQUEST, 1), _MAX_CONCURRENCY)
        self._output_names = [tensor.name for tensor in workload.signature.outputs]
        self._create_evaluator = partial(
            evaluation.create_evaluator, directory=path.parent, threads=thread_count
        )
        self._model = model = files.load_model(path)
        infer_types_and_shapes(model, workload.profiles)
        self.has_low_precision = rounding.has_low_precision(model)
        selections = find_selections(model.graph)
        values = ir.convenience.create_value_mapping(model.graph)
        for selection in selections:
            names = (selection.scores, selection.result, *selection.frontier)
            graph_edits.add_graph_outputs(model.graph, (values[name] for name in names))
        self._tails = {s: TailRunner(model, s, self._create_evaluator) for s in selections}
        try:
            self._evaluate = self._create_evaluator(model.clone())
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise UnsupportedModelError(str(error)) from None
        self._evaluate_rounded: evaluation.Evaluator | None = None
        self._lock = threading.Lock()

    def compute_reference(self, request: Request) -> RawReference | None:
        inputs = tensors.load_inputs(request, self._workload.signature)
        try:
            results = self._evaluate(inputs)
        except Exception as error:
            if request.is_resized:  # The shapes of different inputs need not go together.
                return None
            raise TuneError(
                f"The model fails on {request.label} in ONNX Runtime: {error}. Give valid inputs "
                "with --loadInputs."
            ) from None
        outputs = {name: results[name] for name in self._output_names}
        deviations = self._measure_deviations(inputs, results)
        ties = find_ties(self._tails, results, deviations, self._output_names)
        return RawReference(outputs, {k: v for k, v in deviations.items() if k in outputs}, ties)

    def run_request(self, request: Request) -> Tensors:
        return self._evaluate(tensors.load_inputs(request, self._workload.signature))

    def _measure_deviations(self, inputs: Tensors, results: Tensors) -> dict[str, Array]:
        """Returns the RMS change of each float output and score under simulated rounding."""
        names = dict.fromkeys([*self._output_names, *(s.scores for s in self._tails)])
        squares = {name: np.float64(0) for name in names if is_float(results[name].dtype)}
        if not squares:
            return {}
        # Each selection keeps its result, so that a tie does not count as noise.
        pinned = {selection.result: results[selection.result] for selection in self._tails}
        with self._lock:
            self._evaluate_rounded = self._evaluate_rounded or self._create_rounded(pinned)
        feeds = {**inputs, **{graph_edits.get_override_name(k): v for k, v in pinned.items()}}
        sample_count = min(_SAMPLES_PER_RUN, *(results[name].size or 1 for name in squares))
        run_count = math.ceil(_NOISE_SAMPLES / sample_count / len(self._workload.requests))
        run_count = min(max(run_count, _MIN_ROUNDING_RUNS), _MAX_ROUNDING_RUNS)
        deviations: dict[str, Array] = {}
        for run_index in range(run_count):
            factor = {rounding.FACTOR_INPUT: rounding.get_rounding_factor(run_index)}
            rounded = self._evaluate_rounded(feeds | factor)
            for name in (name for name in squares if rounded[name].shape == results[name].shape):
                with np.errstate(over="ignore", invalid="ignore"):
                    change = upcast_array(rounded[name]) - upcast_array(results[name])
                change[~np.isfinite(change)] = 0
                change /= math.sqrt(run_count)
                deviations[name] = np.hypot(change, deviations.get(name, 0), out=change)
        return deviations

    def _create_rounded(self, pinned: Tensors) -> evaluation.Evaluator:
        model = self._model.clone()
        rounding.insert_rounding(model)
        values = ir.convenience.create_value_mapping(model.graph)
        for name, array in pinned.items():
            dtype = ir.DataType.from_numpy(array.dtype)
            graph_edits.override_value(model.graph, values[name], dtype)
        return self._create_evaluator(model)


def write_model_references(
    workload: Workload, directory: Path, model: ReferenceModel
) -> References:
    return _compute_and_write_references(
        workload,
        directory,
        evaluation.EVALUATOR_NAME,
        model.compute_reference,
        model.has_low_precision,
        model.concurrency,
    )


def write_engine_references(
    workload: Workload, directory: Path, run: Callable[[Request], Tensors], source: str | None
) -> References:
    """With no `source`, the engine is the one under test: it only gives the user's files shapes."""
    return _compute_and_write_references(
        workload, directory, source, lambda request: RawReference(run(request), {})
    )


def _compute_and_write_references(
    workload: Workload,
    directory: Path,
    source: str | None,
    compute: Callable[[Request], RawReference | None],
    has_low_precision: bool = False,
    concurrency: int = 1,
) -> References:
    def compute_with_files(request: Request) -> RawReference | None:
        reference = compute(request)
        if reference is None:
            return None
        from_files = _read_expected(request, workload, reference.outputs)
        computed = reference.outputs if source else {}
        return reference._replace(outputs={**computed, **from_files}, from_files=tuple(from_files))

    def iterate_references() -> Iterator[tuple[str, RawReference | None]]:
        with ThreadPoolExecutor(concurrency) as pool:
            # An engine must run on the thread that loaded it.
            apply = pool.map if concurrency > 1 else map
            for requests in batched(workload.requests, concurrency):
                labels = (request.label for request in requests)
                yield from zip(labels, apply(compute_with_files, requests), strict=True)

    return write_references(
        directory, source or "your files", iterate_references(), has_low_precision
    )


def _read_expected(request: Request, workload: Workload, computed: Tensors) -> dict[str, Array]:
    """Returns the user's reference outputs, which must have the shapes of those `computed`."""
    if not request.expected:
        return {}
    outputs = {tensor.name: tensor for tensor in workload.signature.outputs}
    shapes = {name: array.shape for name, array in computed.items()}
    for name, header in tensors.read_headers(request.expected, outputs, shapes).items():
        if name not in computed:
            raise TuneError(f"A reference holds {name}, but the outputs are {', '.join(computed)}.")
        if header.shape != shapes[name]:
            raise TuneError(
                f"The reference for {name} on {request.label} is {format_shape(header.shape)} "
                f"{header.dtype}, but the output is {format_shape(shapes[name])} "
                f"{computed[name].dtype}."
            )
    expected = tensors.read_arrays(request.expected, outputs, shapes)
    # The output's type decides which rule applies, whatever type the file has.
    for name, array in expected.items():
        if is_float(array.dtype) != is_float(computed[name].dtype):
            expected[name] = tensors.cast_array(
                array, outputs[name], f"The reference of {request.label}"
            )
    return expected

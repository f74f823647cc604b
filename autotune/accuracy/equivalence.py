"""Compares a model after its exact rewrites with its source, on the CPU."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from autotune.accuracy.checker import AccuracyChecker
from autotune.accuracy.reference_model import ReferenceModel, write_model_references
from autotune.config import AccuracyConfig
from autotune.model import evaluation, files
from autotune.model.probe_shapes import (
    create_resized_request,
    get_range_shapes,
    iterate_unequal_shapes,
)
from autotune.model.tensors import Tensors, load_inputs
from autotune.model.workload import Request, Workload


def find_difference(
    workload: Workload, source: Path, rewritten: Path, directory: Path, thread_count: int
) -> str:
    """Returns how `rewritten` differs from `source` at some shape of a profile, or "".

    Raises CannotRunError if ONNX Runtime cannot run `source`.
    """
    candidates = [
        shapes
        for profile in workload.profiles
        for shapes in (
            *(get_range_shapes(profile, bound) for bound in ("min", "opt")),
            *iterate_unequal_shapes(profile, workload.signature),
        )
    ]
    distinct = {tuple(shapes.items()): shapes for shapes in candidates}.values()
    requests = [
        create_resized_request(
            workload.requests, workload.signature, shapes, directory / f"{index}.npz"
        )
        for index, shapes in enumerate(distinct)
    ]
    requests = requests or [replace(workload.requests[0], expected=None, is_resized=True)]
    workload = replace(workload, model_files=(source,), requests=tuple(requests))
    source_model = ReferenceModel(workload, thread_count)
    references = write_model_references(workload, directory / "references", source_model)
    current = requests[0]

    def run_rewritten(request: Request) -> Tensors:
        nonlocal current
        current = request
        return evaluate(load_inputs(request, workload.signature))

    try:
        evaluate = evaluation.create_evaluator(
            files.load_model(rewritten), rewritten.parent, thread_count
        )
        return (
            AccuracyChecker(workload, AccuracyConfig(), directory)
            .check_outputs(run_rewritten, references)
            .failure
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        return f"it fails on {current.label}: {error}"

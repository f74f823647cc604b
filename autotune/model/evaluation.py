"""Runs a model on the CPU without graph optimisation.

ONNX Runtime is an optional dependency, because installing it would overwrite onnxruntime-gpu.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx_ir as ir

from autotune.model.tensors import Array, Tensors

HAS_ONNX_RUNTIME = find_spec("onnxruntime") is not None
EVALUATOR_NAME = (
    "ONNX Runtime" if HAS_ONNX_RUNTIME else "onnx.reference (slow: pip install onnxruntime)"
)

type Evaluator = Callable[[Tensors], dict[str, Array]]


def create_evaluator(model: ir.Model, directory: Path, threads: int) -> Evaluator:
    """Returns a function from inputs to outputs. `directory` contains the external data."""
    if HAS_ONNX_RUNTIME:
        from autotune.model import session

        ort_session = session.open_unoptimized_session(model, directory, threads)
        return lambda inputs: session.run_session(ort_session, inputs)
    from onnx.reference import ReferenceEvaluator

    reference_evaluator = ReferenceEvaluator(ir.to_proto(ir.external_data.load_to_model(model)))
    output_names = reference_evaluator.output_names
    return lambda inputs: dict(
        zip(output_names, map(np.asarray, reference_evaluator.run(None, dict(inputs))), strict=True)
    )

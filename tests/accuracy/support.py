"""Checks simulated engine outputs against the references of a small model."""

from pathlib import Path

import numpy as np

from autotune.accuracy.checker import AccuracyChecker
from autotune.flags.parse import parse_arguments
from autotune.tasks.setup import compute_references, load_model_workload
from devtools import graphs

X = np.random.default_rng(0).normal(size=(8, 50)).astype(np.float32)


def create_check(*flags):
    """Returns a function that checks model.onnx's reference outputs after `change` edits them."""
    options = parse_arguments(["--onnx=model.onnx", *flags], Path.cwd())
    workload = load_model_workload(options, Path.cwd())
    references = compute_references(workload, options, Path("references"), 1)

    def check_outputs(change, noise_factor=1):
        indices = iter(references.request_indices)
        checker = AccuracyChecker(workload, options.accuracy, Path.cwd(), noise_factor)
        return checker.check_outputs(
            lambda _: change(dict(references[next(indices)].outputs)), references
        )

    return check_outputs


def check_change(
    change, x=X, *flags, body="y = Identity(x)", outputs="float[?,?] y", shape="", **constants
):
    """Returns the result for an engine whose outputs on `x` are `change` of the reference's."""
    dimensions = f"[{shape}]" if shape else list(x.shape)
    graphs.save_model(f"(float{dimensions} x) => ({outputs})", body, **constants)
    np.savez("x.npz", x=x)
    inputs = [] if any("loadInputs" in flag for flag in flags) else ["--loadInputs=x.npz"]
    return create_check(*inputs, *flags)(change)


def set_element(index, value, name="y"):
    def change_outputs(outputs):
        outputs[name][index] = value
        return outputs

    return change_outputs


def round_outputs(outputs, dtype=np.float16):
    return {name: array.astype(dtype).astype(array.dtype) for name, array in outputs.items()}


def make_metric_flags(name, threshold=0.5):
    return f"--accuracyAlgorithm={name}", f"--accuracyThreshold={threshold}"

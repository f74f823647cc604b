"""Small models written as text."""

from pathlib import Path

import numpy as np
import onnx


def save_model(signature, body, opset=18, path="model.onnx", **constants):
    """Returns the absolute path. A tuple in `constants` is the shape of random weights."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "custom": 1]>'
    model = onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }}")
    rng = np.random.default_rng(0)
    for name, value in constants.items():
        array = np.asarray(rng.normal(0, 0.3, value) if isinstance(value, tuple) else value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return Path(path).absolute()


def save_linear_model(batch=4, **arguments):
    return save_model(
        f"(float[{batch},16] x) => (float[{batch},8] y)", "y = MatMul(x, w)", w=(16, 8), **arguments
    )


def save_requests(shapes, directory="samples", name="x"):
    Path(directory).mkdir(exist_ok=True)
    rng = np.random.default_rng(1)
    for index, shape in enumerate(shapes):
        np.savez(Path(directory, f"{index}.npz"), **{name: rng.normal(size=shape)})
    return Path(directory).absolute()

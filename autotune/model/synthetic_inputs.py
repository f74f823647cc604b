"""Random inputs for use when the user provides none. They are valid but not realistic."""

from __future__ import annotations

import numpy as np

from autotune.config import Shape
from autotune.model.tensors import Array, is_float
from autotune.model.workload import Tensor


def generate_input(
    tensor: Tensor, shape: Shape, index_limit: int | None, rng: np.random.Generator
) -> Array:
    """Returns a random array. `index_limit` is the size of the table that `tensor` indexes."""
    dtype, name = np.dtype(tensor.dtype), tensor.name.lower()
    values: object
    if tensor.is_shape:
        values = np.reshape(shape, tensor.get_buffer_shape(shape))
    elif "mask" in name and shape:
        # As in padded text, each row is ones followed by zeros, and at least half of it is ones.
        lengths = rng.integers((shape[-1] + 1) // 2, shape[-1] + 1, (*shape[:-1], 1))
        values = np.arange(shape[-1]) < lengths
    elif index_limit is not None:
        values = rng.integers(max(index_limit, 1), size=shape)
    elif is_float(dtype):
        values = rng.uniform(-1, 1, shape)
    elif dtype.kind == "b":
        values = rng.integers(2, size=shape)
    elif dtype.itemsize == 1:
        values = rng.integers(256, size=shape)
    else:  # An integer of unknown use: 1 is a valid length, divisor and, nearly always, index.
        values = rng.integers(2, size=shape) if len(shape) > 1 else np.ones(shape)
    return np.asarray(values).astype(dtype)

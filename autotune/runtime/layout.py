"""Tensors in an engine's own memory layout, such as HWC or CHW32."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from autotune.model.tensors import Array

_NUMPY_DTYPE_NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
}


def to_numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return np.dtype(_NUMPY_DTYPE_NAMES.get(dtype.name, dtype.name.lower()))


class Layout(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()  # In vectors. Empty for row-major.
    vector_axis: int = -1
    vector_size: int = 1

    @classmethod
    def from_context(cls, context: Any, name: str) -> Layout:
        engine, profile = context.engine, context.active_optimization_profile
        row_major = cls(
            to_numpy_dtype(engine.get_tensor_dtype(name)), tuple(context.get_tensor_shape(name))
        )
        # The lean runtime's bindings lack the TensorFormat enum, so compare the description.
        if engine.get_tensor_format_desc(name, profile).startswith("Row major linear"):
            return row_major
        return row_major._replace(
            strides=tuple(context.get_tensor_strides(name)),
            vector_axis=engine.get_tensor_vectorized_dim(name, profile),
            vector_size=max(engine.get_tensor_components_per_element(name, profile), 1),
        )

    @property
    def nbytes(self) -> int:
        if not self.strides or 0 in self.shape:
            return int(np.prod(self.shape)) * self.dtype.itemsize
        extents = (
            int(offsets.max()) // self.vector_size + stride
            for offsets, stride in zip(self._compute_axis_offsets(), self.strides, strict=True)
        )
        return max(extents) * self.vector_size * self.dtype.itemsize

    def pack_array(self, array: Array) -> Array:
        array = np.asarray(array, self.dtype, order="C")
        if not self.strides:
            return array
        packed = np.zeros(self.nbytes // self.dtype.itemsize, self.dtype)
        packed[self._compute_element_offsets()] = array
        return packed

    def unpack_array(self, data: Array) -> Array:
        values = data.view(self.dtype)
        return (
            values[self._compute_element_offsets()] if self.strides else values.reshape(self.shape)
        )

    def _compute_element_offsets(self) -> Array:
        return np.asarray(sum(np.ix_(*self._compute_axis_offsets())))

    def _compute_axis_offsets(self) -> list[Array]:
        """Returns, for each axis, the offset in elements that each index contributes."""
        axis_offsets = []
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            index, step = np.arange(size), stride * self.vector_size
            vector_index, component_index = np.divmod(
                index, self.vector_size if axis == self.vector_axis else 1
            )
            axis_offsets.append(vector_index * step + component_index)
        return axis_offsets

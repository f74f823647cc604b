"""ONNX Runtime CPU sessions that support all tensor types, including BF16 and FP8."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from autotune.model.tensors import Array, Tensors

VERSION: str = onnxruntime.__version__
_OPTIMIZATION_LEVELS = {
    "none": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


def create_session_options(thread_count: int, optimization_level: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4
    options.graph_optimization_level = _OPTIMIZATION_LEVELS[optimization_level]
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def open_session(serialized_model: bytes, options: Any) -> Any:
    return onnxruntime.InferenceSession(
        serialized_model, options, providers=["CPUExecutionProvider"]
    )


def open_unoptimized_session(model: ir.Model, directory: Path, thread_count: int) -> Any:
    """Returns a session without graph optimisation. `directory` contains the external data."""
    options = create_session_options(thread_count, "none")
    # This order follows the file, so each tensor is consumed and freed soon after it is computed.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(directory)
    )
    return open_session(ir.to_proto(model).SerializeToString(), options)


def run_session(session: Any, inputs: Tensors) -> dict[str, Array]:
    output_names = [output.name for output in session.get_outputs()]
    feed = {name: _to_ort_value(array) for name, array in inputs.items()}
    return dict(
        zip(
            output_names,
            map(_to_numpy_array, session.run_with_ort_values(output_names, feed)),
            strict=True,
        )
    )


def _to_ort_value(array: Array) -> Any:
    if array.dtype.isbuiltin == 1:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    # NumPy itself has no BF16 or FP8.
    bits, onnx_type = array.view(f"u{array.itemsize}"), int(ir.DataType.from_numpy(array.dtype))
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx_type)


def _to_numpy_array(value: Any) -> Array:
    dtype = ir.DataType(value.element_type()).numpy()
    if dtype.isbuiltin == 1:
        return np.array(value.numpy())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, dtype).reshape(value.shape())

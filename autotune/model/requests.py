"""Finds the user's requests, and checks each against the model's signature before loading it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from autotune.config import SampleFiles, Shape, TensorFiles
from autotune.errors import TuneError, format_suggestion
from autotune.model.profiles import Shapes, match_name_patterns
from autotune.model.tensors import cast_array, load_inputs, read_arrays, read_headers
from autotune.model.workload import Request, Signature, Tensor, format_shape
from autotune.store.tensor_files import list_archives

# A shape tensor holds one size for each axis of another tensor, or two for padding.
_MAX_SHAPE_TENSOR_SIZE = 64


def find_requests(
    sample_files: Sequence[SampleFiles], signature: Signature, raw_shapes: Shapes
) -> list[Request]:
    """Returns the requests in `sample_files`, reading only headers and shape tensors.

    `raw_shapes` has the shapes of the inputs that are stored as raw files.
    """
    tensors = {tensor.name: tensor for tensor in signature.inputs}
    buffer_shapes = {
        name: tensors[name].get_buffer_shape(shape) for name, shape in raw_shapes.items()
    }
    requests = []
    for label, inputs, expected in _iterate_files(sample_files, signature):
        shapes = {}
        for name, header in sorted(read_headers(inputs, tensors, buffer_shapes).items()):
            _check_shape(header.shape, tensor := _get_input(name, tensors, label), label)
            shapes[name] = header.shape
            if tensor.is_shape:
                array = read_arrays(inputs, {name: tensor}, buffer_shapes)[name]
                shapes[name] = tuple(cast_array(array, tensor, label).ravel().tolist())
        if isinstance(inputs, Path) and (missing_names := tensors.keys() - shapes.keys()):
            raise TuneError(
                f"{label} lacks the input {min(missing_names)}. "
                f"It has {', '.join(shapes) or 'none'}, and the model takes {', '.join(tensors)}."
            )
        requests.append(
            Request(label, (inputs,), shapes, expected, shapes.keys() == tensors.keys())
        )
    return requests


def compute_request_digest(request: Request, signature: Signature) -> str:
    """Returns a SHA-256 of the tensors that the user provided, in the model's types."""
    provided_inputs = tuple(tensor for tensor in signature.inputs if tensor.name in request.shapes)
    hasher = hashlib.sha256()
    for name, array in sorted(load_inputs(request, Signature(provided_inputs, ())).items()):
        hasher.update(f"{name}{array.shape}".encode() + array.tobytes())
    return hasher.hexdigest()


def _iterate_files(
    sample_files: Sequence[SampleFiles], signature: Signature
) -> Iterator[tuple[str, TensorFiles, TensorFiles | None]]:
    """Yields the label, the inputs and the reference outputs of each request."""
    for sample in sample_files:
        inputs, outputs = sample.inputs, sample.outputs
        if isinstance(outputs, Mapping):
            outputs = match_name_patterns(
                outputs, [tensor.name for tensor in signature.outputs], "--loadRefOutputs"
            )
        if isinstance(inputs, Mapping):
            input_paths = match_name_patterns(
                inputs, [tensor.name for tensor in signature.inputs], "--loadInputs"
            )
            yield ", ".join(path.name for path in input_paths.values()), input_paths, outputs
        elif inputs.is_dir():
            if outputs is not None and not (isinstance(outputs, Path) and outputs.is_dir()):
                raise TuneError(
                    f"--loadInputs is the directory {inputs}, so --loadRefOutputs must also be "
                    f"a directory; got {outputs}."
                )
            paths = list_archives(inputs)
            if outputs is not None and outputs != inputs and outputs.is_relative_to(inputs):
                paths = [path for path in paths if not path.is_relative_to(outputs)]
            if not paths:
                raise TuneError(
                    f"{inputs} contains no .npz files. Save each request with numpy.savez."
                )
            for name in (path.relative_to(inputs) for path in paths):
                yield str(name), inputs / name, None if outputs is None else outputs / name
        elif inputs.suffix.lower() != ".npz" and inputs.exists() and len(signature.inputs) == 1:
            yield inputs.name, {signature.inputs[0].name: inputs}, outputs
        else:
            yield inputs.name, inputs, outputs


def _get_input(name: str, tensors: Mapping[str, Tensor], label: str) -> Tensor:
    if name not in tensors:
        raise TuneError(
            f"{label} holds {name}, but the model's inputs are {', '.join(tensors)}."
            f"{format_suggestion(name, tensors)}"
        )
    return tensors[name]


def _check_shape(shape: Shape, tensor: Tensor, label: str) -> None:
    if not tensor.matches_shape(shape) or (
        tensor.is_shape and math.prod(shape) > _MAX_SHAPE_TENSOR_SIZE
    ):
        hint = " A raw file needs --shapes." if len(shape) == 1 and tensor.is_dynamic else ""
        raise TuneError(
            f"{label}: {tensor.name} must have the shape {format_shape(tensor.shape)}, but it has "
            f"{format_shape(shape)}.{hint}"
        )

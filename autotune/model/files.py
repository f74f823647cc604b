"""Reading and writing models of any size."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from autotune.digest import compute_sha256
from autotune.errors import TuneError
from autotune.model.provenance import assign_source_indices
from autotune.store.atomic import copy_file, write_bytes

# Protobuf is limited to 2 GiB, and serialisation keeps several copies of the model in memory.
MAX_EMBEDDED_BYTES = 1 << 30
# Smaller tensors stay embedded, because shape inference cannot read external constants.
_MIN_EXTERNAL_BYTES = 1024


def _read_model(path: Path) -> ir.Model:
    try:
        model = ir.load(path, format="protobuf")
    except (OSError, DecodeError, ir.serde.SerdeError) as error:
        raise TuneError(f"Cannot read {path} as an ONNX model: {error}. Check the file.") from error
    if not model.graph.outputs:
        raise TuneError(f"{path} is not an ONNX model, or it has no outputs. Check the file.")
    for tensor in _list_external_tensors(model):
        data_path = Path(tensor.path)
        min_size = (tensor.offset or 0) + tensor.nbytes
        if not data_path.is_file() or data_path.stat().st_size < min_size:
            raise TuneError(
                f"The weights of {path} are missing or cut short: expected at least "
                f"{min_size} bytes in {data_path}. Restore that file."
            )
    return model


def _list_external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    attribute_values = (
        attribute.value
        for node in model.graph.all_nodes()
        for attribute in node.attributes.values()
    )
    tensors = (*(tensor for _, tensor in iterate_weights(model)), *attribute_values)
    return [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]


def load_model(path: Path) -> ir.Model:
    """Returns the model with functions inlined and source indices assigned.

    External initializers of at least `_MIN_EXTERNAL_BYTES` stay on disk.
    """
    model = _read_model(path)
    if model.functions:
        # TensorRT prefers a plugin to a function of the same name, so those calls must stay.
        InlinePass(lambda function: function.domain != "trt.plugins")(model)
    model.meta["files"] = (
        path,
        *sorted({Path(tensor.path) for tensor in _list_external_tensors(model)}),
    )
    _embed_tensors(model, _MIN_EXTERNAL_BYTES)
    assign_source_indices(model)
    return model


def get_model_paths(model: ir.Model) -> tuple[Path, ...]:
    """Returns the path that `model` was loaded from, then the paths of its external data."""
    return tuple(model.meta["files"])


def iterate_weights(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value, value.const_value


def _embed_tensors(model: ir.Model, size_threshold_bytes: float) -> None:
    """Embeds all external attribute tensors, and initializers under `size_threshold_bytes`."""
    for value, tensor in iterate_weights(model):
        if isinstance(tensor, ir.ExternalTensor) and tensor.nbytes < size_threshold_bytes:
            value.const_value = _load_external_tensor(tensor)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, _load_external_tensor(attribute.value))


def _load_external_tensor(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    return ir.external_data.convert_tensors_from_external([tensor])[0]


def load_embedded_model(path: Path) -> ir.Model:
    """Returns the model with all of its weights in memory."""
    model = load_model(path)
    _embed_tensors(model, float("inf"))
    return model


def save_model(model: ir.Model, path: Path) -> None:
    """Writes `path`, and also `{path}.data` if the weights exceed `MAX_EMBEDDED_BYTES`."""
    if sum(tensor.nbytes for _, tensor in iterate_weights(model)) <= MAX_EMBEDDED_BYTES:
        _embed_tensors(model, float("inf"))
        ir.save(model, path, format="protobuf")
    else:
        data_filename = f"{path.name}.data"
        ir.save(model, path, "protobuf", data_filename, size_threshold_bytes=_MIN_EXTERNAL_BYTES)


def copy_model(source: Path, destination: Path) -> None:
    """Copies the model and its external data from `source` to `destination`.

    The data file's name contains its content hash, so no other model's weights are overwritten. The
    working directory needs space for one temporary copy of the data.
    """
    model = _read_model(source)
    _embed_tensors(model, _MIN_EXTERNAL_BYTES)
    if any(isinstance(tensor, ir.ExternalTensor) for _, tensor in iterate_weights(model)):
        with TemporaryDirectory(dir=Path.cwd()) as temporary_directory:
            ir.external_data.unload_from_model(
                model, temporary_directory, "data", size_threshold_bytes=_MIN_EXTERNAL_BYTES
            )
            data_path = Path(temporary_directory, "data")
            data_filename = f"{destination.name}.{compute_sha256([data_path])[:12]}.data"
            _set_external_location(model, data_filename)
            # A loader resolves external data relative to the model path, which may be a symbolic
            # link or its target.
            for directory in {destination.parent.resolve(), destination.resolve().parent}:
                copy_file(data_path, directory / data_filename, mode_of=destination)
    write_bytes(destination, ir.to_proto(model).SerializeToString())


def _set_external_location(model: ir.Model, location: str) -> None:
    for value, tensor in iterate_weights(model):
        if isinstance(tensor, ir.ExternalTensor):
            value.const_value = ir.ExternalTensor(
                location,
                tensor.offset,
                tensor.length,
                tensor.dtype,
                shape=tensor.shape,
                name=str(tensor.name),
            )

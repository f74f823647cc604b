"""Tensors on disk: raw, .npy and .npz files. Nothing is ever unpickled."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes  # noqa: F401 - Registers the BF16 and FP8 dtypes with NumPy.
import numpy as np
from numpy.typing import NDArray

from autotune.config import Shape, TensorFiles
from autotune.errors import TuneError
from autotune.model.workload import Request, Signature, Tensor, format_shape

type Array = NDArray[Any]
type Tensors = Mapping[str, Array]

_NUMPY_SUFFIXES = (".npy", ".npz")


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


def save_tensors(path: Path, tensors: Tensors) -> None:
    """Writes an .npz file with arbitrary array names. BF16 and FP8 are upcast to FP32."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in tensors.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                np.save(file, array if array.dtype.isbuiltin == 1 else array.astype(np.float32))


class Header(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]


def read_headers(
    files: TensorFiles, tensors: Mapping[str, Tensor], shapes: Mapping[str, Shape]
) -> dict[str, Header]:
    """Returns the shape and type of each stored array, without loading or decompressing it.

    A raw file takes its shape from `shapes`, or is flat.
    """
    if isinstance(files, Path):
        with _translate_read_errors(files), _open_archive(files) as archive:
            members = _list_members(archive)
            return {name: _read_header(archive.open(member)) for name, member in members.items()}
    headers = {}
    for name, path in files.items():
        with _translate_read_errors(path), _open_array(path, name) as file:
            is_raw = path.suffix.lower() not in _NUMPY_SUFFIXES
            headers[name] = (
                _get_raw_header(path, tensors[name], shapes.get(name))
                if is_raw
                else _read_header(file)
            )
    return headers


def read_arrays(
    files: TensorFiles, tensors: Mapping[str, Tensor], shapes: Mapping[str, Shape]
) -> dict[str, Array]:
    """Returns the arrays of `files` named in `tensors`, uncast. Validate their headers first."""
    if isinstance(files, Path):
        with _translate_read_errors(files), _open_archive(files) as archive:
            return {
                name: np.lib.format.read_array(archive.open(member))
                for name, member in _list_members(archive).items()
                if name in tensors
            }
    arrays = {}
    for name, path in files.items():
        if name not in tensors:
            continue
        with _translate_read_errors(path), _open_array(path, name) as file:
            if path.suffix.lower() in _NUMPY_SUFFIXES:
                arrays[name] = np.lib.format.read_array(file)
            else:
                shape, dtype = _get_raw_header(path, tensors[name], shapes.get(name))
                arrays[name] = np.fromfile(path, dtype).reshape(shape)
    return arrays


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (TuneError, MemoryError):
        raise
    except Exception as error:  # A corrupt file can raise zlib, zipfile or tokenize errors.
        raise TuneError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from None


def _open_archive(path: Path) -> zipfile.ZipFile:
    if path.suffix.lower() == ".npy":
        raise ValueError("it holds one unnamed array. Give it as NAME:FILE")
    return zipfile.ZipFile(path)


def _list_members(archive: zipfile.ZipFile) -> dict[str, str]:
    return {member.removesuffix(".npy"): member for member in archive.namelist()}


@contextmanager
def _open_array(path: Path, name: str) -> Iterator[IO[bytes]]:
    """Opens `path`. For an .npz file, opens the member `name`, or else its only member."""
    if path.suffix.lower() != ".npz":
        with path.open("rb") as file:
            yield file
        return
    with zipfile.ZipFile(path) as archive:
        members = _list_members(archive)
        if name not in members and len(members) != 1:
            raise TuneError(f"{path} has no array {name}; it has {', '.join(members)}.")
        yield archive.open(members.get(name) or next(iter(members.values())))


def _read_header(file: IO[bytes]) -> Header:
    npy_format = np.lib.format
    is_version_1 = npy_format.read_magic(file) == (1, 0)
    read_header = (
        npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
    )
    shape, _, dtype = read_header(file)
    if dtype.kind not in "biuf":
        raise ValueError(f"it is not a file of numeric arrays: one has the type {dtype}")
    return Header(shape, dtype)


def _get_raw_header(path: Path, tensor: Tensor, shape: Shape | None) -> Header:
    dtype, byte_count = np.dtype(tensor.dtype), path.stat().st_size
    shape = (byte_count // dtype.itemsize,) if shape is None else shape
    if byte_count != (expected_byte_count := math.prod(shape) * dtype.itemsize):
        raise TuneError(
            f"{path} has {byte_count} bytes, but {tensor.name} "
            f"({format_shape(shape)} {dtype}) needs {expected_byte_count}. "
            "Check its type and shape, or save it as .npy."
        )
    return Header(shape, dtype)


def cast_array(array: Array, tensor: Tensor, label: str) -> Array:
    """Returns `array` cast to `tensor.dtype`. `label` identifies the request in errors.

    Floats may be rounded. Raises TuneError if the cast changes a value in any other way.
    """
    dtype = np.dtype(tensor.dtype)
    if array.dtype == dtype:
        return np.asarray(array, order="C")
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            result = array.astype(dtype, order="C")
        if is_float(dtype) and is_float(array.dtype):
            preserves_values = np.array_equal(np.isfinite(result), np.isfinite(array))
        else:
            preserves_values = np.array_equal(result, array)
        if preserves_values:
            return result
    raise TuneError(
        f"{label}: {tensor.name} must be {dtype}, but it is {array.dtype}, with values that "
        f"{dtype} cannot hold. Convert it."
    )


def load_inputs(request: Request, signature: Signature) -> dict[str, Array]:
    tensors = {tensor.name: tensor for tensor in signature.inputs}
    shapes = {name: tensors[name].get_buffer_shape(shape) for name, shape in request.shapes.items()}
    arrays: dict[str, Array] = {}
    for files in request.inputs:
        arrays.update(read_arrays(files, tensors, shapes))
    return {name: cast_array(arrays[name], tensors[name], request.label) for name in tensors}


def resize_array(array: Array, shape: Shape) -> Array:
    """Crops or tiles `array` to `shape`, which preserves ID ranges and image statistics."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    indices_by_axis = map(np.mod, map(np.arange, shape), array.shape)
    return np.asarray(array[np.ix_(*indices_by_axis)])

"""The reference outputs of a workload, kept on disk and read one request at a time."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from autotune.accuracy.statistics import TensorSums
    from autotune.accuracy.ties import Ties
    from autotune.accuracy.tolerance import Tolerance
    from autotune.model.tensors import Tensors

# The scale of an output is pooled over at most this many requests, which bounds memory.
_MAX_POOLED_REQUESTS = 64


class RawReference(NamedTuple):
    """One request's reference, before the scale of each output is known."""

    outputs: Tensors
    deviations: Tensors  # Each element's RMS change under simulated rounding, where known.
    ties: Ties | None = None
    from_files: tuple[str, ...] = ()  # The outputs that --loadRefOutputs gave.


class Reference(NamedTuple):
    outputs: Tensors
    tolerances: Mapping[str, Tolerance]  # Of the float outputs.
    ties: Ties | None
    from_files: tuple[str, ...]


@dataclass(frozen=True)
class References:
    """The files are this process's own, in its private scratch directory, so pickle is safe."""

    directory: Path
    source: str  # What computed them.
    request_indices: tuple[int, ...]  # The requests that have one.
    has_files: bool  # Some output came from --loadRefOutputs.
    has_low_precision: bool  # The source model quantises, or computes in 16 bits.
    notes: tuple[str, ...]

    def __getitem__(self, index: int) -> Reference:
        reference: Reference = _read_pickle(self.directory / str(index))
        return reference


def write_references(
    directory: Path,
    source: str,
    references: Iterable[tuple[str, RawReference | None]],
    has_low_precision: bool,
) -> References:
    """`references` has the label of each request, and its reference if the model can run it."""
    import numpy as np

    from autotune.accuracy.scale import fit_scale
    from autotune.accuracy.statistics import compute_sums
    from autotune.accuracy.tolerance import fit_tolerance
    from autotune.model.tensors import is_float

    directory.mkdir(exist_ok=True)
    indices, notes, has_files = [], {}, False
    sums: dict[str, list[TensorSums]] = {}
    extremes: dict[str, set[float]] = {}
    for index, (label, raw) in enumerate(references):
        if raw is None:
            notes[label] = f"Accuracy is not checked on {label}, which the model cannot run."
            continue
        _write_pickle(directory / str(index), raw)
        indices.append(index)
        has_files |= bool(raw.from_files)
        for name, array in ((name, array) for name, array in raw.outputs.items() if array.size):
            with np.errstate(invalid="ignore"):
                extremes.setdefault(name, set()).update((float(array.min()), float(array.max())))
            if is_float(array.dtype) and len(sums.setdefault(name, [])) < _MAX_POOLED_REQUESTS:
                sums[name].append(compute_sums(array, raw.deviations.get(name)))
            if np.isnan(array).any():
                notes[name] = f"The reference for {name} holds NaN on {label}."
    for name in (name for name, values in extremes.items() if len(values) == 1):
        notes[name] = f"The output {name} is constant on these inputs, so it tests little."

    scales = {name: fit_scale(request_sums) for name, request_sums in sums.items()}
    for path in (directory / str(index) for index in indices):
        outputs, deviations, ties, from_files = _read_pickle(path)
        tolerances = {
            name: fit_tolerance(scales[name], array, deviations.get(name))
            for name, array in outputs.items()
            if array.size and is_float(array.dtype)
        }
        for candidates in ties.candidates if ties else ():
            for name, layout in candidates.layouts.items():
                if name in tolerances and (noise := tolerances[name].noise) is not None:
                    # A row may change its position, so each has the noise of the noisiest.
                    rows = layout.split_rows(noise.elements)
                    rows = np.broadcast_to(rows.max(1, keepdims=True), rows.shape)
                    noise.elements[...] = layout.join_rows(rows, noise.elements.shape)
        _write_pickle(path, Reference(outputs, tolerances, ties, from_files))
    return References(
        directory, source, tuple(indices), has_files, has_low_precision, tuple(notes.values())
    )


def _write_pickle(path: Path, value: object) -> None:
    with path.open("wb") as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)


def _read_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)

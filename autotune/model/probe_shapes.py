"""Requests at additional shapes of a profile, created by resizing an existing request."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from autotune.config import Shape
from autotune.model import tensors
from autotune.model.workload import Profile, Request, Signature, format_shape, is_dimension_name

type Shapes = Mapping[str, Shape]


def get_range_shapes(profile: Profile, bound: str) -> Shapes:
    """Returns the shape of each input at `bound`, which is "min", "opt" or "max"."""
    return {name: getattr(shape_range, bound) for name, shape_range in profile.items()}


def iterate_unequal_shapes(profile: Profile, signature: Signature) -> Iterator[Shapes]:
    """Yields shapes within `profile` whose dynamic dimensions differ where possible.

    A model declares neither which unnamed dimensions must be equal nor which sizes it accepts, so
    this yields several candidates. The model may fail on some of them.
    """
    declared_shapes = {
        tensor.name: tensor.shape or () for tensor in signature.inputs if not tensor.is_shape
    }

    def assign_sizes(by_axis: bool, choose_size: Callable[[int, int, int, int], int]) -> Shapes:
        """Calls `choose_size(group_index, minimum, optimum, maximum)` for each dimension.

        Dimensions with the same name and bounds form a group. If `by_axis`, so do unnamed
        dimensions with the same axis and bounds.
        """
        group_indices: dict[Hashable, int] = {}
        shapes = {}
        for name, shape_range in profile.items():
            sizes = []
            for axis, (minimum, optimum, maximum) in enumerate(zip(*shape_range, strict=True)):
                label = (
                    str(declared_shapes[name][axis])
                    if axis < len(declared_shapes.get(name, ()))
                    else ""
                )
                key = label if is_dimension_name(label) else axis if by_axis else (name, axis)
                index = (
                    group_indices.setdefault((key, minimum, maximum), len(group_indices))
                    if minimum < maximum
                    else 0
                )
                sizes.append(choose_size(index, minimum, optimum, maximum))
            shapes[name] = tuple(sizes)
        return shapes

    for by_axis in (False, True):
        yield assign_sizes(
            by_axis, lambda index, minimum, _, maximum: min(minimum + 1 + index, maximum)
        )
    # A model that needs multiples of some size accepts the bounds of the profile.
    yield assign_sizes(
        True,
        lambda index, minimum, optimum, maximum: (
            minimum,
            optimum if optimum > minimum else maximum,
        )[index % 2],
    )
    yield assign_sizes(
        True,
        lambda index, minimum, optimum, maximum: (
            optimum if optimum > minimum else maximum,
            minimum,
        )[index % 2],
    )


def create_resized_request(
    requests: Sequence[Request],
    signature: Signature,
    shapes: Shapes,
    path: Path,
    label: str = "",
    profile_index: int | None = None,
) -> Request:
    """Crops or repeats the largest of `requests` to `shapes`, and saves it at `path`."""
    largest_request = max(
        requests, key=lambda request: sum(map(math.prod, request.shapes.values()))
    )
    arrays, all_shapes = (
        tensors.load_inputs(largest_request, signature),
        {**largest_request.shapes, **shapes},
    )
    for tensor in signature.inputs:
        array, shape = arrays[tensor.name], all_shapes[tensor.name]
        arrays[tensor.name] = (
            np.reshape(shape, array.shape)
            if tensor.is_shape
            else tensors.resize_array(array, shape)
        )
    tensors.save_tensors(path, arrays)
    label = label or ",".join(f"{name}:{format_shape(shape)}" for name, shape in shapes.items())
    return Request(label, (path,), all_shapes, is_resized=True, profile_index=profile_index)

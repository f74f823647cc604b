"""A model's signature and requests, as plain values that the parent process can use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from autotune.config import Shape, TensorFiles

# Each profile adds to the build's time and to the engine's size.
MAX_HOT_SHAPES = 8


@dataclass(frozen=True)
class Tensor:
    """An input or an output."""

    name: str
    dtype: str  # NumPy's or ml_dtypes' name.
    # A dynamic dimension is its name, or "" if it has none. None means an unknown rank.
    shape: tuple[int | str, ...] | None
    is_shape: bool = False  # A shape tensor: profiles hold its values, not its shape.

    @property
    def static_shape(self) -> Shape | None:
        if self.shape is None or not all(isinstance(size, int) for size in self.shape):
            return None
        return tuple(map(int, self.shape))

    @property
    def is_dynamic(self) -> bool:
        return self.is_shape or self.static_shape is None

    def matches_shape(self, shape: Shape) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(
                size >= 0 if isinstance(expected, str) else size == expected
                for size, expected in zip(shape, self.shape, strict=True)
            )
        )

    def get_buffer_shape(self, shape: Shape) -> Shape:
        """Returns the array shape for a flag's `shape`, which for a shape tensor is its values."""
        if not self.is_shape:
            return shape
        return () if self.shape == () else (len(shape),)


def is_dimension_name(text: str) -> bool:
    """Returns whether `text` names a dimension. Exporters write `?` or `-1` for any unknown one."""
    return text.lower() not in ("none", "unknown") and any(map(str.isalpha, text))


def format_shape(shape: Iterable[int | str] | None) -> str:
    """Returns `shape` in the syntax of the shape flags, such as 1x3x224x224."""
    if shape is None:
        return "any shape"
    return "x".join(str(size) or "?" for size in shape) or "scalar"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


class ShapeRange(NamedTuple):
    min: Shape
    opt: Shape
    max: Shape

    def contains_shape(self, shape: Shape) -> bool:
        return len(shape) == len(self.min) and all(
            minimum <= size <= maximum
            for minimum, size, maximum in zip(self.min, shape, self.max, strict=True)
        )


# An optimisation profile: a range for each dynamic input and each shape tensor.
type Profile = Mapping[str, ShapeRange]


def find_static_profile(
    profiles: Iterable[Profile], shapes: Mapping[str, Shape], default_index: int
) -> int:
    """Returns the index of the profile that accepts only `shapes`, or else `default_index`."""
    for index, profile in enumerate(profiles):
        if all(
            shape_range.min == shape_range.max == shapes[name]
            for name, shape_range in profile.items()
        ):
            return index
    return default_index


@dataclass(frozen=True)
class Request:
    """One set of inputs. Its tensors stay on disk until they are needed."""

    label: str  # For messages: the file's name, or the origin of synthetic inputs.
    inputs: tuple[TensorFiles, ...]  # Together they hold every input.
    shapes: Mapping[str, Shape]  # Of every input; for a shape tensor, its values.
    expected: TensorFiles | None = None  # The user's reference outputs.
    is_user_provided: bool = False  # Every input came from the user.
    is_held_out: bool = False  # Excluded from range collection and sensitivity analysis.
    # Resized from another request to a shape of a profile. The model may fail on it.
    is_resized: bool = False
    profile_index: int | None = None  # The profile to run it in, if that is not --useProfile.


class WeightedShape(NamedTuple):
    """A distinct set of input shapes, a request that has them, and their share of requests."""

    label: str
    request: Request
    weight: float


@dataclass(frozen=True)
class Workload:
    signature: Signature
    profiles: tuple[Profile, ...]  # Empty for a static model.
    requests: tuple[Request, ...]  # Every engine is checked on all of them.
    weighted_shapes: tuple[WeightedShape, ...]  # In descending weight; weights sum to 1.
    distinct_user_request_count: int
    model_files: tuple[Path, ...]  # The model, then its external weights.
    # Maps "model", "inputs", "references" and "accuracy_rule" to a SHA-256, to detect changes.
    digests: Mapping[str, str]
    random_nodes: tuple[str, ...] = ()  # The labels of the nodes that generate random numbers.

    def count_unit_axes(self) -> int:
        """Returns the maximum count of dynamic axes that can be 1, over inputs and profiles.

        An input whose range in a profile is a single shape is not counted.
        """
        shapes = {tensor.name: tensor.shape or () for tensor in self.signature.inputs}
        axis_counts = (
            sum(
                min_size <= 1 and size != min_size
                for min_size, size in zip(shape_range.min, shapes[name], strict=False)
            )
            for profile in self.profiles
            for name, shape_range in profile.items()
            if shape_range.min != shape_range.max
        )
        return max(axis_counts, default=0)

    def get_profiles_with_hot_shapes(self) -> tuple[Profile, ...]:
        """Returns the user's profiles, then a static profile for each most frequent shape."""
        if not self.profiles:
            return ()
        static_profiles = (
            {name: ShapeRange(*[request.shapes[name]] * 3) for name in self.profiles[0]}
            for _, request, _ in self.weighted_shapes[:MAX_HOT_SHAPES]
        )
        return (
            *self.profiles,
            *(profile for profile in static_profiles if profile not in self.profiles),
        )

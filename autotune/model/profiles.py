"""Resolves the shape flags to optimisation profiles."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence

from autotune.config import ProfileShapes, Shape
from autotune.errors import TuneError, format_suggestion
from autotune.model.workload import Profile, ShapeRange, Tensor, format_shape
from autotune.store.tensor_files import quote_name

type Shapes = Mapping[str, Shape]


def match_name_patterns[T](
    values_by_pattern: Mapping[str, T], names: Sequence[str], flag: str
) -> dict[str, T]:
    """Returns the values of `values_by_pattern`, keyed by the `names` that each pattern matches.

    A pattern may contain one `*`, and an exact name takes precedence. Raises TuneError if a pattern
    of `flag` matches no name.
    """
    values_by_name: dict[str, T] = {}
    for pattern, value in values_by_pattern.items():
        prefix, wildcard, suffix = pattern.partition("*")
        matches = [
            name
            for name in names
            if name == pattern
            or (wildcard and name.startswith(prefix) and name[len(prefix) :].endswith(suffix))
        ]
        if not matches:
            raise TuneError(
                f"{flag} names {pattern}, which is not one of {', '.join(names)}."
                f"{format_suggestion(pattern, names)}"
            )
        values_by_name |= {
            name: value for name in matches if name == pattern or name not in values_by_pattern
        }
    return values_by_name


def validate_shapes(
    shapes_by_pattern: Shapes, inputs: Sequence[Tensor], flag: str
) -> dict[str, Shape]:
    """Returns the shapes of `flag` by input name. Raises TuneError if one does not match."""
    shapes = match_name_patterns(shapes_by_pattern, [tensor.name for tensor in inputs], flag)
    for tensor in inputs:
        shape = shapes.get(tensor.name)
        if shape is not None and not tensor.matches_shape(tensor.get_buffer_shape(shape)):
            kind = "values" if tensor.is_shape else "shape"
            raise TuneError(
                f"{flag} gives {tensor.name} the {kind} {format_shape(shape)}, but the model's "
                f"{tensor.name} has the shape {format_shape(tensor.shape)}."
            )
    return shapes


def resolve_profiles(
    inputs: Sequence[Tensor],
    flags: Sequence[ProfileShapes],
    shapes: Shapes,
    request_shapes: Sequence[Shapes],
) -> tuple[Profile, ...]:
    """Returns one profile for each entry of `flags` (at least one), or none for a static model.

    `shapes` is the value of --shapes. `request_shapes` has the shapes of the user's requests, the
    most frequent first.
    """
    return tuple(
        profile
        for profile_flags in flags or [ProfileShapes()]
        if (profile := _resolve_profile(inputs, profile_flags, shapes, request_shapes))
    )


def _resolve_profile(
    inputs: Sequence[Tensor], flags: ProfileShapes, shapes: Shapes, request_shapes: Sequence[Shapes]
) -> Profile:
    min_shapes, opt_shapes, max_shapes = (
        validate_shapes(getattr(flags, bound), inputs, f"--{bound}Shapes")
        for bound in ShapeRange._fields
    )
    profile = {}
    for name in (tensor.name for tensor in inputs if tensor.is_dynamic):
        min_shape, explicit_opt_shape, max_shape = (
            min_shapes.get(name),
            opt_shapes.get(name),
            max_shapes.get(name),
        )
        opt_shape = _get_first_shape(explicit_opt_shape, max_shape, min_shape, shapes.get(name))
        if opt_shape is None:
            raise _make_missing_shape_error(name, inputs, request_shapes)
        shape_range = ShapeRange(
            _get_first_shape(min_shape, opt_shape) or (),
            opt_shape,
            _get_first_shape(max_shape, opt_shape) or (),
        )
        if not (
            len(shape_range.min) == len(shape_range.max) and shape_range.contains_shape(opt_shape)
        ):
            bounds = ", ".join(
                f"{bound} {format_shape(shape)}" for bound, shape in shape_range._asdict().items()
            )
            raise TuneError(f"The shapes of {name} must satisfy min <= opt <= max; got {bounds}.")
        profile[name] = shape_range
    for candidate in (*request_shapes, shapes):
        if all(
            name in candidate and shape_range.contains_shape(candidate[name])
            for name, shape_range in profile.items()
        ):
            names_without_opt = profile.keys() - opt_shapes.keys()
            return profile | {
                name: profile[name]._replace(opt=candidate[name]) for name in names_without_opt
            }
    return profile


def _get_first_shape(*shapes: Shape | None) -> Shape | None:
    return next((shape for shape in shapes if shape is not None), None)


def _make_missing_shape_error(
    name: str, inputs: Sequence[Tensor], request_shapes: Sequence[Shapes]
) -> TuneError:
    dynamic_inputs = [tensor for tensor in inputs if tensor.is_dynamic]

    def format_shape_flag(flag_name: str, shapes: Mapping[str, Sequence[int | str] | None]) -> str:
        entries = (f"{quote_name(key)}:{format_shape(shape)}" for key, shape in shapes.items())
        return shlex.quote(f"--{flag_name}={','.join(entries)}")

    if request_shapes and all(
        tensor.name in request for tensor in dynamic_inputs for request in request_shapes
    ):
        min_shapes, max_shapes = {}, {}
        for tensor in dynamic_inputs:
            sizes_by_axis = list(
                zip(*(request[tensor.name] for request in request_shapes), strict=False)
            )
            min_shapes[tensor.name] = [min(sizes) for sizes in sizes_by_axis]
            max_shapes[tensor.name] = [max(sizes) for sizes in sizes_by_axis]
        suggestion = (
            "The requests cover this range; extend it to all shapes expected in production: "
            f"{format_shape_flag('minShapes', min_shapes)} "
            f"{format_shape_flag('maxShapes', max_shapes)}"
        )
    else:
        example_shapes = {
            tensor.name: ("VALUES",) if tensor.is_shape else tensor.shape
            for tensor in dynamic_inputs
        }
        suggestion = (
            f"Specify {format_shape_flag('shapes', example_shapes)}, "
            "or a range with --minShapes and --maxShapes."
        )
    return TuneError(f"The input {name} is dynamic, and no flag gives its shape. {suggestion}")

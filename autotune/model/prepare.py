"""Resolves the profiles, accuracy requests and timed shapes of a workload."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from autotune.config import Shape, TuneConfig
from autotune.digest import compute_sha256
from autotune.errors import TuneError
from autotune.model import tensors
from autotune.model.probe_shapes import create_resized_request, get_range_shapes
from autotune.model.profiles import Shapes, resolve_profiles, validate_shapes
from autotune.model.requests import compute_request_digest, find_requests
from autotune.model.synthetic_inputs import generate_input
from autotune.model.workload import (
    Profile,
    Request,
    ShapeRange,
    Signature,
    WeightedShape,
    Workload,
    format_shape,
)
from autotune.space.default import MIN_REQUESTS_FOR_LOSSY_KNOBS

_SYNTHETIC_REQUEST_COUNT = 2


def prepare_workload(
    signature: Signature,
    options: TuneConfig,
    directory: Path,
    *,
    index_limits: Mapping[str, int],
    model_files: tuple[Path, ...],
    profiles: tuple[Profile, ...] | None = None,
) -> Workload:
    """Returns the workload, and writes synthetic and resized inputs to `directory`.

    `profiles` are those of an existing engine; if None, they are resolved from the shape flags.
    `index_limits` maps each index input to the size of the smallest table that it indexes.
    """
    input_options = options.inputs
    for tensor in () if options.skip_inference else (*signature.inputs, *signature.outputs):
        if re.match(r"u?int[24]$|float4", tensor.dtype):
            raise TuneError(
                f"{tensor.name} has the packed type {tensor.dtype}, which cannot be checked. "
                "Cast it to 8 bits or more in the model, or build with --skipInference."
            )
    shapes = validate_shapes(input_options.shapes, signature.inputs, "--shapes")
    default_shapes = _resolve_default_shapes(signature, options, shapes, profiles)
    user_requests = find_requests(input_options.sample_files, signature, default_shapes)
    if profiles is None:
        shape_counts = Counter(tuple(request.shapes.items()) for request in user_requests)
        request_shapes = [dict(items) for items, _ in shape_counts.most_common()]
        profiles = resolve_profiles(
            signature.inputs, input_options.profiles, shapes, request_shapes
        )
    if input_options.use_profile >= max(len(profiles), 1):
        raise TuneError(
            f"--useProfile={input_options.use_profile}, but there is no such profile. "
            f"Expected an index below {max(len(profiles), 1)}."
        )
    profile = profiles[input_options.use_profile] if profiles else {}
    default_shapes |= {name: shape_range.opt for name, shape_range in profile.items()} | shapes

    for request in user_requests:  # This bounds the size of each array before any is loaded.
        _check_range(request, profile)
    requests_with_digests = [
        (request, compute_request_digest(request, signature)) for request in user_requests
    ]
    distinct_digests = list(
        dict.fromkeys(
            digest for request, digest in requests_with_digests if request.is_user_provided
        )
    )
    held_out_digests = distinct_digests[
        MIN_REQUESTS_FOR_LOSSY_KNOBS - 1 :: MIN_REQUESTS_FOR_LOSSY_KNOBS
    ]
    requests = [
        replace(request, is_held_out=digest in held_out_digests)
        for request, digest in requests_with_digests
    ]
    requests = requests or [
        Request(f"made-up input {index}", (), {}) for index in range(_SYNTHETIC_REQUEST_COUNT)
    ]
    directory.mkdir(exist_ok=True)
    for index, request in enumerate(requests):
        if missing_inputs := [
            tensor for tensor in signature.inputs if tensor.name not in request.shapes
        ]:
            rng, path = np.random.default_rng([options.seed, index]), directory / f"{index}.npz"
            missing_shapes = {tensor.name: default_shapes[tensor.name] for tensor in missing_inputs}
            arrays = {
                tensor.name: generate_input(
                    tensor, missing_shapes[tensor.name], index_limits.get(tensor.name), rng
                )
                for tensor in missing_inputs
            }
            tensors.save_tensors(path, arrays)
            request = replace(
                request, inputs=(*request.inputs, path), shapes={**request.shapes, **missing_shapes}
            )
        requests[index] = request
        _check_range(request, profile)
    checked_profiles = profiles if model_files else ()  # Their references require a model.
    range_requests = _create_range_requests(
        requests, checked_profiles, input_options.use_profile, signature, directory
    )
    reference_files = [request.expected for request in requests if request.expected]
    return Workload(
        signature,
        profiles,
        (*requests, *range_requests),
        _compute_weighted_shapes(requests, profile),
        len(distinct_digests),
        model_files,
        {
            "model": compute_sha256(model_files),
            "inputs": hashlib.sha256(
                "".join(digest for _, digest in requests_with_digests).encode()
            ).hexdigest(),
            "references": _compute_reference_digest(reference_files),
        },
    )


def _resolve_default_shapes(
    signature: Signature, options: TuneConfig, shapes: Shapes, profiles: tuple[Profile, ...] | None
) -> dict[str, Shape]:
    """Returns the input shapes that the model and flags determine, for reading raw files."""
    default_shapes = {
        tensor.name: tensor.static_shape or ()
        for tensor in signature.inputs
        if not tensor.is_dynamic
    }
    if profiles is None:
        try:
            profiles = resolve_profiles(signature.inputs, options.inputs.profiles, shapes, [])
        except TuneError:  # Raised again later, with a suggestion based on the request shapes.
            profiles = ()
    for profile in profiles[options.inputs.use_profile :][:1]:
        default_shapes |= {name: shape_range.opt for name, shape_range in profile.items()}
    return default_shapes | dict(shapes)


def _check_range(request: Request, profile: Profile) -> None:
    for name, shape_range in profile.items():
        if name in request.shapes and not shape_range.contains_shape(request.shapes[name]):
            raise TuneError(
                f"{request.label}: {name} is {format_shape(request.shapes[name])}, "
                f"outside the profile's range of {format_shape(shape_range.min)} to "
                f"{format_shape(shape_range.max)}. Widen --minShapes and --maxShapes."
            )


def _compute_weighted_shapes(
    requests: Sequence[Request], profile: Profile
) -> tuple[WeightedShape, ...]:
    requests_by_label: dict[str, list[Request]] = {}
    for request in requests:
        label = ",".join(f"{name}:{format_shape(request.shapes[name])}" for name in profile)
        requests_by_label.setdefault(label or "static", []).append(request)
    weighted_shapes = (
        WeightedShape(label, group[0], len(group) / len(requests))
        for label, group in requests_by_label.items()
    )
    return tuple(sorted(weighted_shapes, key=lambda entry: -entry.weight))


def _create_range_requests(
    requests: Sequence[Request],
    profiles: Sequence[Profile],
    used_index: int,
    signature: Signature,
    directory: Path,
) -> Iterator[Request]:
    """Yields a request for each profile bound that `requests` do not cover."""
    for index, profile in enumerate(profiles):
        is_used = index == used_index
        covered_shapes = [
            {name: request.shapes[name] for name in profile} for request in requests if is_used
        ]
        for bound in ("min", "max") if is_used else ShapeRange._fields:
            if (shapes := get_range_shapes(profile, bound)) not in covered_shapes:
                covered_shapes.append(dict(shapes))
                label = f"{'the profile' if is_used else f'profile {index}'}'s {bound} shapes"
                path, profile_index = directory / f"{bound}-{index}.npz", None if is_used else index
                yield create_resized_request(
                    requests, signature, shapes, path, label, profile_index
                )


def _compute_reference_digest(reference_files: Sequence[Mapping[str, Path] | Path]) -> str:
    path_groups = (
        [files] if isinstance(files, Path) else files.values() for files in reference_files
    )
    try:
        return compute_sha256(path for group in path_groups for path in group)
    except OSError as error:
        raise TuneError(f"Cannot read the reference {error.filename}: {error.strerror}.") from None

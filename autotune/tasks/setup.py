"""The tasks that set a job up. The parent imports this, so heavy imports are inside them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.accuracy.references import References
from autotune.backends.base import Toolchain
from autotune.backends.factory import create_backend
from autotune.config import TuneConfig
from autotune.errors import TuneError
from autotune.model.workload import Profile, Signature, Workload
from autotune.tasks.benchmark import EngineSpec, LoadedEngine
from autotune.tasks.context import TaskContext

if TYPE_CHECKING:
    import onnx_ir as ir

# What the server imports once, so that no worker has to.
COMMON_MODULES = (
    "numpy",
    "autotune.accuracy.checker",
    "autotune.accuracy.repetition",
    "autotune.model.pipeline",
    "autotune.model.prepare",
    "autotune.accuracy.reference_model",
    "autotune.model.session",
    "autotune.tasks.check",
)


def describe_toolchain(config: TuneConfig, scratch: Path) -> Toolchain:
    return create_backend(config, 0, scratch).describe_toolchain()


def describe_hardware(config: TuneConfig, scratch: Path) -> tuple[tuple[int, ...], dict[str, str]]:
    """Returns the indices of the devices to use, and their description."""
    devices = config.devices or tuple(range(create_backend(config, 0, scratch).count_devices()))
    found = [create_backend(config, device, scratch).describe_hardware() for device in devices]
    if len({entry["gpu"] for entry in found}) > 1:
        listed = ", ".join(
            f"{d} is {entry['gpu']}" for d, entry in zip(devices, found, strict=True)
        )
        raise TuneError(
            f"An engine is tuned for one GPU model, but {listed}. Choose --devices of one."
        )
    return devices, found[0]


def load_model_workload(config: TuneConfig, scratch: Path) -> Workload:
    from autotune.model import files, signature

    assert config.onnx is not None
    model = files.load_model(config.onnx)
    return _create_workload(config, scratch, signature.extract_signature(model), model)


def load_engine_workload(config: TuneConfig, scratch: Path, device: int, engine: Path) -> Workload:
    from autotune.model import files, signature

    found, profiles = create_backend(config, device, scratch).inspect_engine(engine)
    model = files.load_model(config.onnx) if config.onnx else None
    found = replace(found, inputs=signature.extract_signature(model).inputs) if model else found
    return _create_workload(config, scratch, found, model, profiles)


def _create_workload(
    config: TuneConfig,
    scratch: Path,
    signature: Signature,
    model: ir.Model | None,
    profiles: tuple[Profile, ...] | None = None,
) -> Workload:
    """Also validates the accuracy rule, and adds its digest."""
    from autotune.accuracy.checker import AccuracyChecker
    from autotune.accuracy.identity import compute_rule_digest
    from autotune.model import files
    from autotune.model.prepare import prepare_workload
    from autotune.model.randomness import find_random_nodes
    from autotune.model.signature import find_index_limits

    workload = prepare_workload(
        signature,
        config,
        scratch / "inputs",
        index_limits=find_index_limits(model) if model else {},
        model_files=files.get_model_paths(model) if model else (),
        profiles=profiles,
    )
    function = AccuracyChecker(workload, config.accuracy, config.directory).function
    digests = {**workload.digests, "accuracy_rule": compute_rule_digest(config.accuracy, function)}
    return replace(
        workload, digests=digests, random_nodes=find_random_nodes(model) if model else ()
    )


def check_variants(workload: Workload, paths: Sequence[Path]) -> dict[Path, tuple[Path, ...]]:
    """Checks the models that -model:source names. Returns the files of each."""
    from autotune.model.pipeline import check_source

    return {path: check_source(path, workload) for path in paths}


def compute_references(
    workload: Workload, config: TuneConfig, directory: Path, thread_count: int
) -> References | str:
    """Returns ONNX Runtime's outputs, or why it cannot run the model."""
    from autotune.accuracy.checker import AccuracyChecker
    from autotune.accuracy.reference_model import (
        ReferenceModel,
        UnsupportedModelError,
        write_model_references,
    )

    try:
        model = ReferenceModel(workload, thread_count)
    except UnsupportedModelError as error:
        return str(error)
    references = write_model_references(workload, directory, model)
    if workload.random_nodes:
        checker = AccuracyChecker(workload, config.accuracy, config.directory)
        if failure := checker.check_outputs(model.run_request, references).failure:
            raise TuneError(
                f"No engine can pass the accuracy check, since {', '.join(workload.random_nodes)} "
                f"makes each run differ. In a second run of the model itself, {failure}. Export "
                "the random values as an input, or compare distributions with --accuracyFunction."
            )
    return references


def compute_engine_references(
    context: TaskContext, device: int, spec: EngineSpec, source: str | None
) -> References:
    from autotune.accuracy.reference_model import write_engine_references

    infer = LoadedEngine(context, context.create_backend(device), spec).infer
    return write_engine_references(context.workload, context.scratch / "references", infer, source)


def collect_ranges(workload: Workload, model: Path, path: Path, threads: int) -> str:
    """Writes the ranges to `path`. Returns why they are unknown, or an empty string."""
    from autotune.model.pipeline import write_value_ranges

    return write_value_ranges(workload, model, path, threads)

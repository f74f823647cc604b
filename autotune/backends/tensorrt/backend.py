"""TensorRT 10 and 11 and TensorRT-RTX, distinguished by feature detection."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from autotune.backends import nvml
from autotune.backends.base import (
    Backend,
    GpuInterference,
    Runner,
    Toolchain,
    make_unsupported_flag_error,
)
from autotune.backends.tensorrt.build import build_serialized_engine, build_trivial_engine
from autotune.backends.tensorrt.configure import list_handlers
from autotune.backends.tensorrt.runner import EngineRunner
from autotune.benchmark.samples import SamplingConfig
from autotune.errors import Status, TuneError
from autotune.model.workload import Profile, Signature
from autotune.runtime import cuda
from autotune.runtime.engine import Engine
from autotune.runtime.library import Library
from autotune.runtime.runtime_cache import RuntimeCache
from autotune.space.backend_knobs import TENSORRT_KNOBS_BY_NAME
from autotune.space.database import parse_database
from autotune.space.knobs import Knob, Stage
from autotune.space.routes import Route


class TensorRTBackend(Backend):
    sampling = SamplingConfig(
        sample_ms=4, min_rounds=6, max_rounds=60, final_rounds=40, repeat_run_count=5000
    )

    @cached_property
    def _library(self) -> Library:
        return Library(self.config)

    @cached_property
    def _gpu(self) -> cuda.Device:
        return cuda.Device(self.device)

    @property
    def _builds_use_gpu(self) -> bool:
        """False for TensorRT-RTX: it times no tactics and compiles on load into a runtime cache."""
        return not self._library.has_api("IRuntimeCache")

    def describe_toolchain(self) -> Toolchain:
        library = self._library
        knob_names = tuple(
            name
            for name, knob in TENSORRT_KNOBS_BY_NAME.items()
            if library.has_api(knob.required_attribute)
        )
        self._check_flags(set(knob_names))
        tuner_version, compiler_knobs = "unknown", tuple[Knob, ...]()
        if library.has_api("IBuilderConfig.all_build_routes"):
            if database := self._create_builder().create_builder_config().all_build_routes:
                tuner_version, compiler_knobs = parse_database(database)
        version = library.trt.__version__
        return Toolchain(
            library.edition,
            version,
            knob_names,
            compiler_knobs,
            tuner_version,
            builds_use_gpu=self._builds_use_gpu,
            compiles_on_load=not self._builds_use_gpu,
        )

    def describe_hardware(self) -> dict[str, str]:
        gpu = self._gpu
        capability = ".".join(
            str(gpu.get_attribute(f"COMPUTE_CAPABILITY_{part}")) for part in ("MAJOR", "MINOR")
        )
        if not self.config.load_engine:
            self._require_supported_gpu()
        return {"gpu": gpu.name, "compute_capability": capability, **nvml.describe_driver()}

    def count_devices(self) -> int:
        return cuda.count_devices()

    def detect_interference(self) -> GpuInterference:
        return nvml.detect_interference(self._gpu.uuid)

    def build_engine(
        self, model: Path, settings: Mapping[str, str], profiles: Sequence[Profile], engine: Path
    ) -> None:
        if self._builds_use_gpu or self.device:
            self._gpu.make_current()
        timing_cache_path = self._get_timing_cache_path(settings)
        plan = build_serialized_engine(
            self._library, self.config.build, model, settings, profiles, timing_cache_path
        )
        engine.write_bytes(plan)

    def load_engine(
        self,
        engine: Path,
        settings: Mapping[str, str],
        signature: Signature,
        use_shared_runtime_cache: bool,
    ) -> Runner:
        return EngineRunner(
            self._open_engine(engine, settings, use_shared_runtime_cache), signature
        )

    def inspect_engine(self, engine: Path) -> tuple[Signature, tuple[Profile, ...]]:
        loaded_engine = self._open_engine(engine, {})
        return loaded_engine.signature, tuple(filter(None, loaded_engine.profiles))

    def _open_engine(
        self, path: Path, settings: Mapping[str, str], use_shared_runtime_cache: bool = False
    ) -> Engine:
        self._gpu.make_current()
        create_runtime_cache = partial(
            RuntimeCache,
            shared_cache_path=self.cache_directory / "kernels.cache",
            use_shared_runtime_cache=use_shared_runtime_cache,
        )
        return Engine(self._library, self.config, self._gpu, path, settings, create_runtime_cache)

    def _get_timing_cache_path(self, settings: Mapping[str, str]) -> Path | None:
        """Returns the timing cache file for a build with `settings`, or None to use no file.

        A compiler knob may change a kernel without changing its cache key, so the builds of a
        sweep that set one share no cache.
        """
        build_config, route = self.config.build, Route.from_values(settings)
        if build_config.no_builder_cache:
            return None
        compiler_settings = route.select_stages(Stage.COMPILER)
        if build_config.timing_cache_file and (self.config.is_single_run or not compiler_settings):
            return build_config.timing_cache_file
        if not self._builds_use_gpu or compiler_settings:
            return None
        builder_settings = sorted(route.select_stages(Stage.BUILDER))
        settings_hash = hashlib.sha256(str(builder_settings).encode()).hexdigest()[:16]
        return self.cache_directory / f"timing-{settings_hash}.cache"

    def _require_supported_gpu(self) -> None:
        """Loads a trivial engine, because TensorRT-RTX rejects a GPU on load, not on build."""
        library, builder = self._library, self._create_builder()
        self._gpu.make_current()
        plan = build_trivial_engine(library.trt, builder)
        with suppress(TypeError):  # See `_create_builder`.
            runtime = library.trt.Runtime(library.logger)
            if plan is not None and runtime.deserialize_cuda_engine(plan) is not None:
                return
        message = f"{library.edition} {library.trt.__version__} rejects the GPU {self._gpu.name}"
        raise TuneError(
            f"{library.make_error(Status.CRASH, message)}. Install a TensorRT that supports it."
        )

    def _create_builder(self) -> Any:
        library = self._library
        try:
            return library.trt.Builder(library.logger)
        except TypeError:  # The bindings raise this when TensorRT returns a null pointer.
            raise TuneError(
                str(library.make_error(Status.CRASH, "TensorRT cannot start"))
            ) from None

    def _check_flags(self, available_knob_names: set[str]) -> None:
        library = self._library
        missing_api_reason = f"{library.edition} {library.trt.__version__} lacks the required API"
        build_config = self.config.build
        for flag in self.config.backend_flags:
            if flag.needs_trtexec:
                raise make_unsupported_flag_error(
                    flag.name, "the safety runtime has no Python bindings"
                )
        if build_config.sparsity == "force":
            raise make_unsupported_flag_error("sparsity=force", "it overwrites the model's weights")
        if build_config.use_dla_core is not None and not self.config.load_engine:
            if build_config.use_dla_core >= (core_count := self._create_builder().num_DLA_cores):
                raise make_unsupported_flag_error(
                    "useDLACore",
                    f"{library.edition} finds {core_count} DLA cores, "
                    f"so index {build_config.use_dla_core} is out of range",
                )
        for name, _, handler in list_handlers(build_config):
            if not library.has_api(handler.required_api):
                raise make_unsupported_flag_error(name, missing_api_reason)
        for flag in self.config.backend_flags:
            if not available_knob_names.issuperset(flag.knob_names):
                raise make_unsupported_flag_error(flag.name, missing_api_reason)

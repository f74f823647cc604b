"""A deserialised engine, with the runtime settings of its execution contexts."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from autotune.config import TuneConfig
from autotune.errors import RouteError, Status, TuneError
from autotune.model.tensors import Tensors
from autotune.model.workload import Profile, ShapeRange, Signature, Tensor, find_static_profile
from autotune.runtime.cuda import Device, Stream
from autotune.runtime.layout import to_numpy_dtype
from autotune.runtime.library import Library
from autotune.runtime.runtime_cache import RuntimeCache
from autotune.space.backend_knobs import HOT_SHAPES, TENSORRT_KNOBS_BY_NAME


class Engine:
    def __init__(
        self,
        library: Library,
        config: TuneConfig,
        device: Device,
        path: Path,
        settings: Mapping[str, str],
        create_runtime_cache: Callable[[Any], RuntimeCache],
    ) -> None:
        self.library, self.config, self.device, self.path = library, config, device, path
        self.directory = config.directory
        self._settings, self._use_profile = settings, config.inputs.use_profile
        self._runtime = self._open_runtime()
        self.cuda_engine = self.deserialize_engine()
        names = list(map(self.cuda_engine.get_tensor_name, range(self.cuda_engine.num_io_tensors)))
        self.inputs = [
            name for name in names if self.cuda_engine.get_tensor_mode(name).name == "INPUT"
        ]
        self.outputs = [name for name in names if name not in self.inputs]
        self.signature = Signature(
            tuple(map(self._describe_tensor, self.inputs)),
            tuple(map(self._describe_tensor, self.outputs)),
        )
        self.profiles = tuple(
            map(self._read_profile, range(self.cuda_engine.num_optimization_profiles))
        )
        if config.runtime.refit_from_onnx:
            self.refit_weights(config.runtime.refit_from_onnx)
        self._set_weight_streaming_budget(self.get_setting("weight_streaming_budget"))
        # TensorRT-RTX cannot be captured in a CUDA graph while it manages the memory itself.
        self._allocation_strategy = library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._trt_runtime_config = self._create_runtime_config()
        self.runtime_cache = (
            create_runtime_cache(self._trt_runtime_config) if self._trt_runtime_config else None
        )

    def get_setting(self, name: str) -> str:
        """Returns the value of the knob `-runtime:{name}`, or its default."""
        knob = TENSORRT_KNOBS_BY_NAME[f"-runtime:{name}"]
        return self._settings.get(knob.name, knob.default)

    def is_on_host(self, name: str) -> bool:
        return bool(self.cuda_engine.get_tensor_location(name).name == "HOST")

    def deserialize_engine(self) -> Any:
        engine = None
        if self.path.stat().st_size:
            with (
                self.path.open("rb") as file,
                mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as data,
            ):
                engine = self._runtime.deserialize_cuda_engine(data)
        if engine is None:
            raise self.library.make_error(Status.CRASH, "the engine does not load")
        return engine

    def refit_weights(self, model_path: Path) -> None:
        trt, logger = self.library.trt, self.library.logger
        if not self.cuda_engine.refittable:
            raise TuneError("The engine cannot be refitted. Build it with --refit.")
        refitter = trt.Refitter(self.cuda_engine, logger)
        parser = trt.OnnxParserRefitter(refitter, logger)
        if not (parser.refit_from_file(str(model_path)) and refitter.refit_cuda_engine()):
            raise self.library.make_error(
                Status.CRASH, f"cannot refit the engine from {model_path}"
            )

    def select_profile(self, inputs: Tensors) -> int:
        """Returns the index of the static profile for `inputs` with hot_shapes=on.

        Otherwise, or if no static profile matches, returns the value of --useProfile.
        """
        if self._settings.get(HOT_SHAPES.name) != "on":
            return self._use_profile
        shapes = {
            name: tuple(inputs[name].ravel().tolist())
            if self.is_on_host(name)
            else inputs[name].shape
            for name in self.inputs
        }
        return find_static_profile(self.profiles, shapes, self._use_profile)

    def create_context(self, profile_index: int, stream: Stream) -> Any:
        context = self.cuda_engine.create_execution_context(
            self._trt_runtime_config or self._allocation_strategy
        )
        if context is None or (
            profile_index and not context.set_optimization_profile_async(profile_index, int(stream))
        ):
            raise self.library.make_error(Status.CRASH, "cannot create an execution context")
        stream.wait_until_idle()
        if ratio := float(self.get_setting("persistent_cache_ratio")):
            max_cache_size = self.device.get_attribute("MAX_PERSISTING_L2_CACHE_SIZE")
            context.persistent_cache_limit = int(ratio * max_cache_size)
        if verbosity := self.config.build.profiling_verbosity:
            context.nvtx_verbosity = getattr(self.library.trt.ProfilingVerbosity, verbosity.upper())
        return context

    def get_scratch_size(self, context: Any) -> int:
        """Returns the bytes of scratch memory that `context` needs under --allocationStrategy."""
        match self.config.runtime.allocation_strategy:
            case "profile":
                index = context.active_optimization_profile
                return int(self.cuda_engine.get_device_memory_size_for_profile_v2(index))
            case "runtime":
                return int(context.update_device_memory_size_for_shapes())
        return int(self.cuda_engine.device_memory_size_v2)

    def get_weights_size(self) -> int:
        """Returns the bytes of weights on the GPU, estimated by file size without EngineStat."""
        weights_size = self.path.stat().st_size
        if self.library.has_api("EngineStat"):
            weights_size = self.cuda_engine.get_engine_stat(
                self.library.trt.EngineStat.TOTAL_WEIGHTS_SIZE
            )
        if self.get_setting("weight_streaming_budget") != "-2":
            weights_size -= (
                self.cuda_engine.streamable_weights_size
                - self.cuda_engine.weight_streaming_budget_v2
            )
        return max(int(weights_size), 0)

    def _create_runtime_config(self) -> Any:
        """Returns an IRuntimeConfig, or None if this edition has no runtime cache."""
        if not self.library.has_api("IRuntimeConfig.create_runtime_cache"):
            return None
        trt_config = self.cuda_engine.create_runtime_config()
        trt_config.set_execution_context_allocation_strategy(self._allocation_strategy)
        # The default strategy compiles in the background, which distorts the first timings.
        strategies = self.library.trt.DynamicShapesKernelSpecializationStrategy
        strategy = getattr(strategies, self.get_setting("specialization").upper())
        trt_config.dynamic_shapes_kernel_specialization_strategy = strategy
        return trt_config

    def _open_runtime(self) -> Any:
        trt, build_config, runtime_config = self.library.trt, self.config.build, self.config.runtime
        runtime = self._outer_runtime = trt.Runtime(self.library.logger)
        if runtime_config.lean_dll_path:
            runtime = runtime.load_runtime(str(runtime_config.lean_dll_path))
            if runtime is None:
                raise TuneError(f"Cannot load --leanDLLPath={runtime_config.lean_dll_path}.")
        self.library.load_plugins(runtime, build_config)
        if (
            build_config.version_compatible
            or runtime_config.use_runtime
            or build_config.set_plugins_to_serialize
        ):
            runtime.engine_host_code_allowed = True
        if build_config.use_dla_core is not None:
            runtime.DLA_core = build_config.use_dla_core
        if runtime_config.tempdir:
            runtime.temporary_directory = str(runtime_config.tempdir)
        for key, permission in runtime_config.tempfile_controls.items():
            bit = 1 << int(getattr(trt.TempfileControlFlag, f"ALLOW_{key.upper()}_FILES"))
            other_flags = runtime.tempfile_control_flags & ~bit
            runtime.tempfile_control_flags = other_flags | (bit if permission == "allow" else 0)
        return runtime

    def _set_weight_streaming_budget(self, budget: str) -> None:
        """`budget` is -2 (disabled), -1 (automatic), a percentage or a size in bytes."""
        if budget == "-2":
            return
        if not (streamable_size := self.cuda_engine.streamable_weights_size):
            raise RouteError(
                Status.BUILD_ERROR, "no weights can be streamed; add --allowWeightStreaming"
            )
        if budget == "-1":
            size = self.cuda_engine.get_weight_streaming_automatic_budget()
        else:
            size = (
                int(streamable_size * float(budget[:-1]) / 100)
                if budget.endswith("%")
                else int(budget)
            )
        self.cuda_engine.weight_streaming_budget_v2 = min(size, streamable_size)

    def _describe_tensor(self, name: str) -> Tensor:
        shape = tuple("" if size < 0 else size for size in self.cuda_engine.get_tensor_shape(name))
        return Tensor(
            name,
            to_numpy_dtype(self.cuda_engine.get_tensor_dtype(name)).name,
            shape,
            self.is_on_host(name),
        )

    def _read_profile(self, index: int) -> Profile:
        def get_bounds(tensor: Tensor) -> Any:
            if tensor.is_shape:
                return self.cuda_engine.get_tensor_profile_values(index, tensor.name)
            return self.cuda_engine.get_tensor_profile_shape(tensor.name, index)

        dynamic_inputs = (tensor for tensor in self.signature.inputs if tensor.is_dynamic)
        return {
            tensor.name: ShapeRange(*map(tuple, get_bounds(tensor))) for tensor in dynamic_inputs
        }

"""Runs an engine on one stream or several."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np

from autotune.backends.base import Runner
from autotune.backends.tensorrt.reports import generate_reports, profile_layers
from autotune.benchmark.samples import InferenceTimestamps
from autotune.errors import RouteError, Status
from autotune.model.tensors import Tensors
from autotune.model.workload import Signature, format_shape
from autotune.runtime.engine import Engine
from autotune.runtime.event_timer import CudaEventTimer
from autotune.runtime.execution_context import ExecutionContext


class EngineRunner(Runner):
    def __init__(self, engine: Engine, signature: Signature) -> None:
        _check_signature(engine.signature, signature)
        self._engine = engine
        self._timers_by_profile: dict[int, list[CudaEventTimer]] = {}
        self._timed_profiles: set[int] = set()
        self._current_timers: list[CudaEventTimer] = []
        self._sleep_ms = engine.config.runtime.sleep_time

    def set_inputs(self, inputs: Tensors, profile_index: int | None = None) -> None:
        engine = self._engine
        is_timed = profile_index is None  # An explicit profile is checked, but never measured.
        if profile_index is None:
            profile_index = engine.select_profile(inputs)
        if profile_index not in self._timers_by_profile:
            execution_contexts = (
                ExecutionContext(engine, profile_index)
                for _ in range(int(engine.get_setting("streams")))
            )
            spin_wait = engine.get_setting("spin_wait") == "on"
            self._timers_by_profile[profile_index] = [
                CudaEventTimer(execution_context, engine.config.runtime, spin_wait)
                for execution_context in execution_contexts
            ]
        self._current_timers = self._timers_by_profile[profile_index]
        for timer in self._current_timers:
            timer.execution_context.set_inputs(inputs)
        if is_timed:
            self._timed_profiles.add(profile_index)
            self.lacks_graph |= self._current_timers[0].execution_context.lacks_graph
            self.device_memory = max(self.device_memory or 0, self._compute_device_memory())

    def compute_outputs(self) -> Tensors:
        for timer in self._current_timers[1:]:  # Load the other streams, as during timing.
            timer.execution_context.launch_inference()
        outputs = self._current_timers[0].execution_context.run_inference()
        for timer in self._current_timers[1:]:
            timer.execution_context.stream.wait_until_idle()
        return outputs

    def time_runs(self, count: int) -> list[InferenceTimestamps]:
        time.sleep(self._sleep_ms / 1e3)
        self._sleep_ms = 0
        origin, *_ = [timer.start_sample() for timer in self._current_timers]
        if self._engine.config.runtime.threads:
            with ThreadPoolExecutor(
                len(self._current_timers), initializer=self._engine.device.make_current
            ) as pool:
                list(
                    pool.map(lambda timer: self._enqueue_runs([timer], count), self._current_timers)
                )
        else:
            self._enqueue_runs(self._current_timers, count)
        return [run for timer in self._current_timers for run in timer.collect_timestamps(origin)]

    def share_kernels(self) -> None:
        if self._engine.runtime_cache:
            self._engine.runtime_cache.update_shared_cache()

    def measure_layer_times(self) -> dict[str, float]:
        layer_times = profile_layers(self._engine, self._current_timers[0].execution_context)
        return {name: median(times_ms) for name, times_ms in layer_times.items()}

    def write_reports(self) -> str:
        return generate_reports(self._engine, self._current_timers[0].execution_context)

    def _enqueue_runs(self, timers: list[CudaEventTimer], count: int) -> None:
        idle_ms = self._engine.config.runtime.idle_time
        for _ in range(count):
            for timer in timers:
                timer.enqueue_run()
            if idle_ms:
                timers[-1].wait_for_last_event()
                time.sleep(idle_ms / 1e3)

    def _compute_device_memory(self) -> int:
        """Returns the bytes of the weights, and of the timed profiles' scratch and I/O buffers."""
        total_bytes = self._engine.get_weights_size()
        for profile_index in self._timed_profiles:
            for timer in self._timers_by_profile[profile_index]:
                context = timer.execution_context
                buffers = (context.scratch, *context.inputs.values(), *context.outputs.values())
                total_bytes += sum(buffer.size for buffer in buffers)
        return total_bytes


def _check_signature(actual: Signature, expected: Signature) -> None:
    """Raises RouteError if the engine's tensors, `actual`, conflict with the model's, `expected`.

    The engine may omit an unused input and may have additional outputs.
    """
    model_tensors = {tensor.name: tensor for tensor in (*expected.inputs, *expected.outputs)}
    for tensor in (*actual.inputs, *actual.outputs):
        model_tensor = model_tensors.get(tensor.name)
        if model_tensor is None and tensor in actual.outputs:
            continue
        if model_tensor is None or np.dtype(tensor.dtype) != model_tensor.dtype:
            model_description = "no such input" if model_tensor is None else model_tensor.dtype
            raise RouteError(
                Status.WRONG_OUTPUTS,
                f"the engine has {tensor.name} as {format_shape(tensor.shape)} {tensor.dtype}, "
                f"but the model has {model_description}",
            )

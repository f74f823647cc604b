"""trtexec's reports on one engine: layers, their times, profiles, refitting, debug tensors."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

from autotune.backends.base import make_unsupported_flag_error
from autotune.errors import TuneError
from autotune.model.tensors import Array
from autotune.model.workload import format_shape
from autotune.runtime import cuda
from autotune.runtime.engine import Engine
from autotune.runtime.execution_context import ExecutionContext
from autotune.runtime.layout import Layout, to_numpy_dtype
from autotune.store.atomic import write_atomically, write_bytes, write_json

_PROFILED_RUN_COUNT = 20
_TIMED_LOAD_COUNT = 20


def generate_reports(engine: Engine, execution_context: ExecutionContext) -> str:
    """Writes the requested report files. Returns the text to print."""
    generators = (
        _report_layer_info,
        _report_layer_times,
        _report_profiles,
        _report_refit,
        _report_deserialization_time,
        _report_debug_tensors,
    )
    return "\n".join(
        line for generate_lines in generators for line in generate_lines(engine, execution_context)
    )


def profile_layers(engine: Engine, execution_context: ExecutionContext) -> dict[str, list[float]]:
    """Returns each layer's milliseconds in _PROFILED_RUN_COUNT runs without a CUDA graph."""
    layer_times: dict[str, list[float]] = {}

    class Profiler(engine.library.trt.IProfiler):  # type: ignore[misc,name-defined]
        def report_layer_time(self, name: str, time_ms: float) -> None:
            layer_times.setdefault(name, []).append(time_ms)

    execution_context.trt_context.profiler = Profiler()
    for run_index in range(1 + _PROFILED_RUN_COUNT):
        execution_context.enqueue_inference()
        execution_context.stream.wait_until_idle()
        if run_index == 0:  # Discard the warm-up run.
            layer_times.clear()
    return layer_times


def _report_layer_times(engine: Engine, execution_context: ExecutionContext) -> Iterator[str]:
    if not (engine.config.reports.dump_profile or engine.config.reports.export_profile):
        return
    layer_times = profile_layers(engine, execution_context)
    total_ms = sum(map(sum, layer_times.values())) or 1
    rows = [
        {
            "name": name,
            "timeMs": sum(times_ms),
            "averageMs": fmean(times_ms),
            "medianMs": median(times_ms),
            "percentage": 100 * sum(times_ms) / total_ms,
        }
        for name, times_ms in layer_times.items()
    ]
    if path := engine.config.reports.export_profile:
        write_json(path, [{"count": _PROFILED_RUN_COUNT}, *rows])
    if engine.config.reports.dump_profile:
        yield f"=== Profile ({_PROFILED_RUN_COUNT} iterations) ===\n  Median(ms)  Time(%)  Layer"
        yield from (
            f"{row['medianMs']:12.4f} {row['percentage']:8.1f}  {row['name']}" for row in rows
        )


def _report_layer_info(engine: Engine, execution_context: ExecutionContext) -> Iterator[str]:
    def get_engine_information(format_name: str) -> str:
        inspector = engine.cuda_engine.create_engine_inspector()
        inspector.execution_context = execution_context.trt_context
        trt_format = getattr(engine.library.trt.LayerInformationFormat, format_name)
        return str(inspector.get_engine_information(trt_format))

    if path := engine.config.reports.export_layer_info:
        write_bytes(path, get_engine_information("JSON").encode())
    if engine.config.reports.dump_layer_info:
        yield f"=== Layer Information ===\n{get_engine_information('ONELINE')}"


def _report_profiles(engine: Engine, _: ExecutionContext) -> Iterator[str]:
    if engine.config.reports.dump_optimization_profile:
        for index, profile in enumerate(engine.profiles):
            for name, shape_range in profile.items():
                bounds = ", ".join(
                    f"{bound}={format_shape(shape)}"
                    for bound, shape in shape_range._asdict().items()
                )
                yield f"Model input {name} (profile {index}): {bounds}"


def _report_refit(engine: Engine, _: ExecutionContext) -> Iterator[str]:
    if not (engine.config.reports.dump_refit or engine.config.reports.time_refit):
        return
    if not engine.cuda_engine.refittable:
        raise TuneError("--dumpRefit and --timeRefit need an engine built with --refit.")
    if engine.config.reports.dump_refit:
        refitter = engine.library.trt.Refitter(engine.cuda_engine, engine.library.logger)
        yield from ("=== Refittable weights ===", *refitter.get_all_weights())
    if engine.config.reports.time_refit:
        if not (model_path := engine.config.runtime.refit_from_onnx or engine.config.onnx):
            raise TuneError("--timeRefit needs weights: pass --refitFromOnnx or --onnx.")
        start = time.perf_counter()
        engine.refit_weights(model_path)
        yield f"Engine refitted in {1e3 * (time.perf_counter() - start):.1f} ms"


def _report_deserialization_time(engine: Engine, _: ExecutionContext) -> Iterator[str]:
    if engine.config.reports.time_deserialize:
        start = time.perf_counter()
        for _load_index in range(_TIMED_LOAD_COUNT):
            engine.deserialize_engine()
        mean_ms = 1e3 * (time.perf_counter() - start) / _TIMED_LOAD_COUNT
        yield f"Average deserialization time over {_TIMED_LOAD_COUNT} loads: {mean_ms:.2f} ms"


def _report_debug_tensors(engine: Engine, execution_context: ExecutionContext) -> Iterator[str]:
    paths_by_name, formats = (
        engine.config.reports.save_debug_tensors,
        engine.config.reports.save_all_debug_tensors,
    )
    if not paths_by_name and not formats:
        return
    tensors: dict[str, Array] = {}

    class Listener(engine.library.trt.IDebugListener):  # type: ignore[misc,name-defined]
        def process_debug_tensor(
            self, address: Any, _: Any, dtype: Any, shape: Any, name: str, stream: int
        ) -> bool:
            layout = Layout(to_numpy_dtype(dtype), tuple(shape))
            tensors[name] = layout.unpack_array(
                cuda.read_device_memory(cuda.get_address(address), layout.nbytes, stream)
            )
            return True

    execution_context.trt_context.set_debug_listener(listener := Listener())
    for name in paths_by_name:
        if not engine.cuda_engine.is_debug_tensor(name):
            raise TuneError(
                f"--saveDebugTensors names {name}, which is not a debug tensor. "
                f"Build with --markDebug={name}."
            )
        execution_context.trt_context.set_tensor_debug_state(name, True)
    if formats:
        execution_context.trt_context.unfused_tensors_debug_state = True
    execution_context.enqueue_inference()
    execution_context.stream.wait_until_idle()
    execution_context.trt_context.set_all_tensors_debug_state(False)
    del listener
    if not tensors or not tensors.keys() >= set(paths_by_name):
        flag = "saveDebugTensors" if paths_by_name else "saveAllDebugTensors"
        raise make_unsupported_flag_error(
            flag, f"{engine.library.edition} did not report the marked tensors"
        )
    for name in paths_by_name:
        write_bytes(paths_by_name[name], tensors[name].tobytes())
    if formats:
        yield _save_debug_tensors(tensors, formats, engine.directory)


def _save_debug_tensors(tensors: dict[str, Array], formats: Any, directory: Path) -> str:
    summary = []
    for index, (name, array) in enumerate(tensors.items()):
        stem = directory / f"{index:04}_{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:200]}"
        values = array.astype(float).ravel()
        finite_values = values[np.isfinite(values)]
        statistics = (
            {"min": finite_values.min(), "max": finite_values.max(), "avg": finite_values.mean()}
            if finite_values.size
            else {}
        )
        summary.append({"name": name, "shape": array.shape, "type": array.dtype.name, **statistics})
        if "raw" in formats:
            write_bytes(stem.with_suffix(".raw"), array.tobytes())
        if "numpy" in formats:
            with (
                write_atomically(stem.with_suffix(".npy")) as temporary_path,
                temporary_path.open("wb") as file,
            ):
                np.save(file, array if array.dtype.isbuiltin == 1 else array.astype(np.float32))
        if "string" in formats:
            with write_atomically(stem.with_suffix(".str")) as temporary_path:
                np.savetxt(temporary_path, values)
    if "summary" in formats:
        write_json(directory / "tensor_summary.json", summary)
    return f"Saved {len(tensors)} debug tensors in {directory}"

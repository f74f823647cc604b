"""Reproduces one child process of trtexec's tuner: build, warm up for 200 ms, time for 3 s.

    python scripts/serial_baseline.py MODEL ENGINE ROUTE

It shares no code with the tuner. It prints JSON: "ms" is the mean time of all runs, as trtexec's
tuner computes it, and "seconds" is the wall time after the imports.
It supports static models and the knobs that bench_sweep.py uses.
"""

import json
import math
import sys
import time
from pathlib import Path

import numpy as np
import tensorrt_rtx as trt
from cuda.bindings import driver as cu

BUILDER_FLAGS = {"tf32": "TF32", "refit": "REFIT", "weight_streaming": "WEIGHT_STREAMING"}


def check_cuda(result):
    """Returns the last value of a CUDA driver result. Exits if its status is an error."""
    if int(result[0]):
        sys.exit(f"CUDA: {result[0]}")
    return result[-1]


def build_engine(logger, model_path, settings):
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
    if not parser.parse_from_file(model_path):
        sys.exit(str(parser.get_error(0)))
    for name, value in settings.items():
        if name in BUILDER_FLAGS:
            flag = getattr(trt.BuilderFlag, BUILDER_FLAGS[name])
            if value == "on":
                config.set_flag(flag)
            else:
                config.clear_flag(flag)
    config.builder_optimization_level = int(settings.get("optimization_level", 3))
    config.tiling_optimization_level = trt.TilingOptimizationLevel(
        int(settings.get("tiling_level", 0))
    )
    if "max_aux_streams" in settings:
        config.max_aux_streams = int(settings["max_aux_streams"])
    if settings.get("compute_capability") == "current":
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    return bytes(builder.build_serialized_network(network, config))


def measure_mean_time_ms(engine, use_cuda_graph):
    # CUDA graph capture requires a context with user-managed device memory.
    context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
    stream, memory_size = check_cuda(cu.cuStreamCreate(1)), engine.device_memory_size_v2
    context.set_device_memory(int(check_cuda(cu.cuMemAlloc(memory_size + 1))), memory_size)
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        dtype = np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
        element_count = math.prod(engine.get_tensor_shape(name))
        data = (
            np.random.default_rng(0).uniform(-1, 1, element_count)
            if dtype.kind == "f"
            else np.ones(element_count)
        )
        data = data.astype(dtype)
        address = check_cuda(cu.cuMemAlloc(data.nbytes))
        check_cuda(cu.cuMemcpyHtoD(address, data.ctypes.data, data.nbytes))
        context.set_tensor_address(name, int(address))
    deadline = time.perf_counter() + 3.2
    context.execute_async_v3(int(stream))
    if use_cuda_graph:
        check_cuda(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode(1)))
        if not context.execute_async_v3(int(stream)):
            sys.exit("execute_async_v3 failed during CUDA graph capture.")
        graph = check_cuda(cu.cuGraphInstantiate(check_cuda(cu.cuStreamEndCapture(stream)), 0))
    event_pairs = [[check_cuda(cu.cuEventCreate(0)) for _ in range(2)] for _ in range(2)]
    times_ms = []
    for run_index in range(sys.maxsize):
        start_event, stop_event = event_pairs[run_index % 2]
        if run_index >= 2:  # Two runs are in flight.
            check_cuda(cu.cuEventSynchronize(stop_event))
            times_ms.append(check_cuda(cu.cuEventElapsedTime(start_event, stop_event)))
        if time.perf_counter() > deadline and len(times_ms) >= 10:
            return sum(times_ms) / len(times_ms)
        check_cuda(cu.cuEventRecord(start_event, stream))
        if use_cuda_graph:
            check_cuda(cu.cuGraphLaunch(graph, stream))
        else:
            context.execute_async_v3(int(stream))
        check_cuda(cu.cuEventRecord(stop_event, stream))
    raise AssertionError


if __name__ == "__main__":
    start_time = time.monotonic()
    model_path, engine_path, route_text = sys.argv[1:]
    settings = dict(setting.partition(":")[2].split("=") for setting in route_text.split())
    check_cuda(cu.cuInit(0))
    device = check_cuda(cu.cuDeviceGet(0))
    check_cuda(cu.cuCtxSetCurrent(check_cuda(cu.cuDevicePrimaryCtxRetain(device))))
    logger = trt.Logger(trt.Logger.ERROR)
    plan = build_engine(logger, model_path, settings)
    Path(engine_path).write_bytes(plan)
    runtime = trt.Runtime(logger)
    use_cuda_graph = settings.get("cuda_graph", "on") == "on"
    mean_time_ms = measure_mean_time_ms(runtime.deserialize_cuda_engine(plan), use_cuda_graph)
    print(json.dumps({"ms": mean_time_ms, "seconds": time.monotonic() - start_time}))

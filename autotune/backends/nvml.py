"""Queries NVML for a GPU's name, processes and throttling."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from typing import Any

import psutil
import pynvml

from autotune.backends.base import GpuInterference

# By NVML bit. The power cap is excluded, because it normally sets the clock of a busy GPU.
_THROTTLE_REASONS = {0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "the power brake"}


@cache
def _initialize_nvml() -> None:
    pynvml.nvmlInit()


def list_visible_devices() -> list[str]:
    """Returns the NVML index or UUID of each visible GPU, in CUDA's order."""
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [part.strip() for part in visible_devices.split(",") if part.strip()]
    with suppress(pynvml.NVMLError):
        _initialize_nvml()
        return [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
    return []


def _get_handle(device: str) -> Any:
    _initialize_nvml()
    if device.isdigit():
        return pynvml.nvmlDeviceGetHandleByIndex(int(device))
    return pynvml.nvmlDeviceGetHandleByUUID(device)


def describe_hardware(device: int) -> dict[str, str]:
    with suppress(pynvml.NVMLError, IndexError):
        return {
            "gpu": pynvml.nvmlDeviceGetName(_get_handle(list_visible_devices()[device])),
            **describe_driver(),
        }
    return {"gpu": "unknown"}


def describe_driver() -> dict[str, str]:
    with suppress(pynvml.NVMLError):
        _initialize_nvml()
        return {"driver": pynvml.nvmlSystemGetDriverVersion()}
    return {}


def detect_interference(device: str, *, workers_use_gpu: bool = True) -> GpuInterference:
    """Returns the throttling and other processes of `device`, an NVML index or UUID.

    Call this in a worker. `workers_use_gpu` is whether the workers themselves hold CUDA contexts.
    """
    causes, unknown = [], []
    try:
        reason_mask = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(_get_handle(device))
        causes += sorted(
            {
                f"throttled by {reason}"
                for bit, reason in _THROTTLE_REASONS.items()
                if reason_mask & bit
            }
        )
    except pynvml.NVMLError:
        unknown.append("NVML cannot tell whether the GPU was throttled")
    try:
        gpu_pids = [
            process.pid
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(_get_handle(device))
        ]
    except pynvml.NVMLError:
        gpu_pids, workers_use_gpu = [], True
    worker_pids = {worker.pid for worker in psutil.Process(os.getppid()).children(recursive=True)}
    # In a container, NVML reports PIDs of another namespace, so only the counts are comparable.
    if os.getpid() in gpu_pids:
        other_process_count = len(set(gpu_pids) - worker_pids)
    else:
        other_process_count = len(gpu_pids) - (len(worker_pids) if workers_use_gpu else 0)
    if other_process_count > 0:
        causes.append("another process is using the GPU")
    elif workers_use_gpu and not gpu_pids:
        unknown.append("NVML cannot tell whether other processes used the GPU")
    return GpuInterference(tuple(causes), tuple(unknown))

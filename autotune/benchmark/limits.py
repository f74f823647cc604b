"""Checks an engine against the latency, device memory and size limits."""

from __future__ import annotations

from autotune.config import Objective


def find_exceeded_limit(
    objective: Objective, latency_ms: float, device_memory: int | None, engine_size: int
) -> str:
    """Returns a message for the first limit exceeded, or "". Memory and size are in bytes."""
    for flag, value, limit, unit in (
        ("maxLatency", latency_ms, objective.max_latency_ms, "ms"),
        ("maxDeviceMemory", device_memory, objective.max_device_memory, "bytes"),
        ("maxEngineSize", engine_size, objective.max_engine_size, "bytes"),
    ):
        if limit is not None and value is not None and value > limit:
            return f"{round(value, 4)} {unit} is over --{flag}, which is {limit} {unit}"
    return ""

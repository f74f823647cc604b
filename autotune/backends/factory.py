"""Creates the backend that --backend names."""

from __future__ import annotations

from pathlib import Path

from autotune.backends.base import Backend
from autotune.config import TuneConfig
from autotune.runtime.editions import find_installed_module


def create_backend(config: TuneConfig, device: int, cache_directory: Path) -> Backend:
    """Call this only in a worker, because it imports the backend's libraries."""
    if config.backend == "cpu":
        from autotune.backends.cpu import CpuBackend

        return CpuBackend(config, device, cache_directory)
    if config.backend == "trtexec":
        from autotune.backends.trtexec import TrtexecBackend

        return TrtexecBackend(config, device, cache_directory)
    from autotune.backends.tensorrt.backend import TensorRTBackend

    return TensorRTBackend(config, device, cache_directory)


def list_backend_modules(config: TuneConfig) -> tuple[str, ...]:
    """Returns the modules that workers import for this backend.

    Raises TuneError if TensorRT is not installed, before any worker starts.
    """
    if config.backend in ("cpu", "trtexec"):
        return (f"autotune.backends.{config.backend}",)
    tensorrt_module = (
        find_installed_module(config.backend)
        if config.runtime.use_runtime in (None, "full")
        else None
    )
    return ("autotune.backends.tensorrt.backend", *filter(None, [tensorrt_module]))

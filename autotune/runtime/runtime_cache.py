"""Caches the kernels that TensorRT-RTX compiles at load time, in a file that workers share."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from filelock import FileLock

from autotune.store.atomic import write_bytes


class RuntimeCache:
    """An engine's runtime cache, attached to the IRuntimeConfig `trt_runtime_config`.

    With `use_shared_runtime_cache`, it starts from the file at `shared_cache_path`, and the engine
    loads several times faster.
    """

    def __init__(
        self, trt_runtime_config: Any, shared_cache_path: Path, use_shared_runtime_cache: bool
    ) -> None:
        self._shared_cache_path, self._cache = (
            shared_cache_path,
            trt_runtime_config.create_runtime_cache(),
        )
        if use_shared_runtime_cache:
            self._load_shared_cache()
        self._initial_size = len(self._serialize_cache())
        trt_runtime_config.set_runtime_cache(self._cache)

    def update_shared_cache(self) -> None:
        """Merges newly compiled kernels into the shared file.

        This also loads the shared kernels into this cache, so call it after the accuracy check.
        """
        if len(self._serialize_cache()) > self._initial_size:
            with FileLock(f"{self._shared_cache_path}.lock"):
                self._load_shared_cache()
                write_bytes(self._shared_cache_path, self._serialize_cache(), durable=False)

    def _load_shared_cache(self) -> None:
        if self._shared_cache_path.exists():
            self._cache.deserialize(self._shared_cache_path.read_bytes())

    def _serialize_cache(self) -> bytes:
        return bytes(self._cache.serialize())

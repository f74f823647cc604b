"""TensorRT's Python module, of either edition."""

from __future__ import annotations

import ctypes
import sys
from functools import reduce
from importlib import import_module
from typing import Any

from autotune.config import BuildConfig, TuneConfig
from autotune.errors import RouteError, Status, TuneError, classify_error
from autotune.runtime.editions import EDITIONS, find_installed_module


class Library:
    """The TensorRT module, and a logger that records the first error in `errors`."""

    def __init__(self, config: TuneConfig) -> None:
        name = find_installed_module(config.backend)
        self.edition = EDITIONS[name]
        if (runtime := config.runtime.use_runtime) not in (None, "full"):
            if not config.load_engine:
                raise TuneError(
                    f"--useRuntime={runtime} cannot build engines; it requires --loadEngine."
                )
            name = f"tensorrt_{runtime}"
        try:
            self.trt: Any = import_module(name)
        except (ImportError, OSError) as error:
            raise TuneError(
                f"Cannot import {name}: {error}. --doctor lists the packages to install."
            ) from None
        self.errors: list[str] = []
        self.logger = _create_logger(self.trt, self.errors, config.verbose)

    def has_api(self, dotted_name: str) -> bool:
        """Returns whether `dotted_name` is empty or exists in this edition and version."""
        attribute = reduce(
            lambda owner, name: getattr(owner, name, None), dotted_name.split("."), self.trt
        )
        return not dotted_name or attribute is not None

    def make_error(self, status: Status, message: str) -> RouteError:
        """Returns an error with `message` and the first logged error, which causes the rest."""
        return classify_error(status, f"{message}: {self.errors[0]}" if self.errors else message)

    def load_plugins(self, owner: Any, build_config: BuildConfig) -> None:
        """Registers the plugins in `build_config` with `owner`, a builder or a runtime."""
        for path in build_config.static_plugins:
            try:
                ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
            except OSError as error:
                raise TuneError(f"Cannot load --staticPlugins: {error}.") from None
        if self.has_api("init_libnvinfer_plugins"):
            self.trt.init_libnvinfer_plugins(self.logger, "")
        for path in build_config.dynamic_plugins:
            if not owner.get_plugin_registry().load_library(str(path)):
                raise TuneError(
                    str(self.make_error(Status.CRASH, f"Cannot load the plugins in {path}"))
                )


def _create_logger(trt: Any, errors: list[str], verbose: bool) -> Any:
    severities = trt.ILogger.Severity

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(severities.ERROR) and not errors:
                errors.append(message.strip())
            if verbose or int(severity) <= int(severities.WARNING):
                print(f"[{severity.name[0]}] {message}", file=sys.stderr)

    return Logger()

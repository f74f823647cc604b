"""Finds the fastest correct TensorRT engine for an ONNX model."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autotune.api import list_knobs, list_routes, load, run, tune, verify
    from autotune.errors import TuneError
    from autotune.report.result import Result
    from autotune.tuning.events import Note, Progress

__all__ = [
    "Note",
    "Progress",
    "Result",
    "TuneError",
    "list_knobs",
    "list_routes",
    "load",
    "run",
    "tune",
    "verify",
]


def __getattr__(name: str) -> Any:
    """The API is imported on first use, so that the command starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from autotune import api

    return getattr(api, name)

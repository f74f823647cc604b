"""Detects the installed TensorRT edition without importing it."""

from __future__ import annotations

import sys
from importlib.util import find_spec

from autotune.errors import TuneError

# Edition names by module name, in order of preference.
EDITIONS = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
INSTALL = {
    "tensorrt": "pip install 'tensorrt>=10'",
    "tensorrt_rtx": "pip install 'tensorrt-rtx>=1.4,<1.8'",
}
NEWEST_PYTHON = (3, 14)  # The newest version with a known TensorRT build.


def find_installed_module(backend: str | None) -> str:
    """Returns the TensorRT module name for `backend`; for None, the first that is installed."""
    module_names = [backend.replace("-", "_")] if backend else list(EDITIONS)
    for name in filter(find_spec, module_names):
        return name
    install_hint = "; ".join(f"for {EDITIONS[name]}, run {INSTALL[name]}" for name in module_names)
    if sys.version_info[:2] > NEWEST_PYTHON:
        install_hint += ". If pip finds no build for this Python, use {}.{}".format(*NEWEST_PYTHON)
    raise TuneError(
        f"{EDITIONS[module_names[0]]} is not installed. Install the one that will serve the "
        f"engine: {install_hint}."
    )


def require_triton_edition(edition: str) -> None:
    if edition not in ("TensorRT", "trtexec"):
        raise TuneError(
            f"Triton loads engines of data-centre TensorRT, and not of {edition}. Tune with the "
            "TensorRT of your Triton release."
        )

"""Identifies an accuracy rule, so that results are reused only under the rule that gave them."""

from __future__ import annotations

import hashlib
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from autotune.config import AccuracyConfig

# Raise this whenever the same flags can give another result for the same outputs.
_RULE_VERSION = 2


def compute_rule_digest(rule: AccuracyConfig, function: Callable[..., object] | None) -> str:
    """Returns a SHA-256 of the rule's flags, and of the module that defines `function`."""
    fields = json.dumps([_RULE_VERSION, asdict(rule)], sort_keys=True, default=bytes.hex)
    state = hashlib.sha256(fields.encode())
    if function:
        with suppress(TypeError, OSError):  # One from a notebook has no file, but it is pickled.
            state.update(Path(inspect.getfile(function)).read_bytes())
    return state.hexdigest()

"""Recognising files by their contents."""

import hashlib
from collections.abc import Iterable
from pathlib import Path


def compute_sha256(paths: Iterable[Path]) -> str:
    """The SHA-256 of the files' bytes, one after another."""
    state = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                state.update(block)
    return state.hexdigest()

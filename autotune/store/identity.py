"""Ties a winner file and a state directory to the sweep, model and rule that they came from."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any, cast

from autotune.manifest import EngineManifest
from autotune.store.cache import Cache
from autotune.store.paths import SweepFiles, read_json

# The hashes that tell whether an engine computes the same model, and their names in a message.
DIGEST_NAMES = {
    "model": "the model (--onnx, with its weights)",
    "variants": "a model of -model:source",
    "inputs": "the input data (--loadInputs)",
    "references": "the reference outputs (--loadRefOutputs)",
    "plugins": "a plugin library",
}


def get_sweep_identity(cache: Cache) -> dict[str, Any]:
    return {key: cache.header.get(key) for key in ("sweep_id", "digests")}


def compute_rows_sha256(cache: Cache) -> str:
    text = "\n".join(f"{row.route} {row.status} {row.engine}" for row in cache.rows)
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def read_manifest(files: SweepFiles, cache: Cache) -> EngineManifest | None:
    """Returns the winner file of `files`, or None if it is absent or does not match `cache`."""
    winner = read_json(files.winner)
    return cast(EngineManifest, winner) if _is_winner_of(winner, cache) else None


def _is_winner_of(winner: Mapping[str, Any], cache: Cache) -> bool:
    if winner.get("routes") != len(cache.rows):
        return False
    if "sweep_id" in cache.header or "sweep_id" in winner:
        expected = get_sweep_identity(cache) | {"rows_sha256": compute_rows_sha256(cache)}
        return all(winner.get(key) == value for key, value in expected.items())
    # Version 0.4.2 recorded no identity, so its engines and requests are compared.
    engines = {str(row.route): row.engine for row in cache.rows if row.passed}
    benchmarked = {
        (entry["build_route"], entry["engine_sha256"]) for entry in winner["race"]["entrants"]
    }
    has_same_inputs = winner["checked_on"]["inputs_sha256"] == cache.header["digests"]["inputs"]
    return has_same_inputs and (not engines or not benchmarked.isdisjoint(engines.items()))


def is_state_of(state: Mapping[str, Any], cache: Cache) -> bool:
    """Returns whether the engines of `state` were built by this sweep, under any accuracy rule."""
    digests = state.get("digests") or {}
    return state.get("sweep_id") == cache.header["sweep_id"] and all(
        digests.get(key) == cache.header["digests"].get(key) for key in DIGEST_NAMES
    )

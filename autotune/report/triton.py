"""A model directory for Triton Inference Server."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autotune.backends.knobs import BATCH, SETTINGS
from autotune.errors import TuneError
from autotune.store.atomic import copy_engine, write_bytes

_TYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16", "bool": "BOOL"}
_TYPES |= {name: name.upper() for name in ("int8", "int32", "int64", "uint8")}
_EXPRESSED = ("-runtime:cuda_graph", "-runtime:spin_wait", "-runtime:streams", BATCH.name)


def require_loadable(edition: str) -> None:
    if edition not in ("TensorRT", "trtexec"):
        raise TuneError(
            f"Triton loads engines of data-centre TensorRT, and not of {edition}. Tune with the "
            "TensorRT of your Triton release."
        )


def export(winner: Mapping[str, Any], engine: Path, folder: Path) -> None:
    """A new engine becomes the next version, so the one that is being served stays."""
    require_loadable(winner["environment"]["edition"])
    text = "\n".join(_config(winner, folder.name)) + "\n"
    if not engine.is_file():
        raise TuneError(
            f"The winner's engine is gone from {engine.parent}. Rebuild it with --continue."
        )
    try:
        versions = [int(path.name) for path in folder.glob("*") if path.name.isdecimal()]
        version = folder / str(max(versions, default=0) + 1)
        version.mkdir(parents=True)
    except OSError as error:
        raise TuneError.of_writing(folder, error) from None
    copy_engine(engine, winner["engine_sha256"], version / "model.plan")
    write_bytes(folder / "config.pbtxt", text.encode())


def _config(winner: Mapping[str, Any], name: str) -> Iterator[str]:
    runtime = (winner["with_loader"] or winner)["runtime"]
    for knob, value in runtime.items():
        if knob not in _EXPRESSED and value != SETTINGS[knob].default:
            raise TuneError(
                f"The winner's time depends on {knob}={value}, which Triton cannot set."
            )
    yield f'name: {_quoted(name)}\nplatform: "tensorrt_plan"'
    batch = int(runtime.get(BATCH.name, 0))
    yield f"max_batch_size: {batch}"
    for side in ("input", "output"):
        for tensor in winner["signature"][f"{side}s"]:
            yield f"{side} {{ {' '.join(_tensor(tensor, batched=bool(batch)))} }}"
    if batch:
        yield f"dynamic_batching {{ preferred_batch_size: [{batch}] }}"
    # Triton takes the profile whose optimum is nearest, so a hot shape finds its own.
    used = (
        sorted({winner["use_profile"], *winner["profile_of_shape"].values()})
        if winner["profiles"]
        else []
    )
    profiles = f" profile: [{', '.join(_quoted(str(index)) for index in used)}]" if used else ""
    yield (
        "instance_group "
        f"{{ kind: KIND_GPU count: {int(runtime.get('-runtime:streams', 1))}{profiles} }}"
    )
    graphs, spins = (str(runtime.get(knob) == "on").lower() for knob in _EXPRESSED[:2])
    yield f"optimization {{ cuda {{ graphs: {graphs} busy_wait_events: {spins} }} }}"


def _tensor(tensor: Mapping[str, Any], batched: bool) -> Iterator[str]:
    name, shape = tensor["name"], tensor["shape"]
    if tensor["dtype"] not in _TYPES or shape is None:
        raise TuneError(
            f"Triton cannot describe {name}: it needs a known rank, and a type that it has."
        )
    dims = [size if isinstance(size, int) else -1 for size in shape]
    if batched and (dims[:1] != [-1] or tensor["is_shape"]):
        raise TuneError(f"The winner is timed in batches, but Triton cannot batch {name}.")
    dims = dims[batched:]
    yield f"name: {_quoted(name)} data_type: TYPE_{_TYPES[tensor['dtype']]} dims: {dims or [1]}"
    yield from ["reshape { shape: [] }"] * (not dims) + ["is_shape_tensor: true"] * tensor[
        "is_shape"
    ]


def _quoted(text: str) -> str:
    """Protobuf's text format takes JSON's strings."""
    return json.dumps(text, ensure_ascii=False)

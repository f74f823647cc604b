"""A fake trtexec whose times come from a synthetic cost model."""

import json
from pathlib import Path

import onnx

PROGRAM = Path(__file__).with_name("trtexec")
IDENTITY_MODEL = """
    <ir_version: 9, opset_import: ["": 18]>
    identity (float[1,16] x) => (float[1,16] y) { y = Identity(x) }
"""


def write_inputs(directory, cost_model, **variables):
    """Writes `cost_model` and identity.onnx to `directory`. Returns the environment and the flags.

    Each of `variables` sets the FAKE_TRTEXEC_ variable of that name.
    """
    cost_model.save_json(directory / "cost_model.json")
    onnx.save(onnx.parser.parse_model(IDENTITY_MODEL), directory / "identity.onnx")
    environment = {
        "FAKE_TRTEXEC_COST_MODEL": str(directory / "cost_model.json"),
        "FAKE_TRTEXEC_CALL_LOG": str(directory / "call_log.jsonl"),
        **{f"FAKE_TRTEXEC_{name.upper()}": str(value) for name, value in variables.items()},
    }
    return environment, [f"--trtexec={PROGRAM}", f"--onnx={directory / 'identity.onnx'}"]


def read_call_log(directory):
    path = directory / "call_log.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def read_builds(directory):
    """Returns the settings of each build, in order."""
    return [entry["settings"] for entry in read_call_log(directory) if entry["event"] == "build"]

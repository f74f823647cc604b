"""The edge-case models, tuned through the command on the CPU and on the GPU."""

from pathlib import Path

import pytest

from devtools.commands import read_rows, read_winner, run_command
from tests import cases

# Nodes that must stay in FP32. In all other cases, every node must be converted.
REQUIRED_FP32_NODES = {
    "rmsnorm_overflow": {"Pow_square"},
    "attention_mask": {"Mul_penalty"},
    "large_constant": {"Div_scaled"},
    "length_arithmetic": {"Floor_length3"},
    "detector_scores": {"Add_class_biased"},
    "if_outer_scope": {"If_y"},
}


@pytest.mark.parametrize("name", cases.NAMES)
def test_a_case_tunes_on_the_cpu(name):
    process = run_command(
        *cases.write_case_with_shapes(name),
        "--backend=cpu",
        "--tuneBuildRoutes=-cpu:optimization=[all]",
    )
    assert [row["status"] for row in read_rows()] == ["ok", "ok"]
    assert ("zeros is constant" in process.stderr) == (name == "scalar_and_zeros")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in cases.NAMES if "nonzero" not in name])
def test_a_case_tunes_in_fp16_on_the_gpu(name):
    run_command(
        *cases.write_case_with_shapes(name), "--tuneBuildRoutes=-model:precision=fp16", "--jobs=4"
    )
    assert "-model:precision=fp16" in read_winner()["build_route"]
    assert not read_winner()["baseline_failed"]
    fp32_nodes = {label.split()[0] for label in read_winner()["nodes_in_fp32"].values()}
    if name in REQUIRED_FP32_NODES:
        assert REQUIRED_FP32_NODES[name] <= fp32_nodes
    else:
        assert not fp32_nodes
    assert "MatMul_y" not in fp32_nodes


@pytest.mark.parametrize(
    ("name", "hint"), [("dynamic_no_shapes", "--shapes=x:Nx3xHxW"), ("shape_tensor", "target:4x6")]
)
def test_a_dynamic_model_without_shapes_stops_and_shows_the_flag(name, hint):
    assert (
        hint
        in run_command(*cases.write_case(name, Path("case")), "--backend=cpu", exit_code=1).stderr
    )
    assert not Path("best_config.json").exists()

"""Conversions are run with onnx.reference, since ONNX Runtime hides FP16 overflow."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from autotune.accuracy.checker import AccuracyChecker
from autotune.flags.parse import parse_arguments
from autotune.model import files, pipeline
from autotune.model.analysis import analyze_model
from autotune.model.tensors import load_inputs
from autotune.model.transform_request import TransformRequest
from autotune.tasks.setup import compute_references, load_model_workload
from devtools import graphs
from tests import cases


def convert_and_check(arguments, **settings):
    """Returns the accuracy result, the names of the FP32 nodes, and the converted model."""
    config = parse_arguments(arguments, Path.cwd())
    workload, output_path = load_model_workload(config, Path.cwd()), Path("low.onnx")
    pipeline.write_value_ranges(workload, config.onnx, Path("ranges"), 1)
    settings = {
        f"-model:{name}": value for name, value in ({"precision": "fp16"} | settings).items()
    }
    fp32_nodes = pipeline.write_transformed_model(
        TransformRequest(config.onnx, settings, Path("ranges")), output_path
    ).fp32_nodes
    evaluator = ReferenceEvaluator(str(output_path))

    def run_request(request):
        inputs = load_inputs(request, workload.signature)
        with np.errstate(all="ignore"):
            return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))

    result = AccuracyChecker(workload, config.accuracy, Path.cwd()).check_outputs(
        run_request, compute_references(workload, config, Path("r"), 1)
    )
    labels = analyze_model(workload).node_labels
    return result, {labels[index].split()[0] for index in fp32_nodes}, onnx.load(output_path)


@pytest.mark.parametrize(
    ("name", "required_fp32_nodes", "converted_node"),
    [
        ("rmsnorm_overflow", {"Pow_square", "ReduceMean_variance"}, "MatMul_y"),
        ("attention_mask", {"Mul_penalty"}, "MatMul_y"),
        ("large_constant", {"Div_scaled"}, "MatMul_y"),
        ("length_arithmetic", {"Div_steps0", "Floor_length3"}, "MatMul_y"),
        ("if_outer_scope", {"If_y"}, "MatMul_again"),
        ("unnamed_nodes", set(), "unnamed"),
        ("external_data", set(), "MatMul_product"),
        ("mixed_dtypes", set(), "Add_shifted"),
        ("scalar_and_zeros", set(), "MatMul_hidden"),
    ],
)
def test_an_edge_case_stays_correct_with_its_other_nodes_in_fp16(
    name, required_fp32_nodes, converted_node
):
    result, fp32_nodes, converted_model = convert_and_check(cases.write_case(name, Path("case")))
    assert not result.failure
    assert required_fp32_nodes <= fp32_nodes
    assert bool(fp32_nodes) == bool(required_fp32_nodes)
    assert converted_node not in fp32_nodes
    onnx.checker.check_model(converted_model, full_check=True)
    source = onnx.load("case/model.onnx").graph
    for side in ("input", "output"):
        types = [
            [(v.name, v.type.tensor_type.elem_type) for v in getattr(g, side)]
            for g in (source, converted_model.graph)
        ]
        assert types[0] == types[1]


def test_cancelling_offsets_fail_until_their_nodes_are_kept():
    arguments = cases.write_case("detector_scores", Path("case"))
    assert "detections" in convert_and_check(arguments)[0].failure
    result, fp32_nodes, _ = convert_and_check(arguments, keep_fp32="4-5")
    assert (result.failure, fp32_nodes) == ("", {"Add_class_biased", "Sub_class_centred"})


def test_bf16_converts_the_weights():
    result, fp32_nodes, converted_model = convert_and_check(
        [f"--onnx={graphs.save_linear_model()}"], precision="bf16"
    )
    assert [weight.data_type for weight in converted_model.graph.initializer] == [
        onnx.TensorProto.BFLOAT16
    ]
    assert not fp32_nodes
    assert 1e-4 < result.losses["y"] < 0.02


def test_quantised_layers_keep_their_nodes_together():
    body = (
        "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) v = DequantizeLinear(w8, s, z)"
    )
    body += " m = MatMul(d, v) t = Tanh(m) y = MatMul(t, w)"
    constants = {"s": 0.02, "z": np.int8(0), "w8": np.ones((16, 8), np.int8), "w": (8, 8)}
    path = graphs.save_model("(float[4,16] x) => (float[4,8] y)", body, opset=21, **constants)
    _, _, converted_model = convert_and_check([f"--onnx={path}"])
    producer_types = {
        name: node.op_type for node in converted_model.graph.node for name in node.output
    }
    first = next(node for node in converted_model.graph.node if node.op_type == "MatMul")
    assert [producer_types[name] for name in first.input] == ["DequantizeLinear"] * 2
    onnx.checker.check_model(converted_model, full_check=True)


def test_a_large_model_has_external_weights_and_can_be_copied(monkeypatch):
    monkeypatch.setattr(files, "MAX_EMBEDDED_BYTES", 100)
    result, _, converted_model = convert_and_check(cases.write_case("external_data", Path("case")))
    assert not result.failure
    Path("saved").mkdir()
    files.copy_model(Path("low.onnx"), Path("saved/m.onnx"))
    Path("low.onnx.data").unlink()
    weights = [
        {w.name: w.raw_data for w in m.graph.initializer}
        for m in (converted_model, onnx.load("saved/m.onnx"))
    ]
    assert weights[0] == weights[1]


def test_the_analysis_groups_the_nodes_of_an_attention():
    body = """q = MatMul(x, w) k = Transpose<perm=[0,2,1]>(x) s = MatMul(q, k) t = Div(s, scale)
        m = Add(t, mask) p = Softmax(m) h = MatMul(p, x) y = Softmax(h)"""
    path = graphs.save_model(
        "(float[2,4,8] x) => (float[2,4,8] y)", body, w=(8, 8), mask=(4, 4), scale=2.0
    )
    workload = load_model_workload(parse_arguments([f"--onnx={path}"], Path.cwd()), Path.cwd())
    assert analyze_model(workload).fused_groups == ((2, 3, 4, 5, 6),)

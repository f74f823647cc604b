"""Precision conversion and graph rewrites must preserve the interface and the results."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.model.precision.fallback import find_rejected_kinds
from devtools.commands import read_rows, run_command
from devtools.fake_trtexec.cost_model import make_cost_model
from tests.faults import support
from tests.faults.support import BF16, FOLD, FP16, make_random

# The batch dimension is dynamic, but the value_info of h still declares batch 1.
STALE_BATCH_GRAPH = """(float[N,4,8] x) => (float[N,32] y) <float[1,4,8] h> {
    h = MatMul(x, w)  batch = Shape<end=1>(h)  target = Concat<axis=0>(batch, remainder)
    y = Reshape(h, target) }"""


@pytest.mark.parametrize(
    ("route", "node", "opset"),
    [
        pytest.param(BF16, "ConvTranspose<strides=[2,2]>(h, w)", 17, id="bf16_conv_transpose"),
        pytest.param(BF16, "HardSwish(h)", 17, id="bf16_hard_swish"),
        pytest.param(BF16, "LpNormalization<axis=1>(h)", 17, id="bf16_lp_normalization"),
        pytest.param(FP16, "Celu(h)", 28, id="fp16_celu"),
        pytest.param(FP16, "MeanVarianceNormalization(h)", 17, id="fp16_mean_variance"),
    ],
)
def test_operator_without_low_precision_support_builds(route, node, opset):
    support.assert_operator_builds(route, node, opset)


def test_bf16_gru_builds():
    graph = "(float[6,2,5] x) => (float[6,1,2,8] y) { y = GRU<hidden_size=8>(x, w, r) }"
    support.save_model(graph, w=make_random(1, 24, 5), r=make_random(1, 24, 8))
    support.assert_route_builds(BF16)


@pytest.mark.parametrize(("route", "name", "code"), [(FP16, "float16", 10), (BF16, "bfloat16", 16)])
def test_conversion_preserves_output_type(route, name, code):
    graph = f"(float[2,16] x) => ({name}[2,16] y) {{ h = MatMul(x, w)  y = Cast<to={code}>(h) }}"
    support.save_model(graph, w=make_random(16, 16))
    support.assert_route_builds(route)
    support.assert_output_types_unchanged()


def test_fp16_weight_shared_with_loop_body_runs_on_cpu():
    graph = """(float[2,8] x) => (float[2,8] y) {
        h = Loop(trip_count, "", x) <body = body (int64 i, bool condition, float[2,8] state)
            => (bool next_condition, float[2,8] next_state) { product = MatMul(state, w)
            next_state = Tanh(product)  next_condition = Identity(condition) }>
        y = MatMul(h, w) }"""
    support.save_model(graph, w=make_random(8, 8, scale=0.1), trip_count=3)
    support.save_requests(x=(2, 8))
    support.require_success(support.check_route(""))
    support.assert_success(support.check_route(FP16))


def test_fp16_conversion_of_ir_version_3_is_valid():
    graph = "(float[1,3,8,8] x, float[8,3,3,3] w) => (float[1,8,6,6] y) { y = Conv(x, w) }"
    support.save_model(graph, opset=9, ir_version=3, w=make_random(8, 3, 3, 3))
    support.assert_route_builds(FP16)
    support.assert_converted_model_valid()


def test_fp16_overflow_is_prevented_or_reported_when_ranges_are_unknown():
    """ONNX Runtime cannot run GlobalLpPool at opset 22, and `square` reaches 1e6."""
    graph = """(float[2,8] x, float[1,2,4,4] image) => (float[2,8] y, float[1,2,1,1] norm) {
        square = Mul(x, x)  y = Sqrt(square)  norm = GlobalLpPool(image) }"""
    support.save_model(graph, opset=22, ir_version=10)
    [request] = support.save_requests(1, x=lambda _: np.full((2, 8), 1e3, "f"), image=(1, 2, 4, 4))
    process = support.build_route(FP16, "--loadInputs=samples")
    if "ONNX Runtime" not in process.stdout:
        support.assert_success(process)
        support.assert_close(support.evaluate_converted_model(request), request["x"], 10)


def test_fp16_preserves_fully_masked_rows_with_left_padding():
    graph = """(float[2,8,16] x, float[2,1,8] padding) => (float[2,8,16] y) {
        query = MatMul(x, w)  key = Transpose<perm=[0,2,1]>(x)  scores = MatMul(query, key)
        causal_scores = Where(causal, scores, lowest)  bias = Mul(padding, lowest)
        masked = Add(causal_scores, bias)  weights = Softmax(masked)  y = MatMul(weights, x) }"""
    constants = {"causal": np.tri(8, dtype=bool), "lowest": np.finfo(np.float32).min}
    support.save_model(graph, w=make_random(16, 16, scale=0.1), **constants)
    right_padding = np.float32([[[0] * 4 + [1] * 4], [[0] * 8]])
    support.save_requests(x=(2, 8, 16), padding=lambda _: right_padding)
    request = {"x": make_random(2, 8, 16), "padding": right_padding[..., ::-1].copy()}
    support.assert_correct_or_refused(FP16, request, tolerance=0.05)


def test_constant_folding_treats_negative_dim_value_as_dynamic():
    graph = """(float[1,3,-1,-1] x) => (float[1,8,-1,-1] y) {
        h1 = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w1)
        h2 = Conv<pads=[1,1,1,1], strides=[2,2]>(h1, w2)
        sizes = Shape(h1)  upsampled = Resize(h2, "", "", sizes)  y = Add(upsampled, h1) }"""
    support.save_model(graph, opset=13, w1=make_random(8, 3, 3, 3), w2=make_random(8, 8, 3, 3))
    support.assert_route_builds(FOLD, "--minShapes=x:1x3x16x16", "--maxShapes=x:1x3x64x64")


def test_constant_folding_ignores_stale_value_info():
    support.save_model(STALE_BATCH_GRAPH, w=make_random(8, 8), remainder=[-1])
    request, flags = {"x": make_random(3, 4, 8)}, ["--minShapes=x:2x4x8", "--maxShapes=x:4x4x8"]
    support.assert_correct_or_refused(FOLD, request, *flags, runner=support.build_route)


def test_rewritten_model_is_correct_in_every_profile():
    support.save_model(STALE_BATCH_GRAPH, w=make_random(8, 8), remainder=[-1])
    support.save_requests(x=(1, 4, 8))
    flags = ["--profile=0", "--minShapes=x:1x4x8", "--optShapes=x:1x4x8", "--maxShapes=x:1x4x8"]
    flags += ["--profile=1", "--minShapes=x:2x4x8", "--optShapes=x:8x4x8", "--maxShapes=x:8x4x8"]
    support.assert_correct_or_refused(FOLD, {"x": make_random(8, 4, 8)}, *flags)


def test_opset_upgrade_preserves_input_shapes_of_scan():
    graph = """(float[1,2] initial, float[1,3,2] x) => (float[1,2] y, float[1,3,2] z) {
        y, z = Scan("", initial, x) <num_scan_inputs = 1, body = body (float[2] state, float[2] row)
            => (float[2] total, float[2] copy) { total = Add(state, row)  copy = Identity(total) }>
        }"""
    support.save_model(graph, opset=8, ir_version=3)
    flags = ["--skipInference", "--saveOnnx=converted.onnx"]
    support.require_success(support.run_on_cpu("--setBuildRoute=", *flags))
    if not support.is_refusal(support.run_on_cpu(f"--setBuildRoute={FOLD}", *flags)):
        shape = onnx.load("converted.onnx").graph.input[1].type.tensor_type.shape
        assert [dimension.dim_value for dimension in shape.dim] == [1, 3, 2]


@pytest.mark.parametrize("max_user_count", [1, 64])
def test_pad_rows_preserves_broadcast_of_one_row(max_user_count):
    graph = """(float[U,16] user, float[I,16] item) => (float[I,8] y) {
        u = Gemm(user, w1, b)  v = Gemm(item, w2, b)  total = Add(u, v)  y = Relu(total) }"""
    support.save_model(
        graph, w1=make_random(16, 8), w2=make_random(16, 8, seed=1), b=make_random(8)
    )
    request = {"user": make_random(1, 16), "item": make_random(5, 16)}
    flags = ["--minShapes=user:1x16,item:1x16", f"--maxShapes=user:{max_user_count}x16,item:64x16"]
    support.assert_default_build_matches(request, *flags)


ATTENTION_GRAPH = """(float[2,8,8] scores, float[2,1,8] padding) => (float[2,8,8] y) {
    bias = Mul(padding, mask_value)  masked = Add(scores, bias)  y = Softmax(masked) }"""
FULL_PADDING = np.float32([[[0] * 4 + [1] * 4], [[1] * 8]])


@pytest.mark.parametrize("route", [FP16, BF16])
@pytest.mark.parametrize("mask_value", [-1e4, -1e5, -1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("opset", [13, 18])
def test_fully_masked_row_is_preserved_for_any_mask_value(route, mask_value, opset):
    support.save_model(ATTENTION_GRAPH, opset=opset, mask_value=float(mask_value))
    support.save_requests(scores=(2, 8, 8), padding=lambda _: 0 * FULL_PADDING)
    support.assert_success(support.build_route(route, "--loadInputs=samples"))
    request = {"scores": make_random(2, 8, 8), "padding": FULL_PADDING}
    expected = support.evaluate_model("model.onnx", request)
    support.assert_close(support.evaluate_converted_model(request), expected, 0.02)


@pytest.mark.parametrize("route", [FP16, BF16])
def test_mask_input_may_hide_a_row_that_no_request_hid(route):
    graph = """(float[2,8,8] x, float[2,1,8] mask) => (float[2,8,8] y) {
        scores = Tanh(x)  masked = Add(scores, mask)  y = Softmax(masked) }"""
    support.save_model(graph)
    support.save_requests(x=(2, 8, 8), mask=lambda _: 0 * FULL_PADDING)
    support.assert_success(support.build_route(route, "--loadInputs=samples"))
    request = {"x": make_random(2, 8, 8), "mask": FULL_PADDING * np.finfo(np.float32).min}
    expected = support.evaluate_model("model.onnx", request)
    support.assert_close(support.evaluate_converted_model(request), expected, 0.02)


def test_conversion_preserves_output_type_of_a_subgraph():
    graph = """(float[2,8] x, bool flag) => (float16[2,8] y) { y = If(flag) <
        then_branch = first () => (float16[2,8] a) { t = Tanh(x)  a = Cast<to=10>(t) },
        else_branch = second () => (float16[2,8] b) { s = Sigmoid(x)  b = Cast<to=10>(s) }> }"""
    support.save_model(graph)
    support.assert_route_builds(FP16)
    support.assert_converted_model_valid()
    support.assert_output_types_unchanged()


def test_constant_folding_does_not_equate_dimensions_named_question_mark():
    graph = """(float[A,B,8] x) => (float[C,D,8] y) {
        t = Transpose<perm=[1,0,2]>(x)  shape = Shape(t)  y = Reshape(x, shape) }"""
    model = support.make_model(graph)
    for value in (*model.graph.input, *model.graph.output):
        for dimension in value.type.tensor_type.shape.dim[:2]:
            dimension.dim_param = "?"
    onnx.save(model, "model.onnx")
    support.assert_route_builds(FOLD, "--minShapes=x:2x2x8", "--maxShapes=x:6x6x8")
    request = {"x": make_random(3, 5, 8)}
    expected = support.evaluate_model("model.onnx", request)
    support.assert_close(support.evaluate_converted_model(request), expected)


@pytest.mark.parametrize("mode", ["--skipInference", "--backend=cpu"])
def test_rewrite_that_is_wrong_between_the_bounds_is_not_saved(mode):
    """Inference cannot tell that the declared shape of `moved` is wrong unless A equals B."""
    graph = """(float[A,B,8] x) => (float[C,D,8] y) <float[A,B,8] moved> {
        t = Transpose<perm=[1,0,2]>(x)  shape = Shape(t)  same = Abs(shape)
        moved = Reshape(x, same)  y = Relu(moved) }"""
    support.save_model(graph)
    flags = ["--onnx=model.onnx", "--minShapes=x:2x2x8", "--maxShapes=x:6x6x8", mode]
    process = support.run_command(*flags, f"--setBuildRoute={FOLD}", "--saveEngine=model.plan")
    assert support.is_refusal(process) and "differs from its source" in process.stdout
    assert not Path("model.plan").exists()


def test_variant_that_is_wrong_only_in_another_profile_is_rejected():
    support.save_model("(float[N,4] x) => (float[N,4] y) { y = Identity(x) }")
    graph = "(float[N,4] x) => (float[N,4] y) { y = CumSum(x, zero) }"
    support.save_model(graph, "variant.onnx", zero=0)
    flags = ["--profile=0", "--optShapes=x:1x4", "--profile=1", "--optShapes=x:3x4"]
    process = support.run_on_cpu(*flags, "--setBuildRoute=-model:source=variant.onnx")
    assert support.is_refusal(process) and "profile 1's min shapes" in process.stdout


def test_unknown_ranges_are_reported_and_squares_stay_in_fp32():
    graph = """(float[2,8] x, float[1,2,4,4] image) => (float[2,8] y, float[1,2,1,1] norm) {
        square = Mul(x, x)  y = Sqrt(square)  norm = GlobalLpPool(image) }"""
    support.save_model(graph, opset=22, ir_version=10)
    process = support.build_route(FP16)
    assert "ranges of the model's values are unknown" in process.stdout
    request = {"x": np.full((2, 8), 1e3, "f"), "image": make_random(1, 2, 4, 4)}
    support.assert_close(support.evaluate_converted_model(request), request["x"], 1)


@given(st.sets(st.sampled_from("abcdefghijk"), min_size=1, max_size=3))
def test_fallback_finds_exactly_the_rejected_kinds(rejected):
    def try_build(fp32_kinds):
        return "" if fp32_kinds >= rejected else "internal error"

    assert find_rejected_kinds(list("abcdefghijk"), "internal error", try_build) == rejected
    assert find_rejected_kinds(list("abc"), "error", lambda _: "error") is None


def test_fallback_tries_grouped_convolutions_first_after_a_cudnn_error():
    probes = []
    kinds, error = ["Add", "Conv", "Conv grouped"], "cuDNN graph compilation failed"
    assert find_rejected_kinds(kinds, error, lambda fp32_kinds: probes.append(fp32_kinds)) == {
        "Conv grouped"
    }
    assert len(probes) == 1


@pytest.mark.parametrize("is_sweep", [True, False])
def test_node_that_is_rejected_at_load_time_stays_in_fp32(use_fake_trtexec, is_sweep):
    trtexec, _ = use_fake_trtexec(make_cost_model(), unloadable_marker="lower_bound_bfloat16")
    graph = """(float[1,16] x) => (float[1,16] y) {
        negated = Neg(x)  restored = Neg(negated)  y = Max(restored, lower_bound) }"""
    support.save_model(graph, lower_bound=np.full(16, -9, "f"))
    sweep = "--tuneBuildRoutes=-model:precision=[source|bf16]"
    route = sweep if is_sweep else f"--setBuildRoute={BF16}"
    process = run_command(trtexec, "--onnx=model.onnx", route, "--saveEngine=model.plan")
    assert "rejects them in BF16: Max\n" in process.stdout + process.stderr
    assert Path("model.plan").exists()
    if is_sweep:
        (row,) = (row for row in read_rows() if row["build_route"] == BF16)
        assert (row["status"], row["details"]["fp32_operators"]) == ("ok", ["Max"])

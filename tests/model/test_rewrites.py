from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.model import pipeline
from autotune.model.transform_request import TransformRequest
from devtools import graphs

SMALL_INTEGERS = st.integers(1, 4)
PADS = st.lists(st.integers(0, 3), min_size=4, max_size=4)


def check_rewrite(
    knob,
    shape,
    body,
    value="on",
    extra_inputs="",
    extra_feeds=(),
    atol=1e-4,
    opset=18,
    dynamic_axes=0,
    **constants,
):
    """Asserts that the rewrite changes the graph but not its output. Returns the new graph."""
    declared = ",".join([*"NL"[:dynamic_axes], *map(str, shape[dynamic_axes:])])
    source = graphs.save_model(
        f"(float[{declared}] x{extra_inputs}) => (float[] y)", body, opset, **constants
    )
    pipeline.write_transformed_model(
        TransformRequest(source, {"-model:fold_constants": "on"}), Path("folded.onnx")
    )
    pipeline.write_transformed_model(
        TransformRequest(source, {f"-model:{knob}": value}), Path("new.onnx")
    )
    inputs = {
        "x": np.random.default_rng(2).normal(size=shape).astype(np.float32),
        **dict(extra_feeds),
    }
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected, actual = (
        onnxruntime.InferenceSession(p, options).run(None, inputs)[0] for p in (source, "new.onnx")
    )
    assert expected.shape == actual.shape
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=1e-4)
    graph = onnx.load("new.onnx").graph
    assert graph.node != onnx.load(source if knob == "fold_constants" else "folded.onnx").graph.node
    return graph


def count_nodes(graph, operator):
    return sum(node.op_type == operator for node in graph.node)


def format_convolution(operator="Conv", bias=True, x="x", **attributes):
    attribute_text = ", ".join(f"{name}={value}" for name, value in attributes.items())
    return f"y = {operator}<{attribute_text}>({x}, w{', b' * bias})"


@given(
    st.integers(2, 4),
    SMALL_INTEGERS,
    st.integers(1, 6),
    st.integers(4, 11),
    st.integers(4, 11),
    st.booleans(),
)
def test_patch_matmul(height, width, channels, rows, columns, bias):
    body = format_convolution(bias=bias, strides=[height, width])
    graph = check_rewrite(
        "patch_matmul", (2, channels, rows, columns), body, w=(5, channels, height, width), b=(5,)
    )
    assert count_nodes(graph, "Conv") == 0


@given(SMALL_INTEGERS, SMALL_INTEGERS, SMALL_INTEGERS, SMALL_INTEGERS, st.booleans())
def test_upsample_matmul(height, width, rows, columns, bias):
    body = format_convolution("ConvTranspose", bias, strides=[height, width])
    check_rewrite("upsample_matmul", (2, 3, rows, columns), body, w=(3, 5, height, width), b=(5,))


@given(
    st.integers(3, 7),
    st.integers(3, 7),
    st.integers(7, 12),
    st.integers(7, 12),
    PADS,
    SMALL_INTEGERS,
    st.sampled_from(["on", "padded"]),
)
def test_space_to_depth(height, width, rows, columns, pads, channels, form):
    body = format_convolution(strides=[2, 2], pads=pads)
    check_rewrite(
        "space_to_depth",
        (2, channels, rows, columns),
        body,
        form,
        w=(5, channels, height, width),
        b=(5,),
    )


@given(
    st.tuples(st.integers(3, 7), st.integers(3, 7)),
    st.tuples(st.integers(0, 1), st.integers(0, 1)),
    PADS,
    SMALL_INTEGERS,
    st.integers(2, 3),
    st.lists(st.integers(0, 1), min_size=4, max_size=4),
)
def test_pooled_stem(kernel, unread, pads, channels, window, pool_pads):
    spans = (2 * (outputs - 1) + kernel[i] + unread[i] for i, outputs in enumerate((4, 6)))
    image = [span - pads[i] - pads[i + 2] for i, span in enumerate(spans)]
    body = f"""
        c = Conv<strides=[2,2], pads={pads}>(x, w, b) r = Relu(c)
        y = MaxPool<strides=[2,2], kernel_shape=[{window},{window}], pads={pool_pads}>(r)"""
    graph = check_rewrite(
        "pooled_stem", (2, channels, *image), body, w=(5, channels, *kernel), b=(5,)
    )
    assert not count_nodes(graph, "MaxPool")


@given(st.sampled_from("24"), PADS, SMALL_INTEGERS, st.integers(3, 6), st.booleans())
def test_split_reduction(groups, pads, stride, size, bias):
    body = format_convolution(bias=bias, strides=[stride, 1], pads=pads)
    check_rewrite("split_reduction", (2, 228, size, 5), body, groups, w=(7, 228, 3, 3), b=(7,))


@given(SMALL_INTEGERS, st.integers(4, 9), st.sampled_from([[0, 2, 1], [1, 0, 2]]))
def test_patches_that_become_tokens_are_not_transposed_twice(side, size, order):
    body = f"c = Conv<strides=[{side},2]>(x, w) r = Reshape(c, flat) y = Transpose<perm={order}>(r)"
    graph = check_rewrite("patch_matmul", (2, 3, size, 5), body, w=(6, 3, side, 2), flat=[0, 6, -1])
    assert count_nodes(graph, "Transpose") == (1 if order == [0, 2, 1] else 3)


@given(st.integers(1, 9), st.integers(1, 7), PADS, SMALL_INTEGERS, st.booleans())
def test_pad_channels(inputs, outputs, pads, stride, bias):
    body = format_convolution(bias=bias, strides=[stride, 1], pads=pads)
    check_rewrite("pad_channels", (2, inputs, 5, 6), body, w=(outputs, inputs, 3, 2), b=(outputs,))
    check_rewrite("pad_channels", (2, 3, inputs), "y = MatMul(x, w)", w=(inputs, outputs))


@given(PADS, PADS)
def test_merge_pads(outer, inner):
    body = "p = Pad(x, amounts) " + format_convolution(x="p", pads=inner)
    amounts = [0, 0, *outer[:2], 0, 0, *outer[2:]]
    assert not count_nodes(
        check_rewrite("merge_pads", (1, 2, 5, 4), body, w=(3, 2, 3, 3), b=(3,), amounts=amounts),
        "Pad",
    )


@given(SMALL_INTEGERS, st.integers(3, 8), st.booleans())
def test_merge_shortcuts(stride, size, bias):
    body = f"""
        h = Conv<strides=[{stride},{stride}], pads=[1,1,1,1]>(x, w3)
        main = Conv(h, w1{", b" * bias})
        short = Conv<strides=[{stride},{stride}]>(x, w2, b)
        y = Add(main, short)"""
    graph = check_rewrite(
        "merge_shortcuts",
        (2, 3, size, 5),
        body,
        w3=(4, 3, 3, 3),
        w1=(6, 4, 1, 1),
        w2=(6, 3, 1, 1),
        b=(6,),
    )
    assert count_nodes(graph, "Conv") == 2


@given(
    st.integers(2, 6),
    st.sampled_from([1, -1]),
    st.booleans(),
    st.sampled_from(["Pow(c, two)", "Mul(c, c)"]),
)
def test_normalisation(width, axis, affine, square):
    body = f"""
        m = ReduceMean(x, axes) c = Sub(x, m) s = {square} v = ReduceMean(s, axes)
        e = Add(v, epsilon) r = Sqrt(e) n = Div(c, r)
        {"g = Mul(gain, n) y = Add(g, bias)" if affine else "y = Relu(n)"}"""
    parameter_shape = (width, 1) if axis == 1 else (width,)
    graph = check_rewrite(
        "normalisation",
        (2, width, width),
        body,
        axes=[axis],
        two=2.0,
        epsilon=0.01,
        gain=parameter_shape,
        bias=parameter_shape,
    )
    assert (count_nodes(graph, "LayerNormalization"), count_nodes(graph, "Mul")) == (1, 0)


@given(
    st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=2, max_size=2),
    st.sampled_from([(-np.inf, True), (-3.4e38, True), (-3.4e38, False), (-1e4, False)]),
    st.booleans(),
)
def test_attention_with_any_mask_even_one_that_hides_a_whole_row(visible, masking, scales_first):
    mask_value, guarded = masking
    scaled = (
        "a = Mul(x, s) b = Mul(k, s) p = MatMul(a, b)"
        if scales_first
        else "u = MatMul(x, k) p = Div(u, s)"
    )
    guard = "n = IsNaN(w) g = Where(n, zero, w)" if guarded else "g = Identity(w)"
    body = f"""
        k = Transpose<perm=[0,1,3,2]>(x) {scaled}
        wide = And(ones, visible) mask = Where(wide, zero, low)
        t = Add(p, mask) w = Softmax(t) {guard} y = MatMul(g, x)"""
    extra_feeds = {"visible": np.reshape(visible, (2, 1, 1, 3))}
    constants = {"s": 0.7, "zero": 0.0, "low": mask_value, "ones": np.ones((1, 1, 3, 1), bool)}
    check_rewrite(
        "attention",
        (2, 2, 3, 4),
        body,
        extra_inputs=", bool[2,1,1,3] visible",
        extra_feeds=extra_feeds,
        atol=2e-3,
        **constants,
    )


@given(st.integers(1, 5), st.integers(0, 1))
def test_attention_drops_only_the_part_of_a_dynamic_mask_that_hides_nothing(length, minimum):
    body = """
        dims = Shape(x) n = Gather(dims, one) r = Range(start, n, one) u = Unsqueeze(r, axes)
        late = GreaterOrEqual(u, least) both = And(late, visible) mask = Where(both, zero, low)
        k = Transpose<perm=[0,2,1]>(x) p = MatMul(x, k) t = Add(p, mask) w = Softmax(t)
        y = MatMul(w, x)"""
    extra_feeds = {"visible": np.arange(2 * length).reshape(2, 1, length) % 3 > 0}
    constants = {"one": 1, "start": 0, "axes": [0, 2], "least": minimum, "zero": 0.0, "low": -3e38}
    extra_inputs = ", bool[N,1,L] visible"
    graph = check_rewrite(
        "attention",
        (2, length, 4),
        body,
        extra_inputs=extra_inputs,
        extra_feeds=extra_feeds,
        dynamic_axes=2,
        **constants,
    )
    assert count_nodes(graph, "Range") == minimum


@given(st.integers(1, 5), st.booleans(), st.integers(0, 99))
def test_a_factor_replaces_the_nan_guard_of_fully_masked_rows(length, is_padding, seed):
    body = """
        mask = Where(visible, zero, low) k = Transpose<perm=[0,2,1]>(x) p = MatMul(x, k)
        t = Add(p, mask) w = Softmax(t) n = IsNaN(w) g = Where(n, zero, w) y = MatMul(g, x)"""
    visible = np.random.default_rng(seed).random((3, 1 if is_padding else length, length)) < 0.6
    visible[0, 0] = False
    extra_inputs = f", bool[N,{1 if is_padding else 'L'},L] visible"
    options = {"extra_inputs": extra_inputs, "extra_feeds": {"visible": visible}, "dynamic_axes": 2}
    graph = check_rewrite("drop_guards", (3, length, 4), body, zero=0.0, low=-np.inf, **options)
    assert count_nodes(graph, "IsNaN") == 0


@given(
    SMALL_INTEGERS,
    st.integers(2, 5),
    SMALL_INTEGERS,
    st.sampled_from(["width", "one", "shorter", "swapped"]),
)
def test_a_gather_of_whole_rows_is_a_slice(rows, width, unread, kind):
    stride, columns = {"one": ("one", "width"), "shorter": ("width", "less")}.get(
        kind, ("width", "width")
    )
    body = f"""
        s = Shape(x) height = Gather(s, zero) width = Gather(s, one) read = Sub(height, unread)
        less = Sub(width, one) i = Range(zero, read, one) j = Range(zero, {columns}, one)
        r = Unsqueeze(i, row_axes) c = Unsqueeze(j, column_axes) first = Mul(r, {stride})
        at = Add(c, first) flat = Flatten<axis=2>(x) y = Gather(flat, at) unused = Identity(x)"""
    axes = [[1, 2, 3], [0, 1, 2]][:: -1 if kind == "swapped" else 1]
    constants = {"zero": 0, "one": 1, "unread": unread, "row_axes": axes[0], "column_axes": axes[1]}
    graph = check_rewrite(
        "fold_constants", (rows + unread, width), body, dynamic_axes=2, **constants
    )
    assert count_nodes(graph, "Flatten") == (kind != "width")


@given(SMALL_INTEGERS, SMALL_INTEGERS, st.integers(1, 5), st.booleans())
def test_merge_projections(heads, size, length, is_split):
    width = heads * size
    body = "j = MatMul(x, w) a, b = Split<axis=2, num_outputs=2>(j)"
    body = body if is_split else "q = MatMul(x, wq) k = MatMul(x, wk) a = Add(bq, q) b = Add(k, bk)"
    body += " c = Reshape(a, cut) d = Reshape(b, cut) y = Sub(c, d)"
    constants = {
        "w": (6, 2 * width),
        "wq": (6, width),
        "wk": (6, width),
        "bq": (width,),
        "bk": (width,),
    }
    graph = check_rewrite(
        "merge_projections", (2, length, 6), body, cut=[2, length, -1, size], **constants
    )
    assert count_nodes(graph, "MatMul") == count_nodes(graph, "Reshape") == 1


@given(SMALL_INTEGERS, SMALL_INTEGERS, st.integers(0, 5), st.booleans())
def test_projections_are_merged_under_dynamic_shapes_unless_rows_are_mixed(
    heads, size, length, mixes
):
    first, second = ("length", "batch") if mixes else ("batch", "length")
    body = f"""
        batch = Shape<end=1>(x) length = Shape<start=1, end=2>(x)
        rows = Concat<axis=0>(batch, length, wide) cut = Concat<axis=0>({first}, {second}, rest)
        f = Reshape(x, flat) g = Gemm(f, w, b) j = Reshape<allowzero=1>(g, rows)
        q, k = Split<axis=2, num_outputs=2>(j)
        c = Reshape<allowzero=1>(q, cut) d = Reshape<allowzero=1>(k, cut) y = Sub(c, d)"""
    width = 2 * heads * size
    constants = {"w": (6, width), "b": (width,), "wide": [width], "rest": [heads, size]}
    knob = "fold_constants" if mixes else "merge_projections"
    graph = check_rewrite(knob, (2, length, 6), body, dynamic_axes=2, flat=[-1, 6], **constants)
    assert (count_nodes(graph, "Gemm"), count_nodes(graph, "Shape")) == (0, 2 * mixes)


@given(st.integers(2, 5), st.integers(-2, 1), st.booleans())
def test_prune_rows(length, row, by_slice):
    reader = "Slice(n, start, end, axis)" if by_slice and row != -2 else "Gather<axis=1>(n, row)"
    body = f"""
        k = Transpose<perm=[0,2,1]>(x) s = MatMul(x, k) w = Softmax(s) a = MatMul(w, x)
        o = MatMul(a, wo) r = Add(o, x) p = Add(r, position) f = Reshape(p, dims)
        n = LayerNormalization(f, gain) y = {reader}"""
    constants = {
        "row": row,
        "start": [row],
        "end": [row + 1 or 99],
        "axis": [1],
        "dims": [-1, length, 4],
    }
    check_rewrite(
        "prune_rows", (2, length, 4), body, wo=(4, 4), position=(length, 4), gain=(4,), **constants
    )


@given(SMALL_INTEGERS, SMALL_INTEGERS, st.sampled_from([1, 2]))
def test_a_flattened_softmax_is_restored_only_along_the_last_axis(rows, width, axis):
    body = f"s = Shape(x) f = Flatten<axis={axis}>(x) p = Softmax(f) y = Reshape(p, s)"
    assert count_nodes(check_rewrite("fold_constants", (2, rows, width), body), "Flatten") == (
        axis == 1
    )


def test_an_old_export_is_upgraded_and_its_nodes_keep_their_indices():
    body = """
        m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) s = Pow(c, two) v = ReduceMean<axes=[-1]>(s)
        e = Add(v, epsilon) r = Sqrt(e) n = Div(c, r) u = Unsqueeze<axes=[0]>(n) y = Tanh(u)"""
    graph = check_rewrite("normalisation", (2, 5), body, opset=11, two=2.0, epsilon=0.01)
    assert count_nodes(graph, "LayerNormalization") == 1
    settings = {"-model:normalisation": "on", "-model:precision": "bf16", "-model:keep_fp32": "8"}
    assert pipeline.write_transformed_model(
        TransformRequest(Path("model.onnx"), settings), Path("low.onnx")
    ).fp32_nodes == (8,)
    onnx.checker.check_model("low.onnx", full_check=True)


@given(SMALL_INTEGERS, SMALL_INTEGERS, st.booleans())
def test_fold_constants(rows, width, transposed):
    body = f"""
        s = Shape<end=2>(x) back = Concat<axis=0>(s, last) i = Identity(x) f = Reshape(i, flat)
        v = Neg(w) g = Gemm<transB={int(transposed)}>(f, v, b) y = Reshape(g, back)"""
    w = (3, width) if transposed else (width, 3)
    graph = check_rewrite(
        "fold_constants", (2, rows, width), body, last=[3], flat=[-1, width], w=w, b=(3,)
    )
    assert [node.op_type for node in graph.node] == ["MatMul", "Add"]


@given(st.sampled_from([1, 2]), PADS, SMALL_INTEGERS, st.booleans(), st.booleans())
def test_scales_are_folded_into_a_convolution(group, pads, stride, bias, by_channel):
    body = format_convolution(bias=bias, strides=[stride, 1], pads=pads, group=group).replace(
        "y =", "c ="
    )
    body += " n = BatchNormalization(c, gain, b, mean, variance) m = Mul(s, n) y = Add(m, t)"
    constants = {"b": (4,), "gain": (4,), "mean": (4,), "variance": np.arange(1.0, 5)}
    constants |= {"s": (1, 4, 1, 1), "t": (4, 1, 1) if by_channel else (2, 1, 1, 1)}
    graph = check_rewrite(
        "fold_constants", (2, 4, 5, 6), body, w=(4, 4 // group, 3, 2), **constants
    )
    assert [node.op_type for node in graph.node] == ["Conv", *["Add"] * (not by_channel)]


GELU_CONSTANTS = {
    "root": 2**0.5,
    "one": 1.0,
    "half": 0.5,
    "three": 3.0,
    "c": 0.044715,
    "s": 0.797885,
}
BY_TANH = "p = Pow(x, three) q = Mul(p, c) r = Add(x, q) z = Mul(r, s) e = Tanh(z)"


@pytest.mark.parametrize("form", ["on", "exp"])
@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (20, "y = Gelu(x)"),
        (17, "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)"),
        (18, "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(half, a) y = Mul(x, m)"),
        (20, f"{BY_TANH} a = Add(e, one) h = Mul(x, half) y = Mul(h, a)"),
    ],
)
def test_tanh_gelu_is_close(opset, body, form):
    graph = check_rewrite(
        "tanh_gelu", (50, 50), body, form, atol=5e-4, opset=opset, **GELU_CONSTANTS
    )
    assert (count_nodes(graph, "Erf"), count_nodes(graph, "Exp")) == (0, form == "exp")


@given(st.lists(SMALL_INTEGERS, min_size=2, max_size=5), st.booleans())
def test_a_gelu_by_exp_absorbs_its_linear_layer(shape, is_shared):
    body = f"p = MatMul(x, w) h = Add(b, p) g = Gelu(h) y = Sub(g, {'h' if is_shared else 'b'})"
    graph = check_rewrite(
        "tanh_gelu", shape, body, "exp", atol=5e-4, opset=20, w=(shape[-1], 3), b=(3,)
    )
    assert count_nodes(graph, "MatMul") == 1
    assert count_nodes(graph, "Reshape") == 2 * (len(shape) > 3 and not is_shared)


def test_only_a_gelu_is_matched_and_its_exp_stays_in_fp32():
    for scale, expected_fp32_nodes in (("half", set(range(8))), ("c", set())):
        body = f"{BY_TANH} a = Add(e, one) h = Mul(x, {scale}) y = Mul(h, a)"
        source = graphs.save_model("(float[4] x) => (float[4] y)", body, **GELU_CONSTANTS)
        settings = {"-model:tanh_gelu": "exp", "-model:precision": "fp16"}
        assert (
            set(
                pipeline.write_transformed_model(
                    TransformRequest(source, settings), Path("low.onnx")
                ).fp32_nodes
            )
            == expected_fp32_nodes
        )

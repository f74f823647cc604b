"""Near-ties may go either way, and everything else after a selection is still compared."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tests.accuracy.support import check_change, set_element

RNG = np.random.default_rng(0)
BOXES = RNG.uniform(0, 640, (400, 4))


def run_with_input(x):
    """Returns a change that replaces the outputs by those of model.onnx on `x`."""

    def replace_outputs(outputs):
        session = onnxruntime.InferenceSession(Path("model.onnx").read_bytes())
        return dict(zip(outputs, session.run(list(outputs), {"x": np.float32(x)}), strict=True))

    return replace_outputs


def test_only_a_near_tie_may_flip_an_argmax():
    x = np.array([[1, 5, 4.999], [1, 5, 3]], np.float32)
    keywords = {"body": "y = ArgMax<axis=1, keepdims=0>(x)", "outputs": "int64[?] y"}
    assert not check_change(set_element(0, 2), x, **keywords).failure
    assert "differs in 1 of 2" in check_change(set_element(1, 2), x, **keywords).failure
    assert check_change(set_element(0, -1), x, **keywords).failure


@pytest.mark.parametrize(
    ("selection", "constants"),
    [
        ("top, chosen = TopK(x, k) order = Reshape(chosen, flat)", {"k": [3], "flat": [-1]}),
        (
            "b = Unsqueeze(boxes, zero) s = Unsqueeze(x, zero) kept = NonMaxSuppression(b, s, k)"
            " order = Gather<axis=1>(kept, two)",
            {"k": [3], "zero": [0], "two": 2},
        ),
    ],
    ids=["TopK", "NMS"],
)
def test_only_near_ties_may_reorder_selected_rows(selection, constants):
    x = np.array([[0.9, 0.8999, 0.5, 0.1]], np.float32)
    boxes = np.arange(4.0)[:, None] * 10 + [0, 0, 5, 5]
    keywords = {
        "body": f"{selection} y = Gather(boxes, order)",
        "outputs": "float[?,4] y",
        "boxes": boxes,
    }
    assert not check_change(
        lambda outputs: {"y": outputs["y"][[1, 0, 2]]}, x, **keywords, **constants
    ).failure
    assert check_change(
        lambda outputs: {"y": outputs["y"][[2, 1, 0]]}, x, **keywords, **constants
    ).failure
    assert check_change(
        lambda outputs: {"y": outputs["y"][[0, 0, 2]]}, x, **keywords, **constants
    ).failure


TAILS = {
    "argmax_cast": ("i = ArgMax<axis=1>(x) y = Cast<to=1>(i)", "float[?,?] y"),
    "argmin_lookup": ("i = ArgMin<axis=1>(x) y = Gather(boxes, i)", "float[?,?,?] y"),
    "argmax_one_hot": ("i = ArgMax<axis=1>(x) y = OneHot(i, depth, off_on)", "float[?,?,?] y"),
    "top_k_indices": ("v, y = TopK(x, k)", "int64[?,?] y"),
    "top_k_rows": ("v, i = TopK(x, k) y = Gather(boxes, i)", "float[?,?,?] y, float[?,?] v"),
    "top_k_transposed": (
        "v, i = TopK(x, k) r = Gather(boxes, i) y = Transpose<perm=[0,2,1]>(r)",
        "float[?,?,?] y",
    ),
    "top_k_first_axis": ("t = Transpose(x) v, y = TopK<axis=0>(t, k)", "int64[?,?] y"),
    "top_k_labels": ("v, i = TopK(x, k) y = Mod(i, three)", "int64[?,?] y"),
    "top_k_twice": (
        "u, j = TopK(x, k) h = Add(u, u) v, i = TopK(h, k) n = GatherElements<axis=1>(j, i)"
        " y = Gather(boxes, n)",
        "float[?,?,?] y",
    ),
    "threshold": ("y = Greater(x, half)", "bool[?,?] y"),
    "rounding": ("t = Tanh(x) h = Mul(t, hundred) r = Round(h) y = Cast<to=2>(r)", "uint8[?,?] y"),
}


@pytest.mark.parametrize("name", TAILS)
def test_ties_are_followed_through_the_operators_after_a_selection(name):
    body, outputs = TAILS[name]
    constants = {"boxes": BOXES, "k": [30], "depth": 400, "off_on": [0.0, 1.0], "three": 3}
    model = {"body": f"s = Abs(x) {body.replace('(x', '(s')}", "outputs": outputs}
    model |= constants | {"half": 0.5, "hundred": 100.0}
    rng = np.random.default_rng(1)
    x = np.float32(rng.uniform(0.2, 1, (64, 400)))
    rounded = x * (1 + rng.normal(0, 3e-4, x.shape))
    exact = check_change(lambda outputs: outputs, x, **model)
    assert not exact.failure
    assert not np.array_equal(*(run_with_input(v)({"y": 0})["y"] for v in (x, rounded)))
    assert not check_change(run_with_input(rounded), x, **model).failure
    assert check_change(run_with_input(x + rng.normal(0, 0.05, x.shape)), x, **model).failure


def test_a_row_that_replaces_a_tied_one_must_be_the_runner_up():
    x = np.array([[0.9, 0.5, 0.49999, 0.1]], np.float32)
    model = {"body": "v, i = TopK(x, k) y = Gather(boxes, i)", "outputs": "float[?,?,?] y"}
    model |= {"boxes": BOXES[:4], "k": [2]}
    assert not check_change(set_element((0, 1), BOXES[2]), x, **model).failure
    assert check_change(set_element((0, 1), BOXES[3]), x, **model).failure
    assert check_change(set_element((0, 1), BOXES[2] * 1.1), x, **model).failure


def test_a_box_keeps_its_own_label():
    x = np.array([[0.9, 0.89999, 0.1]], np.float32)
    model = {"body": "v, i = TopK(x, k) y = Gather(boxes, i)", "boxes": BOXES[:3], "k": [2]}
    model["outputs"] = "float[?,?,?] y, int64[?,?] i"

    def swap_rows(*names):
        return lambda outputs: outputs | {name: outputs[name][:, ::-1] for name in names}

    assert not check_change(swap_rows("y", "i"), x, **model).failure
    assert check_change(swap_rows("y"), x, **model).failure


def test_a_sum_over_selected_experts_may_take_the_runner_up():
    x = np.array([[0.9, 0.5, 0.49999, 0.1]], np.float32)
    body = "v, i = TopK(x, k) rows = Gather(boxes, i) y = ReduceSum(rows, one)"
    model = {"body": body, "outputs": "float[?,?,?] y", "boxes": BOXES[:4], "k": [2], "one": [1]}
    assert not check_change(set_element((0, 0), BOXES[0] + BOXES[2]), x, **model).failure
    assert check_change(set_element((0, 0), BOXES[0] + BOXES[3]), x, **model).failure


def test_a_tied_label_may_differ_in_a_selected_row_and_in_its_runner_up():
    x = np.array([[0.9, 0.8999], [0.1, 0.5], [0.49999, 0.49998], [0.1, 0.05]], np.float32)
    body = """labels = ArgMax<axis=1>(x) scores = ReduceMax<keepdims=0>(x, one)
        v, i = TopK(scores, k) ids = Gather(classes, labels) rows = Concat<axis=1>(boxes, ids)
        y = Gather(rows, i)"""
    model = {"body": body, "boxes": BOXES[:4], "k": [2], "one": [1], "classes": [17.0, 18.0]}
    assert not check_change(set_element((0, 4), 18), x, **model).failure
    assert not check_change(set_element(1, [*BOXES[2], 18]), x, **model).failure
    assert check_change(set_element((1, 4), 17), x, **model).failure


@pytest.mark.parametrize("k", [1000, 10_000])
def test_a_large_top_k_of_rounded_scores_passes_and_a_wrong_id_fails(k):
    x = np.random.default_rng(0).standard_normal((1, 100_000), np.float32)
    model = {"body": "y, ids = TopK(x, k)", "outputs": "float[?,?] y, int64[?,?] ids", "k": [k]}
    rounded = x.astype(np.float16).astype(np.float32)
    ids = np.argsort(-rounded, stable=True)[:, :k]
    outputs = {"y": np.take_along_axis(rounded, ids, 1), "ids": ids}
    assert not check_change(lambda _: outputs, x, **model).failure
    for wrong_id in (x.argmin(), ids[0, k // 2 + 1]):
        ids[0, k // 2] = wrong_id
        assert check_change(lambda _: outputs, x, **model).failure

"""An engine must be right whichever request its context gets first."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import autotune
from autotune.model import pipeline
from autotune.model.transform_request import TransformRequest
from autotune.tasks import check as check_tasks
from autotune.tuning.single_run import run_job
from devtools import graphs
from tests.e2e.executors import open_intercepted_job, run_intercepted_sweep

SHAPE_FLAGS = ("--minShapes=x:1x256", "--maxShapes=x:32x256")


def save_pooler_model():
    """Saves the last layers of BERT and requests of 8 rows. Returns their flags."""
    body = "h = Sin(x) g = Gemm(h, w, b) t = Tanh(g) y = Gemm(t, w, b)"
    graphs.save_model("(float[N,256] x) => (float[N,256] y)", body, w=np.eye(256) / 2, b=(256,))
    graphs.save_requests([(8, 256)] * 4)
    return "--onnx=model.onnx", "--loadInputs=samples"


class FakeRunner:
    """Simulates the fault: after a first request of one row, every further row is wrong by 5 %."""

    def __init__(self, is_faulty):
        self.is_faulty, self.first_row_count = is_faulty, None

    def set_inputs(self, inputs, profile_index=None):
        self.inputs, self.first_row_count = inputs, self.first_row_count or len(inputs["x"])

    def compute_outputs(self):
        (y,) = onnxruntime.InferenceSession("model.onnx").run(None, self.inputs)
        y[1:] *= 1.05 if self.is_faulty and self.first_row_count == 1 else 1
        return {"y": y}


def intercept_cold_start(is_faulty, run_task, task, context, *arguments):
    """Runs the cold-start check in this process, on a `FakeRunner`."""
    if task is not check_tasks.check_cold_start:
        return run_task()
    backend = SimpleNamespace(device=0, load_engine=lambda *_: FakeRunner(is_faulty))
    fake_context = SimpleNamespace(
        **vars(context), lock_gpu=context.lock_gpu, create_backend=lambda _: backend
    )
    return task(fake_context, 0, *arguments)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_run_starts_a_context_with_the_smallest_request(is_faulty):
    arguments = [*save_pooler_model(), *SHAPE_FLAGS, "--backend=cpu", "--setBuildRoute="]
    with open_intercepted_job(arguments, partial(intercept_cold_start, is_faulty)) as job:
        measurement, failure = run_job(job)
    assert failure.endswith("starts with the smallest request") == is_faulty
    assert (measurement.verdict.losses["y"] > 0.04) == is_faulty


def test_even_the_default_engine_cannot_win_if_it_fails_the_cold_start_check():
    arguments = [*save_pooler_model(), *SHAPE_FLAGS, "--backend=cpu"]
    arguments.append("--tuneBuildRoutes=-runtime:threads=[1|2]")
    with pytest.raises(autotune.TuneError, match="No route passed"):
        run_intercepted_sweep(arguments, partial(intercept_cold_start, True))


@given(
    st.sampled_from(["N,6", "N,1,6", "1,N,6", "N,L,6"]),
    st.integers(1, 3),
    st.sampled_from(
        [
            "y = Tanh(a)",
            "y = Add(a, x)",
            "y = Identity(a) z = ReduceSum(a)",
            "t = Sigmoid(a) u = Mul(a, t) v = MatMul(u, w) y = Add(b, v)",
            "t = Relu(a) s = Softmax<axis=0>(t) v = MatMul(s, w) y = Sub(v, t)",
            "y = If(yes) <then_branch = p () => (float[] c) { c = Abs(a) },"
            " else_branch = q () => (float[] d) { d = Neg(m) }>",
        ]
    ),
)
def test_padding_rows_change_no_output(dims, size, remaining_nodes):
    outputs = (
        f"float[{dims}] y, float[{dims}] a" if "Tanh" in remaining_nodes else f"float[{dims}] y"
    )
    body = f"m = MatMul(x, w) a = Add(m, b) {remaining_nodes}"
    source = graphs.save_model(
        f"(float[{dims}] x) => ({outputs})", body, w=(6, 6), b=(6,), yes=True
    )
    pipeline.write_transformed_model(TransformRequest(source, {}, unit_axes=2), Path("new.onnx"))
    shape = [int(d) if d.isdigit() else size for d in dims.split(",")]
    inputs = {"x": np.random.default_rng(0).normal(size=shape).astype(np.float32)}
    runs = (onnxruntime.InferenceSession(p).run(None, inputs) for p in (source, "new.onnx"))
    for before, after in zip(*runs, strict=True):
        np.testing.assert_allclose(after, before, atol=1e-5, strict=True)
    assert count_pad_nodes("new.onnx") == 1 + ("Softmax" in remaining_nodes)


def count_pad_nodes(path):
    return sum(node.op_type == "Pad" for node in onnx.load(path).graph.node)


@pytest.mark.parametrize(
    ("flags", "route", "count"),
    [
        (SHAPE_FLAGS, "", 1),
        (SHAPE_FLAGS, "-model:precision=fp16", 1),
        (SHAPE_FLAGS, "-model:pad_rows=off", 0),
        (("--minShapes=x:2x256", SHAPE_FLAGS[1]), "", 0),
        (("--shapes=x:8x256",), "", 0),
        ((*SHAPE_FLAGS, "--backend=cpu"), "", 0),
    ],
)
def test_rows_are_padded_only_where_the_fault_can_occur(flags, route, count):
    autotune.run(
        args=[*save_pooler_model(), *flags],
        route=route,
        skip_inference=True,
        save_onnx="built.onnx",
    )
    assert count_pad_nodes("built.onnx") == count


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["source", "fp16"])
def test_a_padding_row_avoids_the_real_fault(precision):
    arguments, route = [*save_pooler_model(), *SHAPE_FLAGS], f"-model:precision={precision}"
    assert not autotune.run(args=arguments, route=route).failure
    if precision == "fp16" and pytest.importorskip("tensorrt_rtx").__version__.startswith("1.4."):
        failure = autotune.run(args=arguments, route=f"{route} -model:pad_rows=off").failure
        assert "in a context that starts with" in failure

"""Each builder knob must change the builder configuration, and each rewrite the built model."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import autotune
from autotune.backends.tensorrt.build import build_serialized_engine
from autotune.cli.demo import write_model
from autotune.flags.parse import parse_arguments
from autotune.model import pipeline
from autotune.model.transform_request import TransformRequest
from autotune.runtime.library import Library
from autotune.space.backend_knobs import TENSORRT_KNOBS_BY_NAME
from autotune.space.rewrite_knobs import CONSTANT_FOLDING, REWRITES
from devtools import graphs

# For each knob: a value other than the default, the kind and name of the TensorRT setting that it
# controls, and the expected value of that setting.
BUILDER_CASES = {
    "-builder:optimization_level": ("5", "attribute", "builder_optimization_level", 5),
    "-builder:max_aux_streams": ("2", "attribute", "max_aux_streams", 2),
    "-builder:tiling_level": ("3", "attribute", "tiling_optimization_level", 3),
    "-builder:l2_limit_for_tiling": ("1024", "attribute", "l2_limit_for_tiling", 1024),
    "-builder:max_tactics": ("4", "attribute", "max_num_tactics", 4),
    "-builder:avg_timing": ("2", "attribute", "avg_timing_iterations", 2),
    "-builder:tf32": ("off", "flag", "TF32", False),
    "-builder:sparse_weights": ("on", "flag", "SPARSE_WEIGHTS", True),
    "-builder:refit": ("on", "flag", "REFIT", True),
    "-builder:weight_streaming": ("on", "flag", "WEIGHT_STREAMING", True),
    "-builder:jit_convolutions": ("off", "tactic_source", "JIT_CONVOLUTIONS", False),
    "-builder:edge_mask_convolutions": ("off", "tactic_source", "EDGE_MASK_CONVOLUTIONS", False),
    "-builder:workspace": ("64", "pool", "WORKSPACE", 64 << 20),
    "-builder:tactic_shared_mem": ("48K", "pool", "TACTIC_SHARED_MEMORY", 48 << 10),
}

ATTENTION = """mask = Where(visible, zero, low) k = Transpose<perm=[0,2,1]>(x) p = MatMul(x, k)
    t = Add(p, mask) w = Softmax(t) n = IsNaN(w) g = Where(n, zero, w) y = MatMul(g, x)"""
MASK_CONSTANTS = {"zero": 0.0, "low": -np.inf}
IMAGE, TOKENS = "float[1,3,16,16] x", "float[2,4,8] x"
# For each rewrite: the inputs, body and constants of a model that contains its pattern.
REWRITE_CASES = {
    "-model:fold_constants": (TOKENS, "v = Neg(w) y = MatMul(x, v)", {"w": (8, 8)}),
    "-model:merge_pads": (
        IMAGE,
        "p = Pad(x, pads) y = Conv(p, w)",
        {"pads": [0, 0, 1, 1] * 2, "w": (8, 3, 3, 3)},
    ),
    "-model:normalisation": (
        TOKENS,
        """m = ReduceMean(x, axes) c = Sub(x, m) s = Mul(c, c) v = ReduceMean(s, axes)
        e = Add(v, epsilon) r = Sqrt(e) y = Div(c, r)""",
        {"axes": [-1], "epsilon": 0.01},
    ),
    "-model:drop_guards": ("float[N,4,8] x, bool[N,1,4] visible", ATTENTION, MASK_CONSTANTS),
    "-model:attention": (f"{TOKENS}, bool[2,1,4] visible", ATTENTION, MASK_CONSTANTS),
    "-model:tanh_gelu": (
        TOKENS,
        "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
        {"root": 2**0.5, "one": 1.0, "half": 0.5},
    ),
    "-model:prune_rows": (
        TOKENS,
        """k = Transpose<perm=[0,2,1]>(x) s = MatMul(x, k) p = Softmax(s) a = MatMul(p, x)
        o = MatMul(a, w) y = Gather<axis=1>(o, row)""",
        {"w": (8, 8), "row": 0},
    ),
    "-model:merge_projections": (
        TOKENS,
        """j = MatMul(x, w) a, b = Split<axis=2, num_outputs=2>(j)
        c = Reshape(a, heads) d = Reshape(b, heads) y = Sub(c, d)""",
        {"w": (8, 16), "heads": [2, 4, 2, 4]},
    ),
    "-model:patch_matmul": (IMAGE, "y = Conv<strides=[4,4]>(x, w)", {"w": (8, 3, 4, 4)}),
    "-model:upsample_matmul": (
        IMAGE,
        "y = ConvTranspose<strides=[2,2]>(x, w)",
        {"w": (3, 8, 2, 2)},
    ),
    "-model:pooled_stem": (
        IMAGE,
        """c = Conv<strides=[2,2], pads=[3,3,3,3]>(x, w) r = Relu(c)
        y = MaxPool<strides=[2,2], kernel_shape=[3,3], pads=[1,1,1,1]>(r)""",
        {"w": (8, 3, 7, 7)},
    ),
    "-model:space_to_depth": (
        IMAGE,
        "y = Conv<strides=[2,2], pads=[3,3,3,3]>(x, w)",
        {"w": (8, 3, 7, 7)},
    ),
    "-model:merge_shortcuts": (
        IMAGE,
        "h = Conv<pads=[1,1,1,1]>(x, w3) a = Conv(h, w1) b = Conv(x, w2) y = Add(a, b)",
        {"w3": (4, 3, 3, 3), "w1": (8, 4, 1, 1), "w2": (8, 3, 1, 1)},
    ),
    "-model:split_reduction": ("float[2,228,5,5] x", "y = Conv(x, w)", {"w": (8, 228, 3, 3)}),
    "-model:pad_channels": (TOKENS, "y = MatMul(x, w)", {"w": (8, 5)}),
}


def read_builder_setting(trt, builder_config, kind, name):
    if kind == "attribute":
        return int(getattr(builder_config, name))
    if kind == "flag":
        return builder_config.get_flag(getattr(trt.BuilderFlag, name))
    if kind == "pool":
        return builder_config.get_memory_pool_limit(getattr(trt.MemoryPoolType, name))
    return bool(builder_config.get_tactic_sources() >> int(getattr(trt.TacticSource, name)) & 1)


def capture_builder_setting(settings, kind, name):
    """Returns one setting of the configuration that the builder receives for `settings`."""
    config = parse_arguments([f"--onnx={graphs.save_linear_model()}"], Path.cwd())
    library, captured_values = Library(config), []
    trt = library.trt

    class RecordingBuilder(trt.Builder):
        def build_serialized_network(self, network, builder_config):
            captured_values.append(read_builder_setting(trt, builder_config, kind, name))
            return b""

    library.trt = SimpleNamespace(**vars(trt) | {"Builder": RecordingBuilder})
    build_serialized_engine(library, config.build, config.onnx, settings, (), None)
    [value] = captured_values
    return value


def summarize_model(path):
    """Returns the operator types and the initializer shapes, without names."""
    graph = onnx.load(path).graph
    shapes = sorted(tuple(initializer.dims) for initializer in graph.initializer)
    return [node.op_type for node in graph.node], shapes


def summarize_transformed_model(source, settings):
    pipeline.write_transformed_model(TransformRequest(source, settings), Path("transformed.onnx"))
    return summarize_model("transformed.onnx")


@pytest.fixture(scope="module")
def available_knobs():
    return {knob["option"] for knob in autotune.list_knobs()}


def test_every_builder_knob_has_a_case():
    # The effect of these depends on the GPU or on the edition of TensorRT.
    excluded = {"-builder:hardware_compatibility", "-builder:compute_capability"}
    names = {name for name, knob in TENSORRT_KNOBS_BY_NAME.items() if knob.apply}
    assert names - excluded == BUILDER_CASES.keys()


@pytest.mark.parametrize("knob_name", BUILDER_CASES)
def test_builder_knob_changes_the_builder_config(available_knobs, knob_name):
    if knob_name not in available_knobs:
        pytest.skip(f"the installed TensorRT has no {knob_name}")
    value, kind, name, expected = BUILDER_CASES[knob_name]
    assert capture_builder_setting({}, kind, name) != expected
    assert capture_builder_setting({knob_name: value}, kind, name) == expected


@pytest.mark.parametrize("rewrite", REWRITES, ids=lambda rewrite: rewrite.name)
def test_rewrite_changes_the_model_that_is_built(rewrite):
    inputs, body, constants = REWRITE_CASES[rewrite.name]
    source = graphs.save_model(f"({inputs}) => (float[] y)", body, **constants)
    flags = ["--shapes=x:2x4x8,visible:2x1x4"] if "N" in inputs else []
    value = rewrite.values[-1]
    route = f"{rewrite.name}={value}"
    autotune.run(source, args=flags, route=route, skip_inference=True, save_onnx="built.onnx")
    actual = summarize_model("built.onnx")
    assert actual == summarize_transformed_model(source, {rewrite.name: value})
    assert actual != summarize_model(source)
    if rewrite is not CONSTANT_FOLDING:  # Every rewrite implies constant folding.
        assert actual != summarize_transformed_model(source, {CONSTANT_FOLDING.name: "on"})


def test_all_builder_knobs_and_rewrites_build_together(available_knobs):
    write_model(Path(), 1)
    # TensorRT-RTX needs a GPU to build a refittable engine.
    settings = [
        f"{name}={value}"
        for name, (value, *_) in BUILDER_CASES.items()
        if name in available_knobs and name != "-builder:refit"
    ]
    settings += [f"{rewrite.name}={rewrite.values[-1]}" for rewrite in REWRITES]
    route = " ".join([*settings, "-model:precision=bf16"])
    outputs = {"save_engine": "model.plan", "save_onnx": "built.onnx"}
    autotune.run("model.onnx", route=route, skip_inference=True, **outputs)
    assert Path("model.plan").stat().st_size > 1000
    graph = onnx.load("built.onnx").graph
    assert onnx.TensorProto.BFLOAT16 in {weight.data_type for weight in graph.initializer}

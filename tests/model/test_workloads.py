from pathlib import Path

import numpy as np
import pytest

from autotune.errors import TuneError
from autotune.flags.parse import parse_arguments
from autotune.model.tensors import load_inputs
from autotune.model.workload import ShapeRange
from autotune.tasks.setup import compute_references, load_model_workload
from devtools import graphs
from tests import cases

SHAPE_FLAGS = ("--minShapes=x:1x16", "--maxShapes=x:9x16")


def load_workload(*arguments):
    model_flags = (
        []
        if any(argument.startswith("--onnx") for argument in arguments)
        else ["--onnx=model.onnx"]
    )
    return load_model_workload(parse_arguments([*model_flags, *arguments], Path.cwd()), Path.cwd())


def write_references(*flags):
    config = parse_arguments(["--onnx=model.onnx", *flags], Path.cwd())
    return compute_references(load_workload(*flags), config, Path("references"), 1)


def test_raw_npy_and_npz_files_give_the_same_request():
    graphs.save_linear_model()
    x = np.random.default_rng(0).normal(size=(4, 16))
    x.astype(np.float32).tofile("x.bin")
    np.save("x.npy", np.asfortranarray(x))
    np.savez_compressed("x.npz", x=x.astype(">f8"))
    for files in ("x:x.bin", "'x':x.npy", "x.npy", "x.npz", "x:x.npz", "*:x.bin"):
        workload = load_workload(f"--loadInputs={files}")
        loaded = load_inputs(workload.requests[0], workload.signature)["x"]
        assert loaded.tobytes() == x.astype(np.float32).tobytes()
        assert loaded.flags.c_contiguous


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": np.zeros((4, 16))}, "holds X, but the model's inputs are x"),
        ({}, "lacks the input x"),
        ({"x": np.zeros((4, 15))}, "shape 4x16, but it has 4x15"),
        ({"x": np.full((4, 16), 1e300)}, "must be float32, but it is float64"),
        ({"x": np.zeros((4, 16), object)}, "not a file of numeric arrays"),
    ],
)
def test_a_bad_request_is_refused_with_both_values(arrays, message):
    graphs.save_linear_model()
    np.savez("x.npz", **arrays)
    with pytest.raises(TuneError, match=message):
        load_workload("--loadInputs=x.npz")


def test_a_raw_file_of_double_size_is_refused():
    graphs.save_linear_model()
    np.zeros((4, 16)).tofile("x.bin")
    with pytest.raises(TuneError, match=r"512 bytes.*needs 256"):
        load_workload("--loadInputs=x:x.bin")


def test_a_lossy_cast_is_refused():
    arguments = cases.write_case("mixed_dtypes", Path())
    np.savez("inputs.npz", **{**np.load("inputs.npz"), "pixels": np.full((4, 16), 256)})
    with pytest.raises(TuneError, match="pixels must be uint8"):
        load_workload(*arguments)


@pytest.mark.parametrize("content", [b"", b"not a model", None])
def test_a_broken_model_is_refused(content):
    if content is not None:
        Path("model.onnx").write_bytes(content)
    with pytest.raises(TuneError, match="ONNX model"):
        load_workload()


def test_requests_choose_the_optimum_and_the_weights_but_not_the_range():
    graphs.save_linear_model("N")
    graphs.save_requests([(2, 16), (5, 16), (5, 16), (5, 16)])
    with pytest.raises(TuneError, match="--minShapes=x:2x16 --maxShapes=x:5x16"):
        load_workload("--loadInputs=samples")
    with pytest.raises(TuneError, match="outside the profile's range"):
        load_workload("--loadInputs=samples", "--shapes=x:5x16")
    workload = load_workload("--loadInputs=samples", *SHAPE_FLAGS)
    assert workload.profiles == ({"x": ShapeRange((1, 16), (5, 16), (9, 16))},)
    assert [(t.label, t.weight) for t in workload.weighted_shapes] == [
        ("x:5x16", 0.75),
        ("x:2x16", 0.25),
    ]
    assert [load_inputs(r, workload.signature)["x"].shape[0] for r in workload.requests] == [
        2,
        5,
        5,
        5,
        1,
        9,
    ]
    assert [profile["x"].min[0] for profile in workload.get_profiles_with_hot_shapes()] == [1, 5, 2]


def test_copies_of_one_request_count_once():
    graphs.save_linear_model()
    first = graphs.save_requests([(4, 16)]) / "0.npz"
    for name in ("1", "2", "3", "._4"):
        first.with_stem(name).write_bytes(first.read_bytes())
    workload = load_workload("--loadInputs=samples")
    assert (len(workload.requests), workload.distinct_user_request_count) == (4, 1)


def test_synthetic_inputs_are_valid_and_follow_the_seed():
    arguments = cases.write_case("gather_two_rows", Path())
    inputs_by_run = []
    for seed in (0, 0, 1):
        workload = load_workload(*arguments, f"--seed={seed}")
        inputs_by_run.append(load_inputs(workload.requests[0], workload.signature))
        assert set(inputs_by_run[-1]["token_type_ids"].ravel()) == {0, 1}
        assert inputs_by_run[-1]["attention_mask"].any(axis=1).all()
    ids = [inputs["token_type_ids"].tolist() for inputs in inputs_by_run]
    assert ids[0] == ids[1] != ids[2]


def test_a_change_to_external_weights_alone_is_detected():
    arguments = cases.write_case("external_data", Path("elsewhere"))
    before, weights = load_workload(*arguments).digests["model"], Path("elsewhere/weights.bin")
    weights.write_bytes(weights.read_bytes()[::-1])
    assert load_workload(*arguments).digests["model"] != before
    weights.write_bytes(b"")
    with pytest.raises(TuneError, match="cut short"):
        load_workload(*arguments)


def test_a_reference_of_the_wrong_shape_is_refused():
    graphs.save_linear_model()
    graphs.save_requests([(4, 16)])
    graphs.save_requests([(8, 4)], "expected", "y")
    with pytest.raises(TuneError, match="is 8x4 float64, but the output is 4x8"):
        write_references("--loadInputs=samples", "--loadRefOutputs=expected")


def test_a_plugin_leaves_the_reference_to_the_default_engine():
    graphs.save_model("(float[2] x) => (float[2] y)", "y = custom.Plugin(x)")
    assert "Plugin" in write_references()

import re
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from scipy.special import softmax

from autotune.accuracy import metrics
from autotune.accuracy.checker import AccuracyChecker
from autotune.accuracy.references import RawReference, write_references
from autotune.config import AccuracyConfig
from autotune.errors import TuneError
from autotune.flags.parse import parse_arguments
from autotune.tasks.setup import load_model_workload
from devtools import graphs
from tests.accuracy.support import (
    X,
    check_change,
    create_check,
    make_metric_flags,
    round_outputs,
    set_element,
)

METRICS = ["l0", "l1", "l2", "lInf", "cos"]


def test_rounding_passes_and_a_real_error_fails():
    assert not check_change(round_outputs).failure
    assert (
        "y has a relative error of 0.05"
        in check_change(lambda outputs: {"y": outputs["y"] * 1.05}).failure
    )


@pytest.mark.parametrize("flags", [(), *map(make_metric_flags, METRICS)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_and_infinity_fail_under_every_metric(flags, value):
    assert "NaN or infinity" in check_change(set_element((0, 0), value), X, *flags).failure


def test_a_wrong_shape_or_a_missing_output_fails():
    assert "shape 50x8, not 8x50" in check_change(lambda outputs: {"y": outputs["y"].T}).failure
    assert "missing" in check_change(lambda _: {}).failure


def test_one_wrong_element_fails_among_a_million():
    x = np.ones((1000, 1000), np.float32)
    assert check_change(set_element((3, 4), 0.5), x).failure


@pytest.mark.parametrize("transposed", [False, True])
def test_small_scores_are_not_hidden_by_large_coordinates(transposed):
    x = np.random.default_rng(0).uniform(0, 1, (100, 8)).astype(np.float32)
    x[:, :4] *= 640
    wrong = x + np.where(np.arange(8) >= 4, 0.05, 0).astype(np.float32)
    x, wrong = (x.T.copy(), wrong.T) if transposed else (x, wrong)
    assert check_change(lambda _: {"y": wrong}, x).failure
    assert not check_change(round_outputs, x).failure


def test_masked_logits_hide_no_error():
    x = np.where(X > 1, -1e9, X).astype(np.float32)
    assert check_change(lambda _: {"y": np.where(X > 1, x, x * 1.1)}, x).failure


@pytest.mark.parametrize(
    ("kind", "number"), [("int64", 7), ("bool", 9), ("uint8", 2), ("bfloat16", 16)]
)
def test_every_type_is_compared(kind, number):
    keywords = {"body": f"y = Cast<to={number}>(x)", "outputs": f"{kind}[?,?] y"}
    assert not check_change(lambda outputs: outputs, np.abs(X) + 1, **keywords).failure
    zero = ml_dtypes.bfloat16(0) if kind == "bfloat16" else 0
    assert check_change(set_element((0, 0), zero), np.abs(X) + 1, **keywords).failure


@pytest.mark.parametrize("flags", [(), make_metric_flags("cos")])
def test_equal_zeros_match(flags):
    assert check_change(lambda outputs: outputs, 0 * X, *flags).losses == {"y": 0}
    assert check_change(lambda outputs: {"y": outputs["y"] + 0.01}, 0 * X, *flags).failure


def test_the_worst_request_is_recorded_and_held_out_requests_do_not_affect_the_excess():
    graphs.save_requests([X.shape] * 5)
    flags = ("--loadInputs=samples", "--outputTolerance=y:0.1")
    factors = iter([1, 1.04, 1, 1.5, 1])
    result = check_change(lambda outputs: {"y": outputs["y"] * next(factors)}, X, *flags)
    assert result.losses["y"] == pytest.approx(0.5, rel=0.05)
    assert "3.npz" in result.failure
    assert result.excess == pytest.approx(0.4, rel=0.05)


def test_the_min_and_max_shapes_affect_the_excess():
    shape_flags = ("--minShapes=x:1x50", "--maxShapes=x:8x50", "--outputTolerance=y:0.01")
    result = check_change(
        lambda outputs: {"y": outputs["y"] * (1.02 if len(outputs["y"]) == 1 else 1)},
        X,
        *shape_flags,
        shape="N,50",
    )
    assert "min shapes" in result.failure
    assert result.excess == pytest.approx(2, rel=0.1)


def test_the_users_metric_covers_only_the_outputs_with_references():
    X.tofile("y.bin")
    flags = ("--loadInputs=x.npz", "--loadRefOutputs=y:y.bin", *make_metric_flags("lInf", 9))
    keywords = {"body": "y = Identity(x) z = Neg(x)", "outputs": "float[?,?] y, float[?,?] z"}
    assert not check_change(set_element((0, 0), 5), X, *flags, **keywords).failure
    assert check_change(set_element((0, 0), 5, "z"), X, *flags, **keywords).failure


def test_a_tolerance_or_a_function_replaces_the_default():
    Path("mine.py").write_text(
        "def loss(actual, expected): return abs(actual['y'] - expected['y']).max()"
    )

    def scale_outputs(outputs):
        return {"y": outputs["y"] * 1.05}

    assert not check_change(scale_outputs, X, "--outputTolerance=y:0.1").failure
    assert not check_change(
        scale_outputs, X, "--accuracyFunction=mine:loss", "--accuracyThreshold=1"
    ).failure
    assert check_change(
        scale_outputs, X, "--accuracyFunction=mine:loss", "--accuracyThreshold=0.01"
    ).failure
    with pytest.raises(TuneError, match="names z"):
        check_change(scale_outputs, X, "--outputTolerance=z:1")


def test_the_metrics_are_trtexecs():
    actual, reference = np.array([1.0, 2, 0]), np.array([1.0, 0, 1])
    losses = [metrics.compute_loss(actual, reference, AccuracyConfig(name)) for name in METRICS]
    assert losses == pytest.approx([2 / 3, 1, 5 / 3, 2, 1 - 1 / 10**0.5])


@pytest.mark.parametrize(
    ("sampling", "odds"),
    [
        ({}, [8, 4, 2, 1]),
        ({"temperature": 0.5}, [64, 16, 4, 1]),
        ({"top_k": 2}, [8, 4, 0, 0]),
        ({"top_p": 0.85}, [8, 4, 2, 0]),
        ({"min_p": 0.4}, [8, 4, 0, 0]),
    ],
)
def test_sampling_shapes_the_next_tokens_distribution(sampling, odds):
    actual = metrics.compute_distribution(np.log([8.0, 4, 2, 1]), AccuracyConfig(**sampling))
    assert actual == pytest.approx(np.divide(odds, sum(odds)))


def test_next_token_ignores_a_shift_and_reports_agreement():
    result = check_change(
        lambda outputs: {"y": outputs["y"] + 3}, X, *make_metric_flags("nextToken", 0.01)
    )
    assert (result.failure, result.extras) == ("", {"y top-1 agreement": 1})
    assert check_change(
        lambda outputs: {"y": outputs["y"] * 2}, X, *make_metric_flags("nextToken", 0.01)
    ).failure


def test_a_failure_names_the_metric_value_limit_request_and_element():
    result = check_change(set_element((3, 4), 100))
    assert re.fullmatch(
        rf"y has a relative error of {result.losses['y']:.3g}, which is \S+ times its rounding "
        rf"noise, and the limit is 8 \(on x.npz; element \[3, 4\] is 100, expected {X[3, 4]:.7g}\)",
        result.failure,
    )
    failure = check_change(set_element((3, 4), 100), X, *make_metric_flags("lInf")).failure
    assert failure.startswith(f"y has a lInf loss of {100 - X[3, 4]:.3g}, and the limit is 0.5")
    assert "element [3, 4] is 100" in failure


@pytest.mark.parametrize("flags", [(), ("--outputTolerance=z:0.2",), make_metric_flags("l1", 1e-4)])
@pytest.mark.parametrize("change", [lambda y: y * 1.004, lambda y: np.where(y > 2.5, 0, y)])
def test_the_suggested_flags_accept_the_engine(flags, change):
    def change_outputs(outputs):
        return {"y": change(outputs["y"]), "z": outputs["z"] * (1.1 if "z:" in str(flags) else 1)}

    model = {"body": "y = Identity(x) z = Neg(x)", "outputs": "float[?,?] y, float[?,?] z"}
    rejected = check_change(change_outputs, X, *flags, **model)
    assert rejected.failure
    merged = {flag.partition("=")[0]: flag for flag in (*flags, *rejected.accepting_flags)}
    assert not check_change(change_outputs, X, *merged.values(), **model).failure


def test_no_flag_is_suggested_for_nan():
    assert check_change(set_element((0, 0), np.nan)).accepting_flags == ()


def test_the_limit_follows_the_noise_of_the_model():
    """Rounding x + 32 costs as much as 0.3 % of x, which is a defect where nothing is added."""
    noise = np.random.default_rng(1).normal(0, 0.003, X.shape).astype(np.float32)

    def add_noise(outputs):
        return {"y": outputs["y"] + noise}

    assert "times its rounding noise" in check_change(add_noise).failure
    assert not check_change(add_noise, body="h = Add(x, c) y = Sub(h, c)", c=32.0).failure


def test_noise_that_destroys_the_output_is_not_accepted():
    def compute_in_fp16(_):
        return {"y": np.float32(np.float16(X + 2000) - 2000)}

    failure = check_change(compute_in_fp16, body="h = Add(x, c) y = Sub(h, c)", c=2000.0).failure
    assert "mean relative error" in failure


def test_a_bf16_engine_is_held_to_the_noise_of_bf16():
    graphs.save_model("(float[8,50] x) => (float[8,50] y)", "y = Identity(x)")
    graphs.save_requests([X.shape] * 4)
    check = create_check("--loadInputs=samples")
    round_to_bf16 = partial(round_outputs, dtype=ml_dtypes.bfloat16)
    assert check(round_to_bf16).failure
    assert not check(round_to_bf16, noise_factor=8).failure
    assert check(lambda outputs: {"y": outputs["y"] * 1.02}, noise_factor=8).failure


@pytest.mark.parametrize("request_count", [1, 4])
@pytest.mark.parametrize("seed", range(5))
def test_values_that_are_small_by_chance_are_no_field(request_count, seed):
    rng = np.random.default_rng(seed)
    weight = rng.normal(size=(16, 1000))
    graphs.save_model("(float[1,16] x) => (float[1,1000] y)", "y = MatMul(x, w)", w=weight)
    graphs.save_requests([(1, 16)] * request_count)
    noise = rng.normal(0, 2e-3, (1, 1000)).astype(np.float32)
    assert not create_check("--loadInputs=samples")(
        lambda outputs: {"y": outputs["y"] + noise}
    ).failure


@pytest.mark.parametrize("mask_value", [-100, -1e4, -65504, -1e9, -3e38, -np.inf])
@pytest.mark.parametrize("masked_share", [0.05, 0.95])
@pytest.mark.parametrize(
    "flags", [(), ("--outputTolerance=y:0.02",), make_metric_flags("cos", 1e-3)]
)
def test_an_additive_mask_of_any_magnitude_hides_no_error(mask_value, masked_share, flags):
    rng = np.random.default_rng(2)
    mask = np.where(rng.random(X.shape) < masked_share, mask_value, 0).astype(np.float32)
    wrong = np.float32(X + rng.normal(0, 0.2, X.shape)) + mask
    model = {"body": "y = Add(x, mask)", "mask": mask}
    assert check_change(lambda _: {"y": wrong}, X, *flags, **model).failure
    assert check_change(lambda _: {"y": X}, X, *flags, **model).failure
    if abs(mask_value) <= 1e4:
        assert not check_change(round_outputs, X, *flags, **model).failure
    assert not check_change(lambda outputs: outputs, X, *flags, **model).failure


@pytest.mark.parametrize("name", ["l0", "l1", "l2"])
def test_masked_elements_do_not_dilute_a_mean(name):
    x = np.full((8, 50), -np.inf, np.float32)
    x[:, 0] = 0
    assert check_change(
        lambda outputs: {"y": outputs["y"] + 1}, x, *make_metric_flags(name)
    ).losses == {"y": 1}


@pytest.mark.parametrize(
    "offset",
    [np.float32(1013), np.float32(-1e6), np.linspace(1e5, 2e5, 50), np.tile([288, 101325], 25)],
    ids=["one", "negative", "each_column", "two_fields"],
)
@pytest.mark.parametrize("flags", [(), ("--outputTolerance=y:0.05",)])
def test_an_offset_does_not_hide_a_lost_signal(offset, flags):
    x, offset = np.tile(8 * X, (4, 1)), np.float32(offset)
    model = {"body": "y = Add(x, offset)", "offset": offset}
    assert check_change(lambda _: {"y": 0 * x + offset}, x, *flags, **model).failure
    assert not check_change(
        lambda outputs: {"y": np.nextafter(outputs["y"], 0)}, x, *flags, **model
    ).failure


@pytest.mark.parametrize("transposed", [False, True])
def test_ids_in_a_float_output_must_be_equal(transposed):
    x = np.stack([np.arange(4096, 4160), np.linspace(4000.1, 9000.1, 64)], int(not transposed))
    rounded = np.float32(np.float16(x))
    assert "hold integers" in check_change(lambda _: {"y": rounded}, np.float32(x)).failure
    exact_ids = np.where(x == np.rint(x), np.float32(x), rounded)
    assert not check_change(lambda _: {"y": exact_ids}, np.float32(x)).failure


def test_zeros_and_ones_of_a_saturated_output_are_not_ids():
    x = np.float32(X > 0)
    assert not check_change(lambda outputs: {"y": outputs["y"] + 1e-5}, x).failure


def test_a_nan_of_the_reference_is_expected_and_hides_nothing():
    x = np.where(X > 2, np.nan, X)
    assert not check_change(round_outputs, x).failure
    assert check_change(lambda outputs: {"y": outputs["y"] * 1.05}, x).failure


def test_an_error_on_most_requests_has_a_lower_limit_than_one_on_a_single_request():
    graphs.save_model("(float[8,50] x) => (float[8,50] y)", "y = Identity(x)")
    graphs.save_requests([X.shape] * 5)
    check = create_check("--loadInputs=samples")

    def scale_requests(*factors):
        remaining = iter(factors)
        return lambda outputs: {"y": outputs["y"] * next(remaining)}

    assert not check(scale_requests(1.0014, 1, 1, 1, 1)).failure
    assert "on the median request" in check(scale_requests(*[1.0014] * 5)).failure


def test_wide_softmax_does_not_dilute_an_error_in_its_few_large_values():
    """The rounding noise of each probability is 0.2 % of it."""
    graphs.save_model("(float[8,20,4000] x) => (float[8,20,4000] y)", "y = Softmax(x)")
    graphs.save_requests([(8, 20, 4000)] * 4)
    config = parse_arguments(["--onnx=model.onnx", "--loadInputs=samples"], Path.cwd())
    checker = AccuracyChecker(load_model_workload(config, Path.cwd()), config.accuracy, Path.cwd())
    rng = np.random.default_rng(0)
    y = np.float32(softmax(rng.normal(0, 8, (8, 20, 4000)), axis=-1))
    requests = [("request", RawReference({"y": y}, {"y": 0.002 * y}))] * 4
    references = write_references(Path("references"), "simulation", requests, False)

    def check_noise(deviation):
        actual = np.float32(y * rng.normal(1, deviation, y.shape))
        return checker.check_outputs(lambda _: {"y": actual}, references).failure

    assert not check_noise(0.004)
    assert "median request" in check_noise(0.02)

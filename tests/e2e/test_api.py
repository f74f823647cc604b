import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import autotune
from devtools import fake_trtexec, graphs
from devtools.fake_trtexec.cost_model import make_cost_model

CPU = {"backend": "cpu", "expression": "-cpu:optimization=[none|all]"}
REQUESTS = [{"x": np.random.default_rng(seed).normal(size=(4, 16))} for seed in range(4)]


def test_a_model_and_arrays_in_memory_tune_silently_and_resume(capfd):
    events, model = [], onnx.load(graphs.save_linear_model())
    first = autotune.tune(model, iter(REQUESTS), progress=events.append, max_builds=1, **CPU)
    assert first.winner["checked_on"]["real_requests"] == 4
    assert any(isinstance(event, autotune.Progress) and event.row for event in events)
    result = autotune.tune(model, REQUESTS, resume=True, max_builds=5, save_engine=Path("e"), **CPU)
    assert autotune.load().winner["engine_sha256"] == result.winner["engine_sha256"]
    assert result.table()["cpu:optimization"].sort().to_list() == ["all", "basic", "none"]
    assert capfd.readouterr() == ("", "")


def test_a_script_without_a_main_guard_can_pass_its_own_function():
    Path("script.py").write_text(f"""
import autotune
print("once")
for loss in (0.25, 2):
    try:
        result = autotune.tune("{graphs.save_linear_model()}", **{CPU},
            accuracy_function=lambda a, b: loss, accuracy_threshold=1)
        print(result.winner["accuracy_loss"])
    except autotune.TuneError as error:
        print(str(error)[:15])
""")
    assert (
        subprocess.check_output([sys.executable, "script.py"], text=True)
        == "once\n{'y': 0.25}\nNo route passed\n"
    )


def test_the_parent_loads_no_model_library():
    model_path = graphs.save_linear_model()
    code = f"import sys, autotune; autotune.tune('{model_path}', **{CPU}); print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "autotune.tuning.tuner" in module_names
    assert not {"onnx", "onnxruntime", "polars", "tensorrt_rtx", "cuda"} & set(module_names)


def test_bad_arguments_raise():
    with pytest.raises(autotune.TuneError, match="Did you mean --maxBuilds"):
        autotune.tune("m.onnx", max_build=3)
    with pytest.raises(autotune.TuneError, match="maps names to arrays"):
        autotune.tune(graphs.save_linear_model(), np.zeros((4, 16)), **CPU)


def test_one_route_runs_and_routes_are_listed():
    shapes = {"x": (3, 16)}
    run_result = autotune.run(
        graphs.save_linear_model("N"), route="-cpu:optimization=all", shapes=shapes, backend="cpu"
    )
    assert not run_result.failure and run_result.measurement.timing.ms > 0
    assert list(autotune.list_routes("-builder:tf32=[on|off]")) == [
        "-builder:tf32=on",
        "-builder:tf32=off",
    ]


def test_lossy_knobs_require_real_requests():
    def inspect_default_space(inputs, **flags):
        notes = []
        result = autotune.tune(
            graphs.save_linear_model(),
            inputs,
            backend="cpu",
            max_builds=1,
            progress=notes.append,
            **flags,
        )
        return "precision" in result.cache.header["tuning_expr"], "are left out" in str(notes)

    assert (
        inspect_default_space(REQUESTS[:3])
        == inspect_default_space(REQUESTS[:1] * 4)
        == (False, True)
    )
    assert (
        inspect_default_space(REQUESTS) == inspect_default_space(None, fp16=True) == (True, False)
    )


def test_a_variant_is_checked_against_the_original_and_saved():
    signature = "(float[4,16] x) => (float[4,8] y)"
    graphs.save_model(signature, "m = MatMul(x, w) y = Neg(m)", path="wrong.onnx", w=(16, 8))
    graphs.save_model(signature, "y = Gemm(x, w)", path="same.onnx", w=(16, 8))
    result = autotune.tune(
        graphs.save_linear_model(), backend="cpu", expression="-model:source=[wrong.onnx|same.onnx]"
    )
    assert {str(row.route): row.passed for row in result.rows} == {
        "-model:source=original": True,
        "-model:source=wrong.onnx": False,
        "-model:source=same.onnx": True,
    }
    autotune.tune(
        "model.onnx", backend="cpu", expression="-model:source=same.onnx", save_onnx="out.onnx"
    )
    assert onnx.load("out.onnx").graph.node[0].op_type == "Gemm"


def test_throughput_prefers_batches_and_a_limit_excludes_routes():
    flags = {
        "backend": "cpu",
        "min_shapes": "x:1x16",
        "opt_shapes": "x:1x16",
        "max_shapes": "x:64x16",
    }
    expression = "-runtime:batch=[32|128]"
    result = autotune.tune(
        graphs.save_linear_model("N"), expression=expression, objective="throughput", **flags
    )
    assert result.winner["with_loader"]["runtime"]["-runtime:batch"] == "32"
    assert result.winner["with_loader"]["speedup"] > 4
    assert (result.winner["speedup"], result.winner["builds"]) == (1, 1)
    assert sorted(row.status.value for row in result.rows) == ["ok", "ok", "over_limit"]
    with pytest.raises(autotune.TuneError, match="over --maxEngineSize"):
        autotune.tune("model.onnx", expression=expression, max_engine_size=10, **flags)


def test_verification_catches_a_slower_a_wrong_and_another_engine(use_fake_trtexec):
    trtexec_flag, model = use_fake_trtexec(make_cost_model({"-a=on": -0.2}))
    autotune.tune(
        args=[trtexec_flag, model, "--dumpRefit"], expression="-a=[on]", save_engine="e.plan"
    )
    trtexec = trtexec_flag.partition("=")[2]
    assert "Verified" in autotune.verify("e.plan", args=[f"--trtexec={trtexec}"])
    assert (
        Path("call_log.jsonl").read_text().count("--dumpRefit") == 1
    )  # The sweep's reports are not redone.
    path = Path("best_config.winner.json")
    original_text = path.read_text()
    path.write_text(original_text.replace('"speedup": 1.2', '"speedup": 1.5'))
    with pytest.raises(autotune.TuneError, match=r"Regression: .* ms"):
        autotune.verify("e.plan", trtexec=trtexec)
    onnx.save(
        onnx.parser.parse_model(fake_trtexec.IDENTITY_MODEL.replace("Identity(", "Neg(")),
        "identity.onnx",
    )
    with pytest.raises(autotune.TuneError, match="not checked against the model"):
        autotune.verify("e.plan", trtexec=trtexec)
    Path("e.plan").write_text("another")
    with pytest.raises(autotune.TuneError, match="is not the winner"):
        autotune.verify("e.plan", trtexec=trtexec)

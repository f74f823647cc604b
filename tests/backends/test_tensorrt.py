"""Real TensorRT builds. TensorRT-RTX needs no GPU for them."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import autotune
from autotune.backends.tensorrt.build import apply_settings
from autotune.errors import RouteError, TuneError
from autotune.runtime import editions
from autotune.runtime.layout import Layout
from devtools import graphs
from devtools.commands import has_gpu, run_command
from tests import cases


def build_engine(*flags):
    run_command(*flags, "--skipInference", "--saveEngine=e.plan")
    return Path("e.plan").read_bytes()


@pytest.mark.parametrize("name", [name for name in cases.NAMES if "nonzero" not in name])
def test_a_case_builds_in_fp16(name):
    assert (
        len(build_engine(*cases.write_case_with_shapes(name), "--fp16", "--saveOnnx=low.onnx"))
        > 1000
    )
    onnx.checker.check_model("low.onnx", full_check=True)


@pytest.mark.parametrize(
    "flags",
    [
        "--inputIOFormats=hwc",
        "--markDebug=conv",
        "--profilingVerbosity=detailed",
        "--profile=1 --optShapes=x:1x3x8x8",
        "--setBuildRoute=-builder:hot_shapes=on",
    ],
)
def test_a_build_flag_reaches_the_engine(flags):
    model = [
        *cases.write_case("dynamic_no_shapes", Path()),
        "--minShapes=x:1x3x8x8",
        "--maxShapes=x:2x3x16x16",
    ]
    assert build_engine(*model, *flags.split()) != build_engine(*model)


def test_a_model_that_cannot_be_parsed_names_its_node():
    graphs.save_model("(float[2] x) => (float[2] y)", "[mystery] y = custom.Unknown(x)")
    assert "mystery" in run_command("--onnx=model.onnx", "--skipInference", exit_code=1).stderr


@pytest.mark.parametrize("flag", ["--safe", "--sparsity=force", "--useDLACore=0"])
def test_a_flag_that_is_unsupported_points_to_trtexec(flag):
    assert (
        "--trtexec"
        in run_command(
            f"--onnx={graphs.save_linear_model()}", "--skipInference", flag, exit_code=1
        ).stderr
    )


def test_a_setting_that_tensorrt_rejects_is_not_ignored():
    arguments = (
        f"--onnx={graphs.save_linear_model()}",
        "--skipInference",
        "--memPoolSize=dlaSRAM:1",
    )
    assert "rejected a setting" in run_command(*arguments, exit_code=1).stderr
    assert (
        "ignores"
        in run_command(*arguments[:2], "--hardwareCompatibilityLevel=ampere+", exit_code=1).stderr
    )
    assert build_engine(*arguments[:1], "--excludeLeanRuntime", "--versionCompatible")


def test_the_plans_version_is_printed():
    build_engine(f"--onnx={graphs.save_linear_model()}")
    assert "TensorRT version 1" in run_command("--loadEngine=e.plan", "--getPlanVersionOnly").stdout


def test_without_a_gpu_a_sweep_says_so_and_the_demo_uses_the_cpu():
    if has_gpu():
        pytest.skip("this machine has a GPU")
    assert (
        "There is no GPU" in run_command(f"--onnx={graphs.save_linear_model()}", exit_code=1).stderr
    )
    assert "PROBLEM" in run_command("--doctor", exit_code=1).stdout
    assert "The demo runs on the CPU" in run_command("--demo").stderr
    assert Path("trt-autotune-demo/model.plan").exists()


@pytest.mark.parametrize(("python_version", "is_named"), [((3, 14, 2), False), ((3, 15, 0), True)])
def test_the_install_hint_names_a_python_version_that_tensorrt_supports(
    monkeypatch, python_version, is_named
):
    monkeypatch.setattr(editions, "find_spec", lambda _: None)
    monkeypatch.setattr(editions, "sys", SimpleNamespace(version_info=python_version))
    with pytest.raises(TuneError, match="pip install") as error:
        editions.find_installed_module(None)
    assert ("use 3.14" in str(error.value)) == is_named


def test_only_compiler_knobs_go_to_build_route_and_a_silent_rejection_is_an_error():
    """As documented, the setter raises nothing, and a rejected route stays empty."""
    config = SimpleNamespace(build_route="")
    apply_settings(None, config, {"-kgen:tiling": "1", "-builder:max_aux_streams": "2", "-a": "on"})
    assert vars(config) == {"build_route": "-kgen:tiling=1 -a=on", "max_aux_streams": 2}
    ReadOnlyConfig = type("Config", (), {"build_route": property(lambda _: "", lambda *_: None)})
    with pytest.raises(RouteError, match="rejected"):
        apply_settings(None, ReadOnlyConfig(), {"-a": "on"})


@pytest.mark.gpu
def test_a_real_compiler_knob_is_swept():
    project_prefixes = ("-model:", "-builder:", "-runtime:")
    knobs = [
        knob
        for knob in autotune.list_knobs()
        if not knob["option"].startswith(project_prefixes) and "[on|off]" in knob["allowed_values"]
    ]
    if not knobs:
        pytest.skip("needs data-centre TensorRT 11.1 or later")
    result = autotune.tune(graphs.save_linear_model(), expression=knobs[0]["allowed_values"])
    assert [row.passed for row in result.rows] == [True, True]


def test_a_vectorised_layout_round_trips():
    x = np.arange(2 * 3 * 2 * 2, dtype=np.float32).reshape(2, 3, 2, 2)
    chw2 = Layout(x.dtype, x.shape, (8, 4, 2, 1), 1, 2)
    padded = np.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)])
    assert (
        chw2.pack_array(x).tolist()
        == padded.reshape(2, 2, 2, 2, 2).transpose(0, 1, 3, 4, 2).ravel().tolist()
    )
    hwc = Layout(x.dtype, x.shape, (12, 1, 6, 3))
    assert hwc.pack_array(x).tolist() == x.transpose(0, 2, 3, 1).ravel().tolist()
    assert (chw2.unpack_array(chw2.pack_array(x)) == x).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        "--includeDataTransfers --infStreams=2 --threads --noSpinWait",
        "--includeDataTransfers --exposeDMA --useManagedMemory --noCudaGraph --idleTime=1 "
        "--sleepTime=1",
        "--inputIOFormats=hwc --outputIOFormats=hwc --allocationStrategy=profile "
        "--persistentCacheRatio=0.1",
        "--allocationStrategy=runtime --warmUp=20 --duration=0.1 --iterations=5 --avgRuns=100",
        "--stripAllWeights --refitFromOnnx=model.onnx --timeRefit --dumpRefit --timeDeserialize",
        "--allowWeightStreaming --weightStreamingBudget=50% --tempdir=. "
        "--tempfileControls=in_memory:allow",
        "--memPoolSize=workspace:64 --maxAuxStreams=2 --builderOptimizationLevel=4 --refit "
        "--sparsity=enable --timingCacheFile=t.cache --directIO --tacticSources=-JIT_CONVOLUTIONS "
        "--tilingOptimizationLevel=1 --l2LimitForTiling=1024 --avgTiming=2 --maxTactics=4",
        "--noBuilderCache --noCompilationCache "
        "--monitorMemory --profilingVerbosity=detailed --percentile=50 --saveOnnx=saved.onnx",
        "--profile=1 --optShapes=x:1x3x8x8 --useProfile=1 --dumpOutput "
        "--dumpRawBindingsToFile --noTF32",
    ],
)
def test_an_engine_runs_and_passes_under_the_inference_flags(flags):
    model = [
        *cases.write_case("dynamic_no_shapes", Path()),
        "--minShapes=x:1x3x8x8",
        "--maxShapes=x:2x3x16x16",
    ]
    process = run_command(*model, "--setBuildRoute=", *flags.split())
    assert "GPU Compute Time" in process.stdout and "Accuracy loss of y" in process.stdout


@pytest.mark.gpu
def test_a_loaded_engine_is_checked_against_the_users_files_and_reported_on():
    build_engine(
        f"--onnx={graphs.save_linear_model('N')}", "--minShapes=x:1x16", "--optShapes=x:4x16"
    )
    np.zeros((4, 16), np.float32).tofile("x.bin")
    np.ones((4, 8), np.float32).tofile("y.bin")
    exports = [
        f"--export{name}={name}.json" for name in ("Times", "Profile", "LayerInfo", "Output")
    ]
    process = run_command(
        "--loadEngine=e.plan", "--dumpOptimizationProfile", "--dumpLayerInfo", *exports
    )
    assert "opt=4x16" in process.stdout
    assert json.loads(Path("Profile.json").read_text())[1]["averageMs"] > 0
    assert json.loads(Path("LayerInfo.json").read_text())["Layers"]
    assert (
        "rejected"
        in run_command(
            "--loadEngine=e.plan", "--loadInputs=x:x.bin", "--loadRefOutputs=y:y.bin", exit_code=1
        ).stderr
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "shapes"), [(4, {}), ("N", {"min_shapes": "x:1x16"})])
def test_an_engine_is_timed_in_a_cuda_graph(batch, shapes):
    measurement, failure = autotune.run(
        graphs.save_linear_model(batch), max_shapes="x:4x16", **shapes
    )
    assert not failure and not measurement.lacks_graph


@pytest.mark.gpu
def test_hot_shapes_batches_and_streams_are_tuned():
    graphs.save_requests([(2, 16), (2, 16), (5, 16)])
    arguments = (
        f"--onnx={graphs.save_linear_model('N')}",
        "--loadInputs=samples",
        "--minShapes=x:1x16",
        "--maxShapes=x:64x16",
    )
    result = autotune.tune(args=arguments, expression="-builder:hot_shapes=on")
    assert result.winner["profile_of_shape"] == {"x:2x16": 1, "x:5x16": 2}
    expression = "-runtime:batch=[1|64] -runtime:streams=[1|2]"
    result = autotune.tune(
        args=arguments, expression=expression, search="full", objective="throughput"
    )
    assert result.winner["with_loader"]["runtime"]["-runtime:batch"] == "64"
    assert (result.winner["speedup"], result.winner["builds"]) == (1, 1)

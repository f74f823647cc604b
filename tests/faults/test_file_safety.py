"""Writing an output must not destroy an input, a user's edit or a file's attributes."""

import os
import stat
from pathlib import Path

import onnx
import pytest

import autotune
from tests.faults import support

SAVE_FLAGS = [pytest.param("--saveEngine", id="control"), "--saveOnnx"]


def save_output(flag):
    support.save_linear_model()
    return support.run_on_cpu("--setBuildRoute=", f"{flag}=output")


@pytest.mark.parametrize(
    ("flag", "path"),
    [
        ("--saveEngine", "weights.data"),
        ("--saveOnnx", "variant.onnx"),
        ("--saveEngine", "samples/0.npz"),
    ],
)
def test_output_does_not_overwrite_an_indirect_input(flag, path):
    support.save_linear_model()
    support.save_linear_model("variant.onnx", seed=1)
    model = onnx.load("model.onnx")
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights.data")
    support.save_requests(x=(4, 64))
    flags = ["--loadInputs=samples", "--tuneBuildRoutes=-model:source=[original|variant.onnx]"]
    support.assert_file_preserved(path, *flags, f"{flag}={path}")


@pytest.mark.parametrize("flag", SAVE_FLAGS)
def test_output_preserves_file_mode(flag):
    Path("output").touch()
    Path("output").chmod(0o700)  # No umask gives this mode to a new file.
    support.assert_success(save_output(flag))
    assert stat.filemode(Path("output").stat().st_mode) == "-rwx------"


@pytest.mark.parametrize("flag", SAVE_FLAGS)
def test_output_is_written_through_a_symlink(flag):
    Path("target").touch()
    Path("output").symlink_to("target")
    support.assert_success(save_output(flag))
    assert Path("output").is_symlink(), "the symlink is replaced by a regular file"
    support.assert_engine_matches("target", "model.onnx")


def test_save_onnx_does_not_replace_a_special_file():
    os.mkfifo("output")
    # An open reader prevents a write from blocking. The model fits in the pipe buffer.
    with os.fdopen(os.open("output", os.O_RDONLY | os.O_NONBLOCK)):
        support.is_refusal(save_output("--saveOnnx"))
    assert Path("output").is_fifo(), "the FIFO is replaced by a regular file"


def test_triton_export_preserves_an_edited_config():
    edit = "version_policy { specific { versions: [1] } }"
    Path("models/identity/1").mkdir(parents=True)
    Path("models/identity/1/model.plan").write_text("served engine")
    Path("models/identity/config.pbtxt").write_text(edit)
    flags = [*support.create_fake_trtexec(), "--tuneBuildRoutes=-a=[on|off]"]
    process = support.run_command(*flags, "--exportTriton=models/identity")
    assert not support.is_refusal(process) or "config.pbtxt" in process.stdout, process.stdout
    support.assert_text_preserved("version_policy")


@pytest.mark.parametrize(
    "flag",
    [
        "--saveEngine=best_config.winner.json",
        "--saveEngine=best_config.state/baseline.json",
        "--report=metric.py",
        "--exportTimes=production.plan",
        "--tuningCacheFile=samples/0.npz",
    ],
)
def test_output_does_not_overwrite_a_file_of_the_job(flag):
    support.save_linear_model()
    support.save_requests(x=(4, 64))
    Path("metric.py").write_text("def compute(actual, expected): return 0")
    flags = [support.SWEEP, "--loadInputs=samples", "--accuracyFunction=metric:compute"]
    flags.append("--accuracyThreshold=1")
    support.require_success(support.run_on_cpu(*flags, "--saveEngine=production.plan"))
    flags.append("--baselineEngine=production.plan")
    support.assert_file_preserved(flag.partition("=")[2], *flags, flag)


def test_reading_a_sweep_does_not_overwrite_its_files():
    support.save_linear_model()
    onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="weights")
    support.save_requests(x=(4, 64))
    flags = [support.SWEEP, "--loadInputs=samples", "--saveEngine=model.plan"]
    support.require_success(support.run_on_cpu(*flags))
    for path in ("model.onnx", "weights", "samples/1.npz", "model.plan", "best_config.winner.json"):
        support.assert_file_preserved(path, f"--report={path}", runner=support.run_command)
        with pytest.raises(autotune.TuneError, match="would overwrite"):
            autotune.load().report(path)


def test_raw_dump_does_not_overwrite_a_reference():
    support.save_linear_model()
    support.save_requests(1, x=(4, 64))
    support.make_random(4, 64).tofile(reference := "y.output.4.64.fp32.raw")
    flags = ["--setBuildRoute=", "--loadInputs=samples/0.npz", f"--loadRefOutputs=y:{reference}"]
    support.assert_file_preserved(reference, *flags, "--dumpRawBindingsToFile")


def test_external_weights_of_a_saved_model_get_its_mode():
    support.save_linear_model()
    onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="weights")
    Path("output").touch(0o600)
    support.assert_success(support.run_on_cpu("--setBuildRoute=", "--saveOnnx=output"))
    [weights] = Path().glob("output.*.data")
    assert stat.filemode(weights.stat().st_mode) == "-rw-------"


def test_triton_export_keeps_edits_until_the_tuned_settings_change():
    flags = [*support.create_fake_trtexec(), "--tuneBuildRoutes=-a=[on]", "--exportTriton=served"]
    support.require_success(support.run_command(*flags))
    config = Path("served/config.pbtxt")
    config.write_text(edited := config.read_text() + "version_policy { all {} }\n")
    support.assert_success(support.run_command("--exportTriton=served"))
    assert config.read_text() == edited and Path("served/2/model.plan").exists()
    assert "config.pbtxt.new" in support.run_command(*flags, "--infStreams=2").stdout
    assert config.read_text() == edited and not Path("served/3").exists()

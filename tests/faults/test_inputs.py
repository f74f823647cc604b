"""Valid inputs must be accepted, and an error must name its cause."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from autotune.errors import TuneError
from autotune.flags.parse import parse_arguments
from tests.faults import support
from tests.faults.support import make_random

PRINT_PEAK_MEMORY = """import resource, subprocess, sys
assert subprocess.run(sys.argv[1:], capture_output=True).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)"""


def load_inputs(value):
    support.save_linear_model()
    return support.run_on_cpu("--maxBuilds=1", f"--loadInputs={value}")


def measure_refusal_memory_mib(size_mib):
    """Return the peak RSS for a request of the wrong shape that decompresses to `size_mib`."""
    header = {"descr": "<f8", "fortran_order": False, "shape": (size_mib << 17,)}
    archive = zipfile.ZipFile("request.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
        member.writelines(bytes(1 << 20) for _ in range(size_mib))
    command = [*support.COMMAND, *support.CPU_FLAGS, "--loadInputs=request.npz"]
    return int(subprocess.check_output([sys.executable, "-c", PRINT_PEAK_MEMORY, *command]))


def test_requests_in_a_subdirectory_are_loaded_or_reported():
    support.save_requests(1, x=(4, 64))
    support.save_requests(3, "samples/nested", x=lambda seed: make_random(4, 64, seed=seed + 1))
    process = load_inputs("samples")
    if not re.search(r"\bnested\b|\bsub-?(director|folder)", process.stdout):
        support.assert_success(process)
        assert re.search(r"\b4 (of yours|real|requests)", process.stdout), "3 requests are ignored"


def test_working_directory_may_contain_a_comma(monkeypatch):
    Path("a,b").mkdir()
    monkeypatch.chdir("a,b")
    np.save("x.npy", make_random(4, 64))
    support.assert_success(load_inputs("x:x.npy"))


def test_request_directory_may_contain_a_colon():
    support.save_requests(1, "2020-01-01T12:00", x=(4, 64))
    support.assert_success(load_inputs("2020-01-01T12:00"))


def test_error_names_the_corrupt_request_file():
    np.savez_compressed("corrupt.npz", x=make_random(4, 64))
    content = bytearray(Path("corrupt.npz").read_bytes())
    content[30 + content[26] + content[28]] = 0xFF  # The first byte after the ZIP local header.
    Path("corrupt.npz").write_bytes(content)
    process = load_inputs("corrupt.npz")
    assert support.is_refusal(process) and "corrupt.npz" in process.stdout, process.stdout


def test_request_shape_is_validated_before_decompression():
    support.save_linear_model()
    assert measure_refusal_memory_mib(512) - measure_refusal_memory_mib(1) < 200


@pytest.mark.parametrize(
    ("flag", "expected_pattern"),
    [("--workspace=4096", "--memPoolSize"), ("--explicitBatch", r"\A(?!.*Unknown option)")],
    ids=["workspace", "explicit_batch"],
)
def test_trtexec_8_flag_is_accepted_or_explained(flag, expected_pattern):
    support.save_linear_model()
    process = support.build_route("", flag)
    if support.is_refusal(process):
        assert re.search(expected_pattern, process.stdout, re.DOTALL), process.stdout


def test_random_operator_is_supported_or_named():
    graph = """(float[4,16] x) => (float[4,16] y) {
        mean = MatMul(x, w)  noise = RandomNormalLike(mean)  y = Add(mean, noise) }"""
    support.save_model(graph, w=make_random(16, 16, scale=0.1))
    process = support.run_on_cpu("--maxBuilds=3")
    assert not support.is_refusal(process) or "RandomNormalLike" in process.stdout, process.stdout


def test_4_bit_output_is_supported_or_named():
    graph = "(float[4,4] x) => (int4[4,4] y) { y = Cast<to=22>(x) }"
    support.save_model(graph, opset=21, ir_version=10)
    process = support.run_on_cpu("--setBuildRoute=")
    assert not support.is_refusal(process) or "int4" in process.stdout.lower(), process.stdout


@pytest.mark.parametrize("directory", ["a,b", "12:00", "a:b,c:d", "it's, 1"])
def test_named_files_may_lie_in_any_directory_and_resume(directory):
    Path(directory).mkdir()
    np.save(f"{directory}/x.npy", make_random(4, 64))
    support.assert_success(load_inputs(f"x:{directory}/x.npy"))
    support.assert_success(support.run_command("--continue"))


def test_references_follow_the_subdirectories_of_the_requests():
    for directory in ("a", "b"):
        [request] = support.save_requests(1, f"samples/{directory}", x=(4, 64))
        Path("samples/expected", directory).mkdir(parents=True)
        np.savez(f"samples/expected/{directory}/0.npz", y=request["x"] @ make_random(64, 64))
    Path("samples/a/cycle").symlink_to("..")
    support.save_linear_model()
    flags = ["--maxBuilds=1", "--loadInputs=samples", "--loadRefOutputs=samples/expected"]
    process = support.run_on_cpu(*flags)
    support.assert_success(process)
    assert "2 of yours" in process.stdout


@pytest.mark.parametrize("flag", ["--loadInputs", "--loadRefOutputs"])
def test_array_of_a_huge_declared_size_is_refused_from_its_header(flag):
    graph = "(float[N,64] x) => (float[N,64] y) { y = Relu(x) }"
    support.save_model(graph)
    support.save_requests(1, x=(4, 64))
    name = "x" if flag == "--loadInputs" else "y"
    with zipfile.ZipFile("huge.npz", "w") as archive, archive.open(f"{name}.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 64)}
        np.lib.format.write_array_header_1_0(member, header)
    flags = {"--loadInputs": "samples/0.npz", flag: "huge.npz"}
    process = support.run_on_cpu("--shapes=x:4x64", *map("=".join, flags.items()))
    assert support.is_refusal(process) and f"{1 << 40}x64" in process.stdout, process.stdout


def test_trtexec_8_spellings_take_effect():
    flags = ["--onnx=m", "--workspace=64", "--buildOnly", "--explicitBatch", "--nvtxMode=verbose"]
    options = parse_arguments(flags, Path.cwd())
    assert options.skip_inference and options.build.profiling_verbosity == "detailed"
    assert options.presets == {"-builder:workspace": f"{64 << 20}B"}


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--maxBatch=8", "--maxShapes"),
        ("--minTiming=1", "--avgTiming"),
        ("--heuristic", "--builderOptimizationLevel"),
        ("--uff=model.uff", "--onnx"),
        ("--strictTypes", "keep_fp32"),
        ("--inputIOFormats=fp16:chw", "as in chw"),
        ("--tacticSources=-CUDNN", "without -CUDNN"),
        ("--preview=+fasterDynamicShapes0805", "no longer has"),
    ],
)
def test_retired_trtexec_8_flag_names_its_replacement(flag, advice):
    with pytest.raises(TuneError, match=advice):
        parse_arguments([flag], Path.cwd())

"""--doctor: what is installed, and how to get what is missing."""

from __future__ import annotations

from importlib.metadata import packages_distributions
from importlib.util import find_spec
from typing import NamedTuple

from autotune.backends import nvml
from autotune.config import TuneConfig
from autotune.errors import TuneError
from autotune.runtime.editions import EDITIONS, INSTALL
from autotune.tasks import setup as setup_tasks
from autotune.tuning.job import describe_toolchain, open_workers, run_required_task


class CheckResult(NamedTuple):
    subject: str
    text: str
    is_ok: bool = True


def check_installation(config: TuneConfig) -> list[CheckResult]:
    results = [_check_driver(), *_check_onnx_runtime(), *_check_tensorrt(config)]
    for module, edition in EDITIONS.items():
        if not find_spec(module):
            results.append(CheckResult("Not installed", f"{edition} ({INSTALL[module]})"))
    return results


def _check_driver() -> CheckResult:
    version = nvml.describe_driver().get("driver")
    advice = "not found. Install NVIDIA's driver; in a container, run it with --gpus all."
    return CheckResult("Driver", version or advice, is_ok=bool(version))


def _check_onnx_runtime() -> list[CheckResult]:
    distributions = sorted(set(packages_distributions().get("onnxruntime", [])))
    if len(distributions) > 1:
        command = f"pip uninstall -y {' '.join(distributions)} && pip install onnxruntime-gpu"
        text = f"two packages share its files. Run: {command}"
        return [CheckResult("ONNX Runtime", text, is_ok=False)]
    if not find_spec("onnxruntime"):
        text = "ONNX Runtime, so checks are slow (pip install onnxruntime)"
        return [CheckResult("Not installed", text)]
    return []


def _check_tensorrt(config: TuneConfig) -> list[CheckResult]:
    """Checks TensorRT, its compiler knobs and the GPU, and stops at the first failure."""
    results = []
    try:
        with open_workers(config, lambda _: None) as workers:
            toolchain = describe_toolchain(workers, config)
            results.append(CheckResult("TensorRT", f"{toolchain.edition} {toolchain.version}"))
            if toolchain.compiler_knobs:
                text = f"{len(toolchain.compiler_knobs)} (tuner {toolchain.tuner_version})"
            else:
                text = (
                    "none; they need data-centre TensorRT 11.1 or later: "
                    "pip install 'tensorrt>=11.1'"
                )
            results.append(CheckResult("Compiler knobs", text))
            _, hardware = run_required_task(
                workers, "use the GPU", setup_tasks.describe_hardware, config, workers.scratch
            )
            text = ", ".join(f"{name}: {value}" for name, value in hardware.items())
            results.append(CheckResult("GPU", text))
    except TuneError as error:
        subject = "GPU" if results else "TensorRT"
        results.append(CheckResult(subject, str(error).removesuffix(" See --doctor."), is_ok=False))
    return results

"""Builds and runs engines with NVIDIA's trtexec, and reads its raw outputs and timestamps."""

from __future__ import annotations

import json
import re
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from autotune.backends import nvml
from autotune.backends.base import Backend, GpuInterference, Runner, Toolchain
from autotune.benchmark.samples import TIMESTAMP_KEYS, InferenceTimestamps, SamplingConfig
from autotune.config import Phase
from autotune.errors import RouteError, Status, TuneError, classify_error, format_exit_status
from autotune.model.tensors import Tensors
from autotune.model.workload import Profile, ShapeRange, Signature, format_shape
from autotune.space.backend_knobs import TENSORRT_KNOBS_BY_NAME
from autotune.space.database import parse_database
from autotune.space.knobs import Stage, get_stage
from autotune.space.routes import Route

# trtexec accepts each of these flags once, so their values are joined.
_LIST_FLAGS = ("--tacticSources", "--memPoolSize")
_MAX_LOG_LINES = 10_000


class TrtexecBackend(Backend):
    sampling = SamplingConfig(
        sample_ms=0,
        min_rounds=1,
        max_rounds=1,
        final_rounds=15,
        repeat_run_count=8,
        has_own_warm_up=True,
    )

    def describe_toolchain(self) -> Toolchain:
        result = subprocess.run(
            [self._find_program(), "--helpBuildRoute"],
            capture_output=True,
            text=True,
            errors="replace",
        )
        banner = re.search(r"\[TensorRT(?:-RTX)? v([\d.]+)\]", result.stdout + result.stderr)
        if not banner:
            cause = (result.stderr.strip().splitlines() or ["stderr is empty"])[-1]
            raise TuneError(
                f"{self._find_program()} --helpBuildRoute printed no trtexec banner: {cause}"
            )
        has_knobs = "tuner_options" in result.stdout
        tuner_version, compiler_knobs = (
            parse_database(result.stdout) if has_knobs else ("unknown", ())
        )
        knob_names = tuple(name for name, knob in TENSORRT_KNOBS_BY_NAME.items() if knob.argument)
        return Toolchain("trtexec", banner[1], knob_names, compiler_knobs, tuner_version)

    def describe_hardware(self) -> dict[str, str]:
        return nvml.describe_hardware(self.device)

    def count_devices(self) -> int:
        return len(nvml.list_visible_devices()) or super().count_devices()

    def detect_interference(self) -> GpuInterference:
        visible_devices = nvml.list_visible_devices()
        return nvml.detect_interference(
            visible_devices[self.device] if self.device < len(visible_devices) else "none",
            workers_use_gpu=False,
        )

    def build_engine(
        self, model: Path, settings: Mapping[str, str], profiles: Sequence[Profile], engine: Path
    ) -> None:
        arguments = [f"--onnx={model}", f"--saveEngine={engine}", "--skipInference"]
        if route := Route.from_values(settings).select_stages(Stage.COMPILER):
            arguments.append(f"--setBuildRoute={route}")
        for index, profile in enumerate(profiles):
            arguments += [f"--profile={index}"] * (len(profiles) > 1)
            for bound in ShapeRange._fields:
                shapes = {
                    name: getattr(shape_range, bound) for name, shape_range in profile.items()
                }
                arguments.append(_format_shapes(f"{bound}Shapes", shapes))
        self.run_trtexec(
            [*arguments, *self.list_forwarded_arguments(Phase.BUILD, settings)], Status.BUILD_ERROR
        )
        if not engine.exists():
            raise RouteError(Status.BUILD_ERROR, "trtexec succeeded, but saved no engine")

    def load_engine(
        self,
        engine: Path,
        settings: Mapping[str, str],
        signature: Signature,
        use_shared_runtime_cache: bool,
    ) -> Runner:
        arguments = [f"--loadEngine={engine}", *self.list_forwarded_arguments(Phase.RUN, settings)]
        return _TrtexecRunner(self, arguments, signature)

    def list_forwarded_arguments(self, phase: Phase, settings: Mapping[str, str]) -> list[str]:
        """Returns the user's flags for `phase`, and the flags that express `settings`."""
        flags = self.config.backend_flags
        arguments = [flag.text for flag in flags if phase in flag.phases and flag.is_forwarded]
        stage = Stage.RUNTIME if phase is Phase.RUN else Stage.BUILDER
        for name, value in settings.items():
            if get_stage(name) is stage and (
                format_argument := TENSORRT_KNOBS_BY_NAME[name].argument
            ):
                is_forced = value == "on" and "--sparsity=force" in arguments and "sparse" in name
                arguments += [] if is_forced else [format_argument(value)]
        return _merge_arguments(filter(None, arguments))

    def run_trtexec(self, arguments: Sequence[str], failure_status: Status) -> Path:
        """Runs trtexec in a new directory, and returns that directory with the file `log` in it.

        Raises RouteError: with `failure_status` for a non-zero exit code, and CRASH for a signal.
        """
        directory = Path(mkdtemp(dir="."))
        command = [self._find_program(), f"--device={self.device}", *arguments]
        errors: list[str] = []
        log: deque[str] = deque(maxlen=_MAX_LOG_LINES)
        with subprocess.Popen(
            command,
            cwd=directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as child:
            assert child.stdout is not None
            while line := child.stdout.readline(4096):
                sys.stderr.write(line)
                if "[E]" in line and not errors:
                    errors.append(line.partition("[E]")[2].strip())
                log.append(line)
        if child.returncode < 0:
            raise classify_error(Status.CRASH, f"trtexec {format_exit_status(child.returncode)}")
        if child.returncode:
            raise classify_error(
                failure_status,
                errors[0] if errors else f"trtexec {format_exit_status(child.returncode)}",
            )
        (directory / "log").write_text("".join(log))
        return directory

    def _find_program(self) -> str:
        name = str(self.config.trtexec or "trtexec")
        if not (program := shutil.which(name)):
            raise TuneError(f"{name} was not found or is not executable. Check --trtexec.")
        return program


class _TrtexecRunner(Runner):
    def __init__(self, backend: TrtexecBackend, arguments: list[str], signature: Signature) -> None:
        self._backend, self._arguments, self._signature = backend, arguments, signature
        self._input_arguments: list[str] = []
        self._directory = Path(mkdtemp(dir=".")).resolve()

    def set_inputs(self, inputs: Tensors, profile_index: int | None = None) -> None:
        entries, shapes = [], {}
        for index, tensor in enumerate(self._signature.inputs):
            array, path = inputs[tensor.name], self._directory / str(index)
            path.write_bytes(array.tobytes())
            # trtexec splits this at commas and colons, which an absolute path may contain.
            entries.append(f"'{tensor.name}':../{self._directory.name}/{index}")
            if tensor.is_dynamic:
                shapes[tensor.name] = array.ravel().tolist() if tensor.is_shape else array.shape
        self._input_arguments = [f"--loadInputs={','.join(entries)}"] * bool(entries)
        self._input_arguments += [_format_shapes("shapes", shapes)] * bool(shapes)
        index = self._backend.config.inputs.use_profile if profile_index is None else profile_index
        self._input_arguments += [f"--useProfile={index}"] * bool(index)

    def compute_outputs(self) -> Tensors:
        # trtexec dumps its last run. Some faults appear only from a context's third run on.
        directory = self._run_trtexec(
            "--dumpRawBindingsToFile", "--warmUp=0", "--duration=0", "--iterations=10"
        )
        outputs = {}
        for tensor in self._signature.outputs:
            # NAME.output.1.3.fp32.raw, where trtexec may have replaced special characters in NAME.
            name = re.sub(r"[^A-Za-z0-9]", ".", tensor.name)
            for path in directory.iterdir():
                if match := re.fullmatch(rf"{name}\.output((?:\.\d*)*)\.[a-z]\w*\.raw", path.name):
                    shape = [int(size) for size in match[1].split(".") if size]
                    outputs[tensor.name] = np.fromfile(path, tensor.dtype).reshape(shape)
        shutil.rmtree(directory)
        return outputs

    def time_runs(self, count: int) -> list[InferenceTimestamps]:
        timing = self._backend.config.timing
        directory = self._run_trtexec(
            "--exportTimes=times.json",
            f"--warmUp={200 if timing.warm_up_ms is None else timing.warm_up_ms:g}",
            f"--duration={0.2 if timing.duration_s is None else timing.duration_s:g}",
            f"--iterations={10 if timing.iterations is None else timing.iterations}",
        )
        runs: list[InferenceTimestamps] = []
        for entry in json.loads((directory / "times.json").read_bytes()):
            start = runs[-1].compute_end if runs else 0
            if all(key in entry for key in TIMESTAMP_KEYS):
                runs.append(InferenceTimestamps(*map(entry.get, TIMESTAMP_KEYS)))
            else:
                runs.append(
                    InferenceTimestamps.from_compute_interval(start, start + entry["computeMs"])
                )
        shutil.rmtree(directory)
        return runs

    def write_reports(self) -> str:
        if not (arguments := self._backend.list_forwarded_arguments(Phase.REPORT, {})):
            return ""
        return (self._run_trtexec(*arguments) / "log").read_text()

    def _run_trtexec(self, *arguments: str) -> Path:
        return self._backend.run_trtexec(
            [*self._arguments, *self._input_arguments, *arguments], Status.CRASH
        )


def _format_shapes(flag: str, shapes: Mapping[str, Iterable[int]]) -> str:
    return f"--{flag}=" + ",".join(
        f"'{name}':{format_shape(shape)}" for name, shape in shapes.items()
    )


def _merge_arguments(arguments: Iterable[str]) -> list[str]:
    """Removes duplicate arguments and joins the values of each of _LIST_FLAGS.

    For --sparsity, and for list entries with the same key, the last value takes precedence.
    """
    merged_arguments: dict[str, str] = {}
    entries_by_flag: dict[str, dict[str, str]] = {}
    for argument in arguments:
        flag, _, value = argument.partition("=")
        if flag in _LIST_FLAGS:
            entries = entries_by_flag.setdefault(flag, {})
            entries |= {entry.partition(":")[0]: entry for entry in value.split(",")}
            argument = f"{flag}={','.join(entries.values())}"
        merged_arguments[flag if flag in (*_LIST_FLAGS, "--sparsity") else argument] = argument
    return list(merged_arguments.values())

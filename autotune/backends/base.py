"""The backend interface. Backends run in workers; the parent receives only their `Toolchain`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from autotune.benchmark.samples import InferenceTimestamps, SamplingConfig
from autotune.config import TuneConfig
from autotune.errors import TuneError
from autotune.model.workload import Profile, Signature
from autotune.space.backend_knobs import BY_NAME
from autotune.space.knobs import Knob

if TYPE_CHECKING:
    from autotune.model.tensors import Tensors


@dataclass(frozen=True)
class Toolchain:
    """The version and capabilities of an installed backend."""

    edition: str  # TensorRT, TensorRT-RTX, trtexec or ONNX Runtime
    version: str
    knob_names: tuple[str, ...]  # The knobs from `backend_knobs` that it supports.
    compiler_knobs: tuple[Knob, ...] = ()
    tuner_version: str = "unknown"
    builds_use_gpu: bool = True  # If true, a build needs exclusive use of its GPU.
    compiles_on_load: bool = False  # If true, engines share kernels through a runtime cache.

    @property
    def environment(self) -> dict[str, str]:
        return {
            "edition": self.edition,
            "version": self.version,
            "tuner_version": self.tuner_version,
        }

    @property
    def knobs(self) -> tuple[Knob, ...]:
        return (*(BY_NAME[name] for name in self.knob_names), *self.compiler_knobs)


class GpuInterference(NamedTuple):
    causes: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()  # The conditions that could not be monitored.


class Runner(ABC):
    """A loaded engine, with its runtime settings."""

    device_memory: int | None = None  # Bytes, weights included.
    lacks_graph = False  # True if cuda_graph=on, but the engine cannot be captured.

    @abstractmethod
    def set_inputs(self, inputs: Tensors, profile_index: int | None = None) -> None:
        """Sets the request that `compute_outputs` and `time_runs` run.

        `profile_index` selects the optimisation profile; the default is --useProfile.
        """

    @abstractmethod
    def compute_outputs(self) -> Tensors:
        """Returns the outputs of one run in the timed configuration, with NaN-filled buffers."""

    @abstractmethod
    def time_runs(self, count: int) -> list[InferenceTimestamps]:
        """Returns the timestamps of at least `count` runs."""

    def share_kernels(self) -> None:  # noqa: B027 - Most backends compile none.
        """Merges the kernels compiled so far into the shared runtime cache."""

    def measure_layer_times(self) -> dict[str, float]:
        """Returns milliseconds by layer name; empty if the backend has no profiler."""
        return {}

    def write_reports(self) -> str:
        """Writes the files of the flags with the trait REPORT. Returns the text to print."""
        return ""


class Backend(ABC):
    """Builds and loads engines. `settings` maps knob names to values; the rest are defaults.

    A RouteError fails one route, and a TuneError ends the job. A backend's GPU resources are freed
    when its worker exits.
    """

    sampling: SamplingConfig

    def __init__(self, config: TuneConfig, device: int, cache_directory: Path) -> None:
        self.config = config
        self.device = device
        self.cache_directory = cache_directory  # Shared by all workers of the sweep.

    @abstractmethod
    def describe_toolchain(self) -> Toolchain:
        """Returns the toolchain, or raises TuneError for an unsupported flag. Needs no GPU."""

    @abstractmethod
    def describe_hardware(self) -> dict[str, str]:
        """Returns the GPU model under the key `gpu`, and other properties to record."""

    @abstractmethod
    def build_engine(
        self, model: Path, settings: Mapping[str, str], profiles: Sequence[Profile], engine: Path
    ) -> None:
        """Builds the ONNX file `model`, and writes the engine to the path `engine`."""

    @abstractmethod
    def load_engine(
        self,
        engine: Path,
        settings: Mapping[str, str],
        signature: Signature,
        use_shared_runtime_cache: bool,
    ) -> Runner:
        """Loads the engine file `engine`, which must match `signature`.

        With `use_shared_runtime_cache`, it may use kernels that were compiled for other engines.
        """

    def inspect_engine(self, engine: Path) -> tuple[Signature, tuple[Profile, ...]]:
        """Returns the engine's signature and profiles, for a job without an ONNX model."""
        raise TuneError("With this backend, --loadEngine needs --onnx for the model's signature.")

    def count_devices(self) -> int:
        raise TuneError("This backend cannot count GPUs. List them, as in --devices=0,1.")

    def detect_interference(self) -> GpuInterference:
        """Returns the current throttling of the GPU, and its use by other processes."""
        return GpuInterference()


def make_unsupported_flag_error(flag: str, reason: str) -> TuneError:
    return TuneError(f"--{flag} is not supported: {reason}. --trtexec=PATH passes it through.")

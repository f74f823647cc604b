"""NVML is a mock here: no test can make a GPU throttle."""

import os
from types import SimpleNamespace

import pynvml
import pytest

from autotune.backends import nvml
from autotune.backends.base import GpuInterference
from autotune.tasks.benchmark import retry_on_interference

OTHER_PID = 2**30


@pytest.mark.parametrize(
    ("pids", "reasons", "causes"),
    [
        ([os.getpid()], 0x04, ()),
        ([os.getpid(), OTHER_PID], 0, ("another process is using the GPU",)),
        ([os.getpid()], 0x40, ("throttled by heat",)),
    ],
)
def test_other_processes_and_throttling_are_detected(monkeypatch, pids, reasons, causes):
    processes = [SimpleNamespace(pid=pid) for pid in pids]
    monkeypatch.setattr(nvml, "_get_handle", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", lambda _: reasons)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: processes)
    assert nvml.detect_interference("0") == GpuInterference(causes)


def test_failed_nvml_queries_are_recorded():
    interference = nvml.detect_interference("no such GPU")
    assert (interference.causes, len(interference.unknown)) == ((), 2)


def test_a_measurement_is_repeated_after_interference():
    def measure_with_states(*states):
        state_iterator, results = iter(states), iter(range(9))
        backend = SimpleNamespace(
            detect_interference=lambda: GpuInterference(next(state_iterator, states[-1]))
        )
        result, interference = retry_on_interference(backend, lambda: next(results))
        return result, interference.causes

    assert measure_with_states(()) == (0, ())
    assert measure_with_states((), ("heat",), ()) == (1, ("measured again: heat",))
    assert measure_with_states(("heat",)) == (2, ("heat",))

"""Times inferences with CUDA events. A whole sample is enqueued before the host synchronises."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from cuda.bindings import driver

from autotune.benchmark.samples import InferenceTimestamps
from autotune.config import RuntimeConfig
from autotune.runtime.cuda import Stream, call_driver
from autotune.runtime.execution_context import ExecutionContext

_EVENT_FLAGS = driver.CUevent_flags


class _EnqueuedRun(NamedTuple):
    enqueue_start_s: float  # From time.perf_counter.
    enqueue_end_s: float
    # The start and end of upload, compute and download. Without transfers, of compute only.
    events: list[Any]


class CudaEventTimer:
    def __init__(
        self, execution_context: ExecutionContext, runtime_config: RuntimeConfig, spin_wait: bool
    ) -> None:
        self.execution_context = execution_context
        self._event_flags = (
            _EVENT_FLAGS.CU_EVENT_DEFAULT if spin_wait else _EVENT_FLAGS.CU_EVENT_BLOCKING_SYNC
        )
        self._includes_transfers = runtime_config.include_data_transfers
        if self._includes_transfers and not runtime_config.expose_dma:
            # Transfers on separate streams overlap with compute.
            self._upload_stream, self._download_stream = Stream(), Stream()
        else:
            self._upload_stream = self._download_stream = execution_context.stream
        self._event_pool: list[Any] = []
        self._used_event_count = 0
        self._enqueued_runs: list[_EnqueuedRun] = []

    def start_sample(self) -> tuple[float, Any]:
        """Starts a sample. Returns its time origin: the host time in seconds, and a CUDA event."""
        context = self.execution_context
        self._used_event_count, self._enqueued_runs = 0, []
        if self._includes_transfers:
            for buffer in (*context.inputs.values(), *context.outputs.values()):
                buffer.prepare_host_copy(context.stream)
        return time.perf_counter(), self._record_event(context.stream)

    def enqueue_run(self) -> None:
        context, start_s = self.execution_context, time.perf_counter()
        events = []
        if self._includes_transfers:
            if len(self._enqueued_runs) > 1:  # As in trtexec, at most two runs are in flight.
                download_end = self._enqueued_runs[-2].events[-1]
                call_driver(driver.cuStreamWaitEvent, self._upload_stream.handle, download_end, 0)
            events.append(self._record_event(self._upload_stream))
            for buffer in context.inputs.values():
                buffer.copy_to_device(self._upload_stream)
            events.append(self._record_event(self._upload_stream, waiting_stream=context.stream))
        events.append(self._record_event(context.stream))
        context.launch_inference()
        events.append(self._record_event(context.stream, waiting_stream=self._download_stream))
        if self._includes_transfers:
            events.append(self._record_event(self._download_stream))
            for buffer in context.outputs.values():
                buffer.copy_to_host(self._download_stream)
            events.append(self._record_event(self._download_stream))
        self._enqueued_runs.append(_EnqueuedRun(start_s, time.perf_counter(), events))

    def wait_for_last_event(self) -> None:
        call_driver(driver.cuEventSynchronize, self._event_pool[self._used_event_count - 1])

    def collect_timestamps(self, origin: tuple[float, Any]) -> list[InferenceTimestamps]:
        """Waits for the enqueued runs. Returns their timestamps, in milliseconds from `origin`."""
        self.wait_for_last_event()
        origin_s, origin_event = origin
        timestamps = []
        for start_s, end_s, events in self._enqueued_runs:
            event_times_ms = [
                call_driver(driver.cuEventElapsedTime, origin_event, event) for event in events
            ]
            if not self._includes_transfers:  # Upload and download have zero duration.
                event_times_ms = [event_times_ms[0]] * 3 + [event_times_ms[1]] * 3
            start_ms, end_ms = 1e3 * (start_s - origin_s), 1e3 * (end_s - origin_s)
            timestamps.append(InferenceTimestamps(start_ms, end_ms, *event_times_ms))
        return timestamps

    def _record_event(self, stream: Stream, waiting_stream: Stream | None = None) -> Any:
        """Records an event on `stream` and returns it. `waiting_stream` waits for that event."""
        if self._used_event_count == len(self._event_pool):
            self._event_pool.append(call_driver(driver.cuEventCreate, self._event_flags))
        event = self._event_pool[self._used_event_count]
        self._used_event_count += 1
        call_driver(driver.cuEventRecord, event, stream.handle)
        if waiting_stream not in (None, stream):
            call_driver(driver.cuStreamWaitEvent, waiting_stream.handle, event, 0)
        return event

"""One execution context, with its buffers, its stream and its CUDA graph."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver

from autotune.errors import Status
from autotune.model.tensors import Array, Tensors
from autotune.runtime import cuda
from autotune.runtime.cuda import Buffer, Stream, call_driver
from autotune.runtime.engine import Engine
from autotune.runtime.layout import Layout


class ExecutionContext:
    def __init__(self, engine: Engine, profile_index: int) -> None:
        self._engine, self.stream = engine, Stream()
        self.trt_context = engine.create_context(profile_index, self.stream)
        managed = engine.config.runtime.use_managed_memory
        self.inputs = {
            name: Buffer(managed) for name in engine.inputs if not engine.is_on_host(name)
        }
        self.outputs = {name: Buffer(managed) for name in engine.outputs}
        self.scratch = Buffer()
        # Shape tensors, which TensorRT reads from host memory.
        self._host_tensors: dict[str, Array] = {}
        # The output shapes that depend on input values, as the allocator last received them.
        self._data_dependent_shapes: dict[str, tuple[int, ...]] = {}
        self._allocator = _create_output_allocator(
            engine.library.trt, self.outputs, self._data_dependent_shapes
        )
        self._bound_shapes: object = None
        self._graph: Any = None

    def set_inputs(self, inputs: Tensors) -> None:
        engine = self._engine
        shapes = {
            name: inputs[name].tolist() if engine.is_on_host(name) else inputs[name].shape
            for name in engine.inputs
        }
        if shapes_changed := shapes != self._bound_shapes:
            self._bind_tensors(inputs)
        for name, buffer in self.inputs.items():
            layout = Layout.from_context(self.trt_context, name)
            buffer.write_array(layout.pack_array(inputs[name]), self.stream)
        if shapes_changed:
            self.enqueue_inference()  # TensorRT completes its initialisation in the first run.
            self.stream.wait_until_idle()
            if engine.get_setting("cuda_graph") == "on" and not self._data_dependent_shapes:
                self._capture_graph()
            self._bound_shapes = shapes

    @property
    def lacks_graph(self) -> bool:
        return self._graph is None and self._engine.get_setting("cuda_graph") == "on"

    def launch_inference(self) -> None:
        """Launches the CUDA graph if one was captured; otherwise enqueues the engine."""
        if self._graph is None:
            self.enqueue_inference()
        else:
            call_driver(driver.cuGraphLaunch, self._graph, self.stream.handle)

    def enqueue_inference(self) -> None:
        if not self.trt_context.execute_async_v3(int(self.stream)):
            raise self._engine.library.make_error(Status.CRASH, "the engine did not run")

    def run_inference(self) -> Tensors:
        """Returns the outputs of one inference. Floats that the engine did not write are NaN."""
        for buffer in self.outputs.values():
            buffer.fill_with_nan(self.stream)
        self.launch_inference()
        outputs = {}
        for name, buffer in self.outputs.items():
            layout = Layout.from_context(self.trt_context, name)
            layout = layout._replace(shape=self._data_dependent_shapes.get(name, layout.shape))
            outputs[name] = layout.unpack_array(
                cuda.read_device_memory(buffer.address, layout.nbytes, int(self.stream))
            )
        return outputs

    def _bind_tensors(self, inputs: Tensors) -> None:
        engine, context = self._engine, self.trt_context
        if self._graph is not None:
            call_driver(driver.cuGraphExecDestroy, self._graph)
        self._graph = self._bound_shapes = None
        for name in engine.inputs:
            if not context.set_input_shape(name, inputs[name].shape):
                raise engine.library.make_error(
                    Status.CRASH, f"the engine rejects the shape {inputs[name].shape} of {name}"
                )
            if engine.is_on_host(name):
                self._host_tensors[name] = (
                    Layout.from_context(context, name).pack_array(inputs[name]).copy()
                )
                context.set_tensor_address(name, self._host_tensors[name].ctypes.data)
        for name, buffer in (self.inputs | self.outputs).items():
            layout = Layout.from_context(context, name)
            if -1 in layout.shape or name in self._data_dependent_shapes:
                self._data_dependent_shapes[name] = ()
                buffer.set_size(0)
                context.set_output_allocator(name, self._allocator)
            else:
                buffer.set_size(layout.nbytes)
                context.set_tensor_address(name, buffer.address)
        self.scratch.set_size(engine.get_scratch_size(context))
        context.set_device_memory(self.scratch.address, self.scratch.size)

    def _capture_graph(self) -> None:
        """An engine that cannot be captured, such as one with a loop, runs without a graph."""
        handle, mode = self.stream.handle, driver.CUstreamCaptureMode
        is_capturable = getattr(self.trt_context, "is_stream_capturable", None)
        if is_capturable and not is_capturable(int(self.stream)):
            return
        call_driver(driver.cuStreamBeginCapture, handle, mode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        enqueued = self.trt_context.execute_async_v3(int(self.stream))
        status, graph = driver.cuStreamEndCapture(handle)
        if enqueued and status == driver.CUresult.CUDA_SUCCESS:
            self._graph = call_driver(driver.cuGraphInstantiate, graph, 0)
            call_driver(driver.cuGraphDestroy, graph)
        else:
            self._engine.library.errors.clear()


def _create_output_allocator(
    trt: Any, buffers: dict[str, Buffer], shapes: dict[str, tuple[int, ...]]
) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, name: str, _: object, size: int, *_unused: object) -> int:
            buffers[name].set_size(size)
            return buffers[name].address

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            shapes[name] = tuple(shape)

    return Allocator()

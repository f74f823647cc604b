"""The CPU backend. Its engine is the ONNX model after optimisation by ONNX Runtime."""

from __future__ import annotations

import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import perf_counter

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from autotune.backends.base import Backend, Runner, Toolchain
from autotune.benchmark.samples import InferenceTimestamps, SamplingConfig
from autotune.errors import RouteError, Status, TuneError
from autotune.model import files
from autotune.model.annotation import infer_types_and_shapes
from autotune.model.evaluation import HAS_ONNX_RUNTIME, Evaluator, create_evaluator
from autotune.model.tensors import Tensors
from autotune.model.workload import Profile, Signature
from autotune.space import backend_knobs

if HAS_ONNX_RUNTIME:
    from autotune.model import session


class CpuBackend(Backend):
    sampling = SamplingConfig(
        sample_ms=2, min_rounds=5, max_rounds=20, final_rounds=40, repeat_run_count=2000
    )

    def describe_toolchain(self) -> Toolchain:
        for flag in self.config.backend_flags:
            raise TuneError(f"--{flag.name} is a TensorRT flag; --backend=cpu does not support it.")
        if not HAS_ONNX_RUNTIME:
            return Toolchain("onnx.reference", onnx.__version__, (), builds_use_gpu=False)
        knob_names = tuple(knob.name for knob in backend_knobs.CPU)
        return Toolchain("ONNX Runtime", session.VERSION, knob_names, builds_use_gpu=False)

    def describe_hardware(self) -> dict[str, str]:
        return {"gpu": f"none ({platform.machine()} CPU)"}

    def build_engine(
        self, model: Path, settings: Mapping[str, str], profiles: Sequence[Profile], engine: Path
    ) -> None:
        ir_model = files.load_embedded_model(model)
        # ONNX Runtime would use a stale declared shape without checking it.
        infer_types_and_shapes(ir_model, profiles)
        serialized_model = ir.to_proto(ir_model).SerializeToString()
        if not HAS_ONNX_RUNTIME:
            engine.write_bytes(serialized_model)
            return
        session_options = session.create_session_options(
            1, settings.get("-cpu:optimization", "basic")
        )
        session_options.optimized_model_filepath = str(engine)
        try:
            session.open_session(serialized_model, session_options)
        except Exception as error:  # ONNX Runtime's errors have no narrower base class.
            raise RouteError(Status.BUILD_ERROR, str(error)) from None
        # ONNX Runtime can give the same name to Cast nodes in different graphs.
        if list(ir_model.graph.subgraphs()):
            ir.save(NameFixPass()(ir.load(engine, "protobuf")).model, engine, "protobuf")

    def load_engine(
        self,
        engine: Path,
        settings: Mapping[str, str],
        signature: Signature,
        use_shared_runtime_cache: bool,
    ) -> Runner:
        if not HAS_ONNX_RUNTIME:
            return _CpuRunner(create_evaluator(files.load_model(engine), engine.parent, 1))
        session_options = session.create_session_options(
            int(settings.get("-runtime:threads", 1)), "none"
        )
        inference_session = session.open_session(engine.read_bytes(), session_options)
        return _CpuRunner(lambda inputs: session.run_session(inference_session, inputs))


class _CpuRunner(Runner):
    def __init__(self, evaluate: Evaluator) -> None:
        self._evaluate = evaluate
        self._inputs: Tensors = {}

    def set_inputs(self, inputs: Tensors, profile_index: int | None = None) -> None:
        self._inputs = inputs

    def compute_outputs(self) -> Tensors:
        return self._evaluate(self._inputs)

    def time_runs(self, count: int) -> list[InferenceTimestamps]:
        origin, runs = perf_counter(), []
        for _ in range(count):
            start = perf_counter()
            self.compute_outputs()
            runs.append(
                InferenceTimestamps.from_compute_interval(
                    1e3 * (start - origin), 1e3 * (perf_counter() - origin)
                )
            )
        return runs

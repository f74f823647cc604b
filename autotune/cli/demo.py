"""--demo: a small generated model, tuned on the GPU if TensorRT can run here."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from autotune.config import TuneConfig
from autotune.errors import TuneError
from autotune.flags.parse import parse_arguments
from autotune.tasks import setup as setup_tasks
from autotune.tuning.events import EventHandler, Note
from autotune.tuning.job import describe_toolchain, open_workers, run_required_task

DEMO_DIRECTORY = "trt-autotune-demo"


def create_demo_config(config: TuneConfig, event_handler: EventHandler) -> TuneConfig:
    """Writes the demo model, and returns `config` with defaults for the paths that it lacks."""
    directory = config.directory / DEMO_DIRECTORY
    default_paths = {
        "onnx": "model.onnx",
        "loadInputs": "samples",
        "saveEngine": "model.plan",
        "tuningCacheFile": "best_config.json",
    }
    arguments = [
        f"--{flag}={directory / name}"
        for flag, name in default_paths.items()
        if flag not in config.flag_names
    ]
    if config.backend is None and (gpu_error := _find_gpu_error(config, event_handler)):
        event_handler(Note(f"The demo runs on the CPU, without TensorRT. {gpu_error}"))
        arguments.append("--backend=cpu")
    on_cpu = config.backend == "cpu" or "--backend=cpu" in arguments
    if on_cpu and config.max_builds is None:
        arguments.append("--maxBuilds=12")
    with open_workers(replace(config, backend="cpu"), event_handler) as workers:
        run_required_task(
            workers, "write the demo's model", write_model, directory, 1 if on_cpu else 16
        )
    return parse_arguments(
        [*(argument for argument in config.arguments if argument != "--demo"), *arguments],
        config.directory,
    )


def _find_gpu_error(config: TuneConfig, event_handler: EventHandler) -> str:
    """Returns why TensorRT cannot run on a GPU here, or "" if it can."""
    try:
        with open_workers(config, event_handler) as workers:
            describe_toolchain(workers, config)
            run_required_task(
                workers, "use the GPU", setup_tasks.describe_hardware, config, workers.scratch
            )
    except TuneError as error:
        return str(error)
    return ""


def write_model(directory: Path, batch_size: int) -> None:
    """Writes model.onnx and four requests in samples/.

    The model has a patch embedding, two residual convolutions and a classifier.
    """
    import numpy as np
    import onnx

    rng, channel_count = np.random.default_rng(0), 32 * min(batch_size, 8)
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        demo (float[{batch_size},3,128,128] image) => (float[{batch_size},10] logits) {{
            patches = Conv<strides=[4,4]>(image, embed)
            a = Conv<pads=[1,1,1,1]>(patches, first)
            b = Relu(a)
            c = Conv<pads=[1,1,1,1]>(b, second)
            d = Add(c, patches)
            e = Relu(d)
            pooled = GlobalAveragePool(e)
            flat = Flatten(pooled)
            logits = Gemm<transB=1>(flat, head)
        }}""")
    kernel_shape = (channel_count, channel_count, 3, 3)
    for name, shape in {
        "embed": (channel_count, 3, 4, 4),
        "first": kernel_shape,
        "second": kernel_shape,
        "head": (10, channel_count),
    }.items():
        weights = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    (directory / "samples").mkdir(parents=True, exist_ok=True)
    onnx.save(model, directory / "model.onnx")
    for index in range(4):
        np.savez(
            directory / "samples" / f"{index}.npz",
            image=rng.random((batch_size, 3, 128, 128), np.float32),
        )

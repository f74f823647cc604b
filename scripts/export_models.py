"""Exports the benchmark models, each as NAME/model.onnx with requests in NAME/samples/.

    python scripts/export_models.py OUT_DIR [NAME ...] [--batch N] [--dynamo]
    python scripts/export_models.py --fetch --weights DIR    # once, where there is a network

Weights are seeded random numbers, except those of resnet50_pretrained. A model with dynamic
shapes also gets NAME/flags.txt, its shape flags, one on each line.
Needs torch, transformers, scikit-image and scikit-learn, which the tuner itself does not.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import time
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import onnx
import torch
from benchmark_models import DEFAULT_MODELS, MODELS, BenchmarkModel, download_pretrained_weights
from onnx import TensorProto, helper


def export_torch_model(
    benchmark: BenchmarkModel, path: Path, arguments: argparse.Namespace
) -> None:
    example, axes = benchmark.requests[0], benchmark.dynamic_axes
    shapes = {"dynamic_axes": axes}
    if axes and arguments.dynamo:  # torch.export cannot match names to forward(*tensors).
        shapes = {"dynamic_shapes": (tuple(axes[name] for name in example),)}
    torch.onnx.export(
        benchmark.module.eval(),
        tuple(map(torch.from_numpy, example.values())),
        path,
        input_names=list(example),
        output_names=benchmark.outputs,
        opset_version=arguments.opset,
        dynamo=arguments.dynamo,
        external_data=False,
        verbose=False,
        **shapes,
    )


def write_large_model(path: Path, batch_size: int) -> list[dict[str, np.ndarray]]:
    """Writes a 2.1 GiB residual MLP as external data, layer by layer. Returns its requests."""
    width, depth = 4096, 34
    rng = np.random.default_rng(0)
    # Offset slices of one random array give distinct weights without sampling each matrix.
    random_values = rng.standard_normal(width * width + depth, np.float32) * np.float32(
        0.3 / width**0.5
    )
    nodes, weights = [], []
    with path.with_name("weights.bin").open("wb") as weights_file:
        for i in range(depth):
            matrix = random_values[i : i + width * width]
            weight = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=[width, width])
            weight.data_location = TensorProto.EXTERNAL
            fields = {
                "location": "weights.bin",
                "offset": weights_file.tell(),
                "length": matrix.nbytes,
            }
            for key, value in fields.items():
                weight.external_data.add(key=key, value=str(value))
            weights_file.write(matrix)
            weights.append(weight)
            nodes += [
                helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"m{i}"], f"matmul{i}"),
                helper.make_node("Tanh", [f"m{i}"], [f"t{i}"], f"tanh{i}"),
                helper.make_node("Add", [f"x{i}", f"t{i}"], [f"x{i + 1}"], f"add{i}"),
            ]
    graph_input, graph_output = (
        helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [batch_size, width])
        for i in (0, depth)
    )
    graph = helper.make_graph(nodes, "large", [graph_input], [graph_output], weights)
    opsets = [helper.make_opsetid("", 20)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return [{"x0": rng.standard_normal((batch_size, width), np.float32)} for _ in range(4)]


def export_model(name: str, arguments: argparse.Namespace, thread_count: int) -> None:
    """Writes the model, its requests and its shape flags to OUT_DIR/`name`."""
    start_time = time.perf_counter()
    warnings.simplefilter("ignore")  # The tracer warns about every Python branch in transformers.
    torch.set_num_threads(thread_count)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    directory = arguments.output_directory / name
    shutil.rmtree(directory / "samples", ignore_errors=True)
    (directory / "samples").mkdir(parents=True)
    if name == "large":
        requests = write_large_model(directory / "model.onnx", arguments.batch)
    else:
        benchmark = MODELS[name](arguments.batch, arguments.weights)
        export_torch_model(benchmark, directory / "model.onnx", arguments)
        requests = benchmark.requests
        if benchmark.flags:
            (directory / "flags.txt").write_text("".join(f"{flag}\n" for flag in benchmark.flags))
    for i, request in enumerate(requests):
        np.savez(directory / "samples" / f"{i:02}.npz", **request)
    print(f"{name}: {time.perf_counter() - start_time:.1f} s", flush=True)


def parse_arguments() -> argparse.Namespace:
    model_names = [*MODELS, "large"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("output_directory", metavar="OUT_DIR", type=Path, nargs="?")
    parser.add_argument(
        "names",
        nargs="*",
        help=f"of {' '.join(model_names)}\n(default: {' '.join(DEFAULT_MODELS)})",
    )
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--dynamo", action="store_true", help="use the torch.export exporter")
    parser.add_argument("--opset", type=int, help="default: the exporter's own")
    parser.add_argument("--weights", type=Path, help="the directory of pretrained weights")
    parser.add_argument("--fetch", action="store_true", help="download weights into --weights")
    arguments = parser.parse_intermixed_args()
    pretrained = ["resnet50_pretrained"] if arguments.weights else []
    arguments.names = list(dict.fromkeys(arguments.names or [*DEFAULT_MODELS, *pretrained]))
    if unknown_names := [name for name in arguments.names if name not in model_names]:
        parser.error(
            f"unknown model {unknown_names[0]!r}; expected one of {', '.join(model_names)}"
        )
    if not arguments.weights and (arguments.fetch or "resnet50_pretrained" in arguments.names):
        parser.error("--fetch and resnet50_pretrained require --weights DIR")
    if not arguments.output_directory and not arguments.fetch:
        parser.error("OUT_DIR is required unless --fetch is given")
    if arguments.batch < 1:
        parser.error(f"--batch must be at least 1; got {arguments.batch}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    if arguments.fetch:
        print(download_pretrained_weights(arguments.weights))
        return 0
    core_count = len(os.sched_getaffinity(0))
    job_count = min(core_count, len(arguments.names))
    # Forking avoids importing torch again in each process, which takes seconds.
    fork_context = multiprocessing.get_context("fork")
    processes: list[multiprocessing.Process] = []
    for name in arguments.names:
        while len(sentinels := [p.sentinel for p in processes if p.is_alive()]) >= job_count:
            wait(sentinels)
        process = fork_context.Process(
            target=export_model, name=name, args=(name, arguments, core_count // job_count)
        )
        process.start()
        processes.append(process)
    for process in processes:
        process.join()
    if failed_names := [process.name for process in processes if process.exitcode]:
        print(f"Not exported: {', '.join(failed_names)}", file=sys.stderr)
    return int(bool(failed_names))


if __name__ == "__main__":
    sys.exit(main())

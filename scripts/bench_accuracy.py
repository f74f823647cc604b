"""Evaluates the default accuracy rule on correct and defective outputs of pretrained models.

    python scripts/bench_accuracy.py record CORPUS_DIRECTORY [NAME ...]      # needs a GPU
    python scripts/bench_accuracy.py evaluate CORPUS_DIRECTORY [NAME ...]

The corpus comes from export_corpus.py. `record` saves the outputs of each model's default and FP16
engines in its directory. `evaluate` checks those, and the defects of corpus_defects.py.
"""

import argparse
import math
import pickle
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from benchmarking import list_model_flags, run_engine
from corpus_defects import Tensors, compute_model_defects, compute_output_defects

import autotune
from autotune.accuracy.checker import AccuracyChecker
from autotune.accuracy.references import Reference
from autotune.accuracy.ties import resolve_ties
from autotune.execution.local.slots import count_usable_cores
from autotune.flags.parse import parse_arguments
from autotune.model.tensors import load_inputs
from autotune.tasks import setup as setup_tasks

ROUTES = {"default": "", "fp16": "-model:precision=fp16"}
# These were not used to develop the rule or to choose its limits.
HELD_OUT_MODELS = ("mobilenet_v3", "text_recogniser", "wav2vec2", "reranker", "t5")
# A defect must be rejected if its error is this many times the FP16 engine's.
SIGNIFICANT_ERROR_RATIO = 5


def record_outputs(directory: Path) -> None:
    for name, route in ROUTES.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            engine = Path(temporary_directory, "engine.plan")
            flags = list_model_flags(directory)
            autotune.run(args=flags, route=route, skip_inference=True, save_engine=engine)
            outputs, is_repeatable = run_engine(directory, engine)
        (directory / f"{name}.pickle").write_bytes(pickle.dumps(outputs))
        (directory / f"{name}.repeatable").write_text(str(is_repeatable))
    print(f"Recorded {directory.name}", flush=True)


def compute_relative_errors(
    outputs: list[Tensors], references: list[Reference]
) -> dict[str, float]:
    """Returns each output's relative L2 error over all requests, after resolving near-ties."""
    pairs = zip(outputs, references, strict=True)
    expected = [
        resolve_ties(actual, reference.outputs, reference.ties) for actual, reference in pairs
    ]
    errors = {}
    for name in expected[0]:
        actual_values = np.float64([tensors[name] for tensors in outputs])
        expected_values = np.float64([tensors[name] for tensors in expected])
        error_norm = np.linalg.norm(actual_values - expected_values)
        errors[name] = float(error_norm / np.linalg.norm(expected_values))
    return errors


def count_changed_results(outputs: list[Tensors], expected: list[Tensors], model_name: str) -> int:
    """Returns how many of the task's decisions differ: classes, tokens, pixels or neighbours."""

    def get_decisions(requests: list[Tensors], name: str) -> np.ndarray:
        array = np.concatenate([request[name] for request in requests])
        if model_name == "text_segmenter":
            return array > 0.3  # PaddleOCR's threshold.
        if name == "detections":
            return np.where(array[..., 4] > 0.5, array[..., 5], -1)
        if name in ("sentence_embedding", "last_hidden_state"):  # The most similar reference item.
            items = np.concatenate([request[name] for request in expected])
            norms = np.sqrt(np.square(items).sum(tuple(range(1, items.ndim))))
            unit_vectors = items.reshape(len(items), -1) / norms[:, None]
            queries = np.nan_to_num(array, posinf=0).reshape(len(array), -1)
            return (queries @ unit_vectors.T).argmax(-1)
        if model_name == "reranker":
            return np.argsort(array.ravel())
        return array if array.dtype.kind == "i" else array.argmax(-1)

    change_count = 0
    for name in expected[0].keys() - {"boxes"}:
        change_count += int((get_decisions(outputs, name) != get_decisions(expected, name)).sum())
    return change_count


def evaluate_model(directory: Path, thread_count: int) -> Counter:
    """Prints one line for the model and one for each wrong decision, and returns their counts."""
    model_name = directory.name.rpartition("-")[0]
    config = parse_arguments(list_model_flags(directory), directory)
    with tempfile.TemporaryDirectory() as temporary_directory:
        workload = setup_tasks.load_model_workload(config, Path(temporary_directory))
        references = setup_tasks.compute_references(
            workload, config, Path(temporary_directory, "references"), thread_count
        )
        checker = AccuracyChecker(workload, config.accuracy, directory)
        loaded_references = [references[index] for index in references.request_indices]
        expected = [dict(reference.outputs) for reference in loaded_references]

        def check_outputs(outputs: list[Tensors]):
            output_iterator = iter(outputs)
            return checker.check_outputs(lambda _: next(output_iterator), references)

        engine_outputs = {
            name: pickle.loads((directory / f"{name}.pickle").read_bytes()) for name in ROUTES
        }
        counts, lines = Counter(), []
        results = {name: check_outputs(outputs) for name, outputs in engine_outputs.items()}
        for name, result in results.items():
            # Outputs that differ between runs indicate a TensorRT defect, so count them separately.
            is_repeatable = (directory / f"{name}.repeatable").read_text() == "True"
            kind = "sound engines" if is_repeatable else "intermittent engines"
            counts.update({kind: 1, f"{kind} rejected": bool(result.failure)})
            if result.failure or not is_repeatable:
                lines.append(f"  {name}, of the {kind}: {result.failure or 'accepted'}")

        fp16_errors = compute_relative_errors(engine_outputs["fp16"], loaded_references)
        fp16_change_count = count_changed_results(engine_outputs["fp16"], expected, model_name)
        defects_path = directory / "defects.pickle"
        if not defects_path.exists():
            requests = [load_inputs(request, workload.signature) for request in workload.requests]
            defects = list(compute_model_defects(config.onnx, requests, thread_count))
            defects_path.write_bytes(pickle.dumps(defects))
        for name, outputs in (
            *pickle.loads(defects_path.read_bytes()),
            *compute_output_defects(expected),
        ):
            errors = compute_relative_errors(outputs, loaded_references)
            error_ratio = max(
                error and error / (fp16_errors[output_name] or 1e-30)
                for output_name, error in errors.items()
            )
            change_count = count_changed_results(outputs, expected, model_name)
            is_significant = (
                not error_ratio <= SIGNIFICANT_ERROR_RATIO or change_count > fp16_change_count
            )
            kind = "significant defects" if is_significant else "other defects"
            is_accepted = not check_outputs(outputs).failure
            counts.update({kind: 1, f"{kind} accepted": is_accepted})
            if is_accepted:
                lines.append(
                    f"  {'ACCEPTED' if is_significant else 'accepted'} {name}: "
                    f"{error_ratio:.2g} times FP16's error, "
                    f"{change_count} results changed (FP16: {fp16_change_count})"
                )
    group = "held out" if model_name in HELD_OUT_MODELS else "development"
    print(
        f"{directory.name} ({group}): FP16's error {max(fp16_errors.values()):.4f}; share of the "
        f"limit: default {results['default'].excess:.2f}, FP16 {results['fp16'].excess:.2f}",
        *lines,
        sep="\n",
        flush=True,
    )
    return Counter({f"{group}: {name}": count for name, count in counts.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("record", "evaluate"))
    parser.add_argument("corpus_directory", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    patterns = [f"{name}-b[18]" for name in arguments.names or ["*"]]
    directories = []
    for pattern in patterns:
        directories += sorted(arguments.corpus_directory.absolute().glob(pattern))
    worker_count = math.ceil(count_usable_cores() / 2)
    if arguments.action == "record":
        with ThreadPoolExecutor(worker_count) as pool:
            list(pool.map(record_outputs, directories))
        return
    totals = Counter()
    with ProcessPoolExecutor(worker_count) as pool:
        for counts in pool.map(partial(evaluate_model, thread_count=2), directories):
            totals.update(counts)
    print(*(f"{name}: {count}" for name, count in sorted(totals.items())), sep="\n")


if __name__ == "__main__":
    main()

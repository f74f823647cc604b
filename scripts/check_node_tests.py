"""Converts each node test of the onnx package to FP16 and BF16, and builds it with TensorRT.

    python scripts/check_node_tests.py [NAME_PART]

Counts the conversions that change a model's signature or make it invalid, and the models that
build only before conversion. Both counts must be 0. TensorRT-RTX needs no GPU for this.
"""

import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
from onnx.backend.test.case.node import collect_testcases

from autotune.backends.factory import create_backend
from autotune.errors import RouteError, TuneError
from autotune.execution.local.pool import WorkerPool
from autotune.execution.local.slots import count_usable_cores
from autotune.flags.parse import parse_arguments
from autotune.model import files, pipeline
from autotune.model.precision.fallback import find_rejected_kinds
from autotune.model.transform_request import TransformRequest
from autotune.model.validation import find_interface_change, get_interface
from autotune.tuning.job import DEFAULT_TIMEOUT_S, open_workers

CONFIG = parse_arguments(["--skipInference"], Path.cwd())


def is_valid(path: Path) -> bool:
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def convert_model(
    transform_request: TransformRequest, destination: Path
) -> tuple[str, tuple[str, ...]]:
    """Saves the conversion. Returns its validation error, or "", and the converted node kinds."""
    kinds = pipeline.write_transformed_model(transform_request, destination).converted_kinds
    if is_valid(transform_request.model) and not is_valid(destination):
        return "it fails onnx.checker", kinds
    interface = get_interface(files.load_model(transform_request.model))
    return find_interface_change(interface, files.load_model(destination)), kinds


def build_model(path: Path) -> None:
    create_backend(CONFIG, 0, path.parent).build_engine(path, {}, (), Path("engine"))


def check_case(workers: WorkerPool, name: str, model: onnx.ModelProto) -> Counter:
    def run_task(task, *arguments):
        return workers.run_task(lambda: DEFAULT_TIMEOUT_S, task, *arguments)

    def try_build(transform_request: TransformRequest) -> str:
        """Returns the conversion or build error, or "" on success."""
        try:
            if transform_request.settings:
                run_task(convert_model, transform_request, converted_path)
            run_task(build_model, converted_path if transform_request.settings else source_path)
        except (RouteError, TuneError) as error:
            return str(error)
        return ""

    with tempfile.TemporaryDirectory() as directory:
        source_path = Path(directory, "source.onnx")
        converted_path = Path(directory, "converted.onnx")
        onnx.save(model, source_path)
        is_source_buildable = not try_build(TransformRequest(source_path, {}))
        counts = Counter({"models": 1, "models that build": is_source_buildable})
        for precision in ("fp16", "bf16"):
            transform_request = TransformRequest(source_path, {"-model:precision": precision})
            try:
                error_message, kinds = run_task(convert_model, transform_request, converted_path)
            except (RouteError, TuneError) as error:
                error_message, kinds = str(error), ()
            counts["changed or invalid"] += bool(error_message)
            if (
                is_source_buildable
                and not error_message
                and (error_message := try_build(transform_request))
            ):
                rejected_kinds = find_rejected_kinds(
                    kinds,
                    error_message,
                    lambda fp32_kinds, request=transform_request: try_build(
                        request._replace(fp32_kinds=fp32_kinds)
                    ),
                )
                counts["conversions with a rejected operator kept in FP32"] += bool(rejected_kinds)
                counts["built only before conversion"] += not rejected_kinds
                error_message = "" if rejected_kinds else error_message
            if error_message:
                print(f"{name} {precision}: {error_message[:300]}", flush=True)
    return counts


def main() -> int:
    # Workers import a task by its module name, so tasks must not be defined in __main__.
    import check_node_tests

    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases() if "".join(sys.argv[1:]) in case.name]
    totals = Counter({"changed or invalid": 0, "built only before conversion": 0})
    with (
        open_workers(CONFIG, lambda _: None) as workers,
        ThreadPoolExecutor(count_usable_cores()) as pool,
    ):
        for counts in pool.map(
            lambda case: check_node_tests.check_case(workers, case.name, case.model), cases
        ):
            totals.update(counts)
    print(*(f"{name}: {count}" for name, count in totals.items()), sep="\n")
    return int(totals["changed or invalid"] + totals["built only before conversion"] > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Runs jobs whose GPU tasks a test can intercept."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from autotune.flags.parse import parse_arguments
from autotune.store.paths import SweepFiles
from autotune.tuning.job import open_job
from autotune.tuning.tuner import run_sweep


class InterceptingExecutor:
    """Calls `intercept(run_task, task, context, *arguments)` for each task.

    `run_task()` runs that task on the real executor.
    """

    def __init__(self, executor, intercept):
        self.size, self.remote_store = executor.size, executor.remote_store
        self.register_model = executor.register_model
        self._executor, self._intercept = executor, intercept

    def submit(self, *arguments, **keywords):
        return self._intercept(lambda: self._executor.submit(*arguments, **keywords), *arguments)


@contextmanager
def open_intercepted_job(arguments, intercept):
    """Yields a job whose backend claims to compile kernels on load, as TensorRT-RTX does."""
    with open_job(parse_arguments(arguments, Path.cwd()), lambda _: None) as job:
        toolchain = replace(job.toolchain, compiles_on_load=True)
        executor = InterceptingExecutor(job.executor, intercept)
        yield replace(job, toolchain=toolchain, executor=executor)


def run_intercepted_sweep(arguments, intercept):
    with open_intercepted_job(arguments, intercept) as job:
        return run_sweep(job, SweepFiles(job.config.cache), None)

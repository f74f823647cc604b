"""The winner must pass on the kernels that it compiles itself. A difference is simulated here."""

from dataclasses import replace
from pathlib import Path

from autotune.runtime.runtime_cache import RuntimeCache
from autotune.tasks import check as check_tasks
from devtools.commands import make_sweep_flag
from devtools.fake_trtexec.cost_model import make_cost_model
from tests.e2e.executors import run_intercepted_sweep


def test_an_engine_that_needs_the_shared_runtime_cache_is_not_delivered(
    use_fake_trtexec,
):
    checked_specs = []

    def fail_first_final_check(run_task, task, _, spec, *arguments):
        result = run_task()
        if task is not check_tasks.check_repeatedly:
            return result
        checked_specs.append(spec)
        return replace(result, failure="wrong") if len(checked_specs) == 1 else result

    cost_model = make_cost_model({"-a=on": -0.2, "-b=on": -0.17}, "ab")
    arguments = [*use_fake_trtexec(cost_model), make_sweep_flag("ab")]
    record = run_intercepted_sweep(arguments, fail_first_final_check)
    assert record.winner["build_route"] == "-a=off -b=on"
    assert [spec.use_shared_runtime_cache for spec in checked_specs] == [False, False]


class FakeRuntimeConfig(set):
    """A runtime configuration that is its own cache. Each byte is a kernel."""

    deserialize = set.update

    def create_runtime_cache(self):
        return self

    def set_runtime_cache(self, cache):
        assert cache is self

    def serialize(self):
        return sorted(self)


def test_the_shared_cache_is_read_only_on_request_and_updates_are_merged():
    (cache_path := Path("pool")).write_bytes(b"a")
    RuntimeCache(shared_config := FakeRuntimeConfig(), cache_path, use_shared_runtime_cache=True)
    runtime_cache = RuntimeCache(
        isolated_config := FakeRuntimeConfig(), cache_path, use_shared_runtime_cache=False
    )
    assert (bytes(shared_config), bytes(isolated_config)) == (b"a", b"")
    isolated_config.update(b"b")
    runtime_cache.update_shared_cache()
    assert cache_path.read_bytes() == b"ab"

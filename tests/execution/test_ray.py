"""A real Ray cluster of several nodes on loopback."""

import json
import subprocess
import time
from itertools import chain, repeat
from pathlib import Path

import pytest

from autotune.errors import RouteError
from autotune.flags.parse import parse_arguments
from autotune.tuning.job import open_workers
from devtools import fake_trtexec
from devtools.commands import COMMAND, make_sweep_flag, read_rows, read_winner, run_command
from devtools.fake_trtexec.cost_model import make_cost_model
from devtools.ray_environment import create_ray_environment
from tests import cases

GAINS = {"-a=on": -0.2, "-b=on": -0.1}


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    """The cluster and a function that adds a node. Nodes inherit the environment at that call."""
    for name, value in create_ray_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    from ray.cluster_utils import Cluster  # Ray reads the variables on import.

    ray_cluster = Cluster()
    node_options = {"object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}

    def add_node(cpus=1):
        return ray_cluster.add_node(num_cpus=cpus, include_dashboard=False, **node_options)

    yield ray_cluster, add_node
    ray_cluster.shutdown()


def test_a_model_with_external_weights_tunes_on_a_cluster_and_resumes_locally(cluster):
    ray_cluster, add_node = cluster
    for cpus in (0, 1, 1):
        add_node(cpus)
    arguments = [
        *cases.write_case("external_data", Path("case")),
        "--backend=cpu",
        "--saveEngine=e.plan",
    ]
    expression = "--tuneBuildRoutes=-cpu:optimization=[none|all] -model:precision=[fp16]"
    run_command(*arguments, expression, f"--rayAddress={ray_cluster.address}", "--maxBuilds=3")
    assert [row["status"] for row in read_rows()] == ["ok"] * 3
    assert any(Path("e.plan").read_bytes())
    run_command("--continue", "--maxBuilds=9")
    assert (len(read_rows()), read_winner()["stop_reason"]) == (4, "finished")


def test_nodes_may_die_join_or_be_incompatible(cluster, use_fake_trtexec, monkeypatch):
    ray_cluster, add_node = cluster
    arguments = use_fake_trtexec(make_cost_model(GAINS), build_s=1)
    add_node(0)
    removed_node, _ = add_node(), add_node()
    arguments += [
        make_sweep_flag(),
        "--tuningSearch=full",
        "--saveEngine=e.plan",
        f"--rayAddress={ray_cluster.address}",
    ]
    process = subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True)
    while process.poll() is None and len(fake_trtexec.read_builds(Path())) < 4:
        time.sleep(0.05)
    ray_cluster.remove_node(removed_node, allow_graceful=False)
    add_node()
    monkeypatch.setenv("FAKE_TRTEXEC_VERSION", "100000")
    add_node()
    log = process.communicate(timeout=400)[1]
    assert process.returncode == 0, log
    assert "left out: its version is 100000" in log
    assert [row["status"] for row in read_rows()] == ["ok"] * 16
    assert len({row["build_route"] for row in read_rows()}) == 16
    assert json.loads(Path("e.plan").read_text())["settings"][:2] == ["-a=on", "-b=on"]


def test_files_of_any_size_are_transferred_once_in_one_bundle(cluster, monkeypatch):
    import ray

    from autotune.execution.ray import serialization

    ray_cluster, add_node = cluster
    add_node(0)
    monkeypatch.setattr(serialization, "_CHUNK_BYTES", 7)
    contents = {Path(f"from{size}/same.npz"): bytes(range(size)) for size in (0, 7, 3, 4, 20)}
    for path, data in contents.items():
        path.parent.mkdir()
        path.write_bytes(data)
    (node := Path("node")).mkdir()
    with ray.init(ray_cluster.address):
        serializer = serialization.ArgumentSerializer(Path("scratch"))
        data, bundles = serializer.serialize_arguments(list(contents))
        assert len(bundles) == 1
        assert serializer.serialize_arguments([Path("from3/same.npz")])[1] == bundles
        received_paths = serialization.deserialize_arguments(data, bundles, node, node, node)
    assert [path.read_bytes() for path in received_paths] == list(contents.values())
    assert all(path.is_relative_to(node) for path in received_paths)


def test_a_task_gets_a_timeout_that_is_lowered_while_it_runs(cluster):
    from autotune.execution.ray.executor import RayExecutor

    ray_cluster, add_node = cluster
    add_node()
    options = parse_arguments(["--backend=cpu", f"--rayAddress={ray_cluster.address}"], Path.cwd())
    with (
        open_workers(options, print) as workers,
        RayExecutor.open_cluster(options, workers, print) as executor,
    ):
        timeouts = chain([3600, 3600], repeat(1))
        with pytest.raises(RouteError, match="timed out after 1 s"):
            executor.run_task(lambda: next(timeouts), time.sleep, 300)

"""Times each feature through the command and the Python API, at three sizes. Needs no GPU.

    python scripts/bench_features.py [FEATURE ...]

Builds are TensorRT-RTX's, and sweeps run on the cpu backend or the fake trtexec.
"""

import atexit
import os
import shutil
import sys
import tempfile
import time
from collections import deque
from functools import cache
from pathlib import Path

from bench_cpu import configure_fake_trtexec, time_command, write_large_cache

import autotune
from autotune.space.rewrite_knobs import REWRITES
from devtools import graphs
from devtools.commands import make_sweep_flag
from devtools.fake_trtexec.cost_model import make_cost_model
from devtools.ray_environment import create_ray_environment

MODEL = ("--onnx=model.onnx", "--loadInputs=samples")
SMALL_SPACE = "--tuneBuildRoutes=-cpu:optimization=[none|all]"
EVERY_REWRITE = " ".join(f"{knob.name}={knob.values[-1]}" for knob in REWRITES)
LAYER = """
    n# = LayerNormalization(x#, gain) j# = MatMul(n#, wj#) f# = Reshape(j#, cut)
    q#, k#, v# = Split<axis=2, num_outputs=3>(f#)
    Q# = Transpose<perm=[0,2,1,3]>(q#) K# = Transpose<perm=[0,2,3,1]>(k#)
    V# = Transpose<perm=[0,2,1,3]>(v#) s# = MatMul(Q#, K#) t# = Mul(s#, half) p# = Softmax(t#)
    a# = MatMul(p#, V#) b# = Transpose<perm=[0,2,1,3]>(a#) c# = Reshape(b#, back)
    h# = MatMul(c#, wh#) d# = Div(h#, root) e# = Erf(d#) g# = Add(e#, one) m# = Mul(h#, g#)
    y# = Mul(m#, half) first# = Gather<axis=1>(y#, zero) z# = Add(y#, first#) x@ = Add(z#, x#)"""


def save_transformer(layer_count, shapes=((2, 16, 64),) * 4, declared="2,16,64"):
    """Saves a model of 24 nodes per layer, and one request for each of `shapes`."""
    body = "".join(LAYER.replace("#", str(i)).replace("@", str(i + 1)) for i in range(layer_count))
    weights = {f"wj{i}": (64, 192) for i in range(layer_count)}
    weights |= {f"wh{i}": (64, 64) for i in range(layer_count)}
    scalars = {"half": 0.5, "root": 2**0.5, "one": 1.0, "zero": [0]}
    signature = f"(float[{declared}] x0) => (float[{declared}] x{layer_count})"
    shape_constants = {"gain": (64,), "cut": [0, 0, 6, 32], "back": [0, 0, 64]}
    graphs.save_model(signature, body, **shape_constants, **scalars, **weights)
    graphs.save_requests(shapes, name="x0")


def prepare_dry_run(route_count):
    program, flag = write_large_cache(1), make_sweep_flag(range(route_count.bit_length() - 1))
    keywords = {"trtexec": program.partition("=")[2], "search": "full"}
    arguments = [program, flag, "--tuningSearch=full", "--dryRun"]
    return arguments, lambda: deque(autotune.list_routes(flag.partition("=")[2], **keywords), 0)


def _make_run_calls(*arguments):
    arguments = [*MODEL, "--skipInference", "--saveEngine=e.plan", *arguments]
    return arguments, lambda: autotune.run(
        args=arguments[:-1], route=arguments[-1].partition("=")[2]
    )


def prepare_build(layer_count):
    save_transformer(layer_count)
    return _make_run_calls("--setBuildRoute=")


def prepare_rewrite_and_build(layer_count):
    save_transformer(layer_count)
    return _make_run_calls(
        "--saveOnnx=low.onnx", f"--setBuildRoute=-model:precision=fp16 {EVERY_REWRITE}"
    )


def _make_sweep_calls(*arguments):
    arguments = [*MODEL, "--backend=cpu", *arguments]
    return arguments, lambda: autotune.tune(args=arguments)


def prepare_default_job(layer_count):
    save_transformer(layer_count)
    return _make_sweep_calls("--maxBuilds=6")


def prepare_requests(count, *arguments):
    save_transformer(2, [(2, 16, 64)] * count)
    return _make_sweep_calls(SMALL_SPACE, *arguments)


def prepare_shapes(count):
    save_transformer(2, [(1, 1 + length, 64) for length in range(count)], "N,L,64")
    shape_flags = ("--minShapes=x0:1x1x64", f"--maxShapes=x0:2x{count}x64")
    return _make_sweep_calls(SMALL_SPACE, *shape_flags)


def prepare_output_size(megabytes):
    graphs.save_model(
        f"(float[{megabytes},256,1024] x) => (float[{megabytes},256,1024] y)", "y = Abs(x)"
    )
    graphs.save_requests([(megabytes, 256, 1024)] * 4)
    return _make_sweep_calls(SMALL_SPACE)


@cache
def _start_cluster():
    """Starts a head and two one-core nodes on loopback. Returns the --rayAddress flag."""
    os.environ.update(create_ray_environment(tempfile.mkdtemp()))
    from ray.cluster_utils import Cluster  # Ray reads the variables on import.

    cluster = Cluster(shutdown_at_exit=False)
    atexit.register(cluster.shutdown)
    for cores in (0, 1, 1):
        cluster.add_node(num_cpus=cores, include_dashboard=False, node_ip_address="127.0.0.1")
    return f"--rayAddress={cluster.address}"


def prepare_ray_requests(count):
    return prepare_requests(count, _start_cluster())


def prepare_weights(megabytes, *arguments):
    signature = f"(float[1,1024] x) => (float[1,{256 * megabytes}] y)"
    graphs.save_model(signature, "y = MatMul(x, w)", w=(1024, 256 * megabytes))
    graphs.save_requests([(1, 1024)] * 4)
    return _make_sweep_calls(SMALL_SPACE, *arguments)


def prepare_ray_weights(megabytes):
    return prepare_weights(megabytes, _start_cluster())


def _run_sweep(megabytes):
    """Runs a sweep that saves an e.plan of `megabytes`. Returns its --trtexec flag."""
    arguments = configure_fake_trtexec(make_cost_model(), engine_bytes=megabytes << 20)
    time_command(*arguments, make_sweep_flag("a"), "--saveEngine=e.plan")
    del os.environ["FAKE_TRTEXEC_ENGINE_BYTES"]
    return arguments[0]


def prepare_verify(megabytes):
    program = _run_sweep(megabytes)
    return [program, "--verifyEngine=e.plan"], lambda: autotune.verify("e.plan", args=[program])


def prepare_triton(megabytes):
    _run_sweep(megabytes)
    return ["--exportTriton=served"], lambda: autotune.load().export_triton("served")


def prepare_resume(row_count):
    arguments = [write_large_cache(row_count), "--continue", "--maxBuilds=2"]
    time_command(*arguments)
    return arguments, lambda: autotune.tune(args=arguments)


def prepare_report(row_count):
    write_large_cache(row_count)
    return ["--report=r.html"], lambda: autotune.load().report("r.html")


def prepare_table(row_count):
    write_large_cache(row_count)
    return ["--exportTable=t.csv"], lambda: autotune.load().export_table("t.csv")


def prepare_compare(row_count):
    write_large_cache(row_count)
    shutil.copy("best_config.json", "old.json")
    return ["--compareCache=old.json"], lambda: autotune.load().compare(autotune.load("old.json"))


LAYERS, ROWS = (2, 12, 120), (100, 10_000, 100_000)
FEATURES = {
    prepare_dry_run: (1 << 7, 1 << 13, 1 << 17),
    prepare_build: LAYERS,
    prepare_rewrite_and_build: LAYERS,
    prepare_default_job: LAYERS,
    prepare_requests: (4, 100, 1000),
    prepare_shapes: (2, 30, 300),
    prepare_output_size: (1, 10, 100),
    prepare_weights: (1, 10, 100),
    prepare_ray_weights: (1, 10, 100),
    prepare_ray_requests: (4, 100, 1000),
    prepare_verify: (1, 10, 100),
    prepare_triton: (1, 10, 100),
    prepare_resume: ROWS,
    prepare_report: ROWS,
    prepare_table: ROWS,
    prepare_compare: ROWS,
}

if __name__ == "__main__":
    os.environ["PYTHONPATH"] = sys.path[0]
    for feature, sizes in FEATURES.items():
        name = feature.__name__.removeprefix("prepare_")
        for size in sizes if name in (sys.argv[1:] or [name]) else ():
            with tempfile.TemporaryDirectory() as directory:
                os.chdir(directory)
                arguments, call_api = feature(size)
                (command_s, megabytes), start = time_command(*arguments), time.monotonic()
                call_api()
                print(
                    f"{name} of {size}: {command_s:.2f} s by the command "
                    f"({megabytes:.0f} MB), {time.monotonic() - start:.2f} s by the API",
                    flush=True,
                )
                os.chdir(Path(directory).parent)

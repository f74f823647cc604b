"""The measurements that need no GPU. Sweeps here run on the fake trtexec, so are simulated.

    python scripts/bench_cpu.py [SECTION ...]

The sections are start, resume, report, noise, kills, devices and requests.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from autotune.search.enumeration import iter_combinations
from devtools import fake_trtexec, graphs
from devtools.commands import COMMAND, make_sweep_flag, read_rows, read_winner
from devtools.fake_trtexec.cost_model import generate_cost_model, make_cost_model
from devtools.killing import run_sweep_with_kills
from devtools.simulation import create_space, run_noisy_sweep


def time_command(*arguments, stop_prefix=None):
    """Returns the duration in seconds and the peak RSS of any one process in MB.

    With `stop_prefix`, the command is killed at the first line that starts with it; RSS is None.
    """
    start_time, peak_bytes = time.monotonic(), 0
    output = (
        {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        if stop_prefix
        else {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    )
    with psutil.Popen([*COMMAND, *arguments], **output) as process:
        if stop_prefix:
            next(line for line in process.stdout if line.startswith(stop_prefix))
            process.kill()
            return time.monotonic() - start_time, None
        while process.poll() is None:
            try:
                peak_bytes = max(
                    peak_bytes, *(p.memory_info().rss for p in (process, *process.children(True)))
                )
            except psutil.Error:
                continue
            time.sleep(0.01)
    assert process.returncode == 0
    return time.monotonic() - start_time, peak_bytes / 1e6


def configure_fake_trtexec(cost_model, **variables):
    environment, arguments = fake_trtexec.write_inputs(Path.cwd(), cost_model, **variables)
    os.environ.update(environment)
    return arguments


def measure_start():
    program, _ = configure_fake_trtexec(make_cost_model(knobs=range(200)))
    Path("knobs.json").write_bytes(subprocess.check_output([*COMMAND, program, "--helpBuildRoute"]))
    dry_run_flags = ("--knobDatabase=knobs.json", "--dryRun", "--tuningSearch=full")
    print(f"--help: {time_command('--help', stop_prefix=b'Finds')[0]:.3f} s")
    seconds, _ = time_command(*dry_run_flags, make_sweep_flag(range(200)), stop_prefix=b"[0]")
    print(f"First of 2^200 routes: {seconds:.3f} s")
    for knobs in (14, 20):
        print(
            "Dry run of 2^{} routes: {:.2f} s, {:.0f} MB".format(
                knobs, *time_command(*dry_run_flags, make_sweep_flag(range(knobs)))
            )
        )


def write_large_cache(count):
    """Writes a cache of `count` copies of a real row. Returns the --trtexec flag to resume it."""
    cost_model = make_cost_model(knobs=range(17))
    program, model = configure_fake_trtexec(cost_model)
    time_command(program, model, make_sweep_flag(range(17)), "--tuningSearch=full", "--maxBuilds=2")
    header, rng, row = (
        Path("best_config.json").read_text().partition("\n")[0],
        random.Random(0),
        read_rows()[0],
    )
    with Path("best_config.json").open("w") as file:
        print(header, file=file)
        for index, route in zip(
            range(count), iter_combinations(create_space(cost_model)), strict=False
        ):
            times = dict.fromkeys(("gpu_time", "gpu_time_ms", "score"), rng.uniform(2, 3))
            print(json.dumps(row | times | {"iter": index, "build_route": str(route)}), file=file)
    return program


def measure_resume():
    seconds, _ = time_command(
        write_large_cache(100_000),
        "--continue",
        "--maxBuilds=200000",
        stop_prefix=b"Default engine",
    )
    print(f"Resuming 100,000 rows, until the baseline is timed again: {seconds:.2f} s")


def measure_report():
    write_large_cache(10_000)
    print(f"A report on 10,000 rows: {time_command('--report=r.html')[0]:.2f} s")


def measure_noise():
    for title, times, expected in (
        ("equal routes claim a gain", [0.5] * 48, range(1, 48)),
        ("select the route that is 2 % faster", [0.5] * 47 + [0.49], [47]),
    ):
        with ProcessPoolExecutor() as pool:
            winners = pool.map(
                run_noisy_sweep, [times] * 200, map(random.Random, range(1000, 1200))
            )
        print(f"{sum(index in expected for index in winners)} of 200 sweeps: {title}")


def measure_kills():
    def run_sweep(seed):
        (directory := Path(f"sweep{seed}").absolute()).mkdir()
        search = ("full", "mixed", "mixed-fast", "adaptive")[seed % 4]
        return run_sweep_with_kills(directory, search, random.Random(seed), max_kills=8)

    kill_count = sweep_count = 0
    with ThreadPoolExecutor(2) as pool:
        while kill_count < 200:
            kill_count += sum(
                pool.map(run_sweep, range(sweep_count, sweep_count := sweep_count + 4))
            )
    print(
        f"{kill_count} kills in {sweep_count} sweeps: no row lost or repeated, "
        "one winner, no orphan"
    )


def measure_devices():
    cost_model = generate_cost_model(10000)
    expressions = [
        f"{knob}=[{'|'.join(values)}]" for knob, values in cost_model.values.items() if values
    ]
    arguments = [
        *configure_fake_trtexec(cost_model, build_s=5),
        f"--tuneBuildRoutes={' '.join(expressions)}",
    ]
    for device_list in ("0,1,2,3,4,5,6,7", "0"):
        seconds, _ = time_command(*arguments, f"--devices={device_list}", stop_prefix=b"Racing")
        print(f"fast on {device_list}, up to the final benchmark: {seconds:.0f} s")


def measure_requests():
    graphs.save_model("(float[64,4096] x) => (float[64,4096] y)", "y = Tanh(x)")
    for count in (10, 1000):
        graphs.save_requests([(64, 4096)] * count)
        measurements = time_command(
            "--onnx=model.onnx", "--loadInputs=samples", "--backend=cpu", "--maxBuilds=1"
        )
        assert read_winner()["checked_on"]["real_requests"] == count
        print(
            "{} requests of 2 MB: {:.1f} s, at most {:.0f} MB in any process".format(
                count, *measurements
            )
        )


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = sys.path[0]
    sections = {
        section.__name__.removeprefix("measure_"): section
        for section in (
            measure_start,
            measure_resume,
            measure_report,
            measure_noise,
            measure_kills,
            measure_devices,
            measure_requests,
        )
    }
    for name in sys.argv[1:] or sections:
        with tempfile.TemporaryDirectory() as directory:
            os.chdir(directory)
            sections[name]()

import csv
import json
import os
import shlex
import shutil
from pathlib import Path

import polars as pl
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import autotune
from autotune.digest import compute_sha256
from autotune.report import triton
from devtools.commands import make_sweep_flag, run_command
from devtools.fake_trtexec.cost_model import make_cost_model

HOSTILE = '=1+1</script><img src=x onerror="document.title=1">\x1b[2J'


@pytest.fixture
def finished_sweep(use_fake_trtexec):
    """A finished sweep, in which one route failed with a hostile message."""
    arguments = use_fake_trtexec(
        make_cost_model(
            {"-a=on": -0.2, "-b=on": 0.1}, error_settings=["-c=on"], wrong_settings=["-d=on"]
        )
    )
    run_command(*arguments, make_sweep_flag(), "--saveEngine=e.plan")
    cache = Path("best_config.json")
    cache.write_text(cache.read_text().replace("Could not find", json.dumps(HOSTILE)[1:-1]))
    return arguments


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=executable, chromium_sandbox=os.getuid() != 0
        )
        yield chromium.new_context(offline=True).new_page()


def test_the_page_works_offline_sorts_and_keeps_text_as_text(finished_sweep, browser):
    run_command("--report=r.html")
    problems = []
    browser.on("pageerror", lambda error: problems.append(error))
    browser.on(
        "request", lambda request: problems.append(request) if "r.html" not in request.url else None
    )
    browser.goto(Path("r.html").absolute().as_uri())
    assert "1.22× faster" in browser.inner_text(".headline")
    assert (
        browser.locator(".chart .plot-container").count() == browser.locator(".chart").count() == 4
    )
    assert browser.inner_text("#routes tbody tr:first-child td:nth-child(2)") == "-a=on"
    browser.click("#routes th:nth-child(4) button")
    assert browser.inner_text("#routes tbody tr:first-child td:nth-child(2)") == "-b=on"
    browser.fill("#filter", "onerror")
    assert HOSTILE[:40] in browser.inner_text("#routes tbody")
    assert (browser.locator("img").count(), problems) == (0, [])
    assert (
        "Accuracy loss of y" in run_command(*shlex.split(browser.inner_text("#command"))[1:]).stdout
    )


@pytest.mark.parametrize("row_count", [0, 2])
@pytest.mark.parametrize("by_trtexec", [False, True])
def test_an_unfinished_sweep_or_trtexecs_has_a_page_and_no_winner(row_count, by_trtexec):
    header = {"argv": ["trtexec"], "tuning_expr": "-a=[0|1]"} | (
        {} if by_trtexec else {"format_version": 1}
    )
    row = {
        "iter": 0,
        "build_route": "-a=1",
        "crash": False,
        "error_message": "",
        "accuracy_loss": None,
        "gpu_time": 1,
    }
    Path("c.json").write_text(
        "".join(f"{json.dumps(line)}\n" for line in [header, *[row] * row_count]) + '{"it'
    )
    autotune.load("c.json").report("r.html")
    assert ("no final benchmark" if by_trtexec else "no winner yet") in Path("r.html").read_text()


def test_tables_have_a_column_for_each_knob_and_no_formula(finished_sweep):
    run_command("--exportTable=t.csv")
    run_command("--exportTable=t.parquet")
    frame = pl.read_parquet("t.parquet")
    assert frame.equals(autotune.load().table())
    assert frame.filter(pl.col("a") == "on")["gpu_time_ms"].item() == pytest.approx(1.64, abs=0.02)
    with Path("t.csv").open() as file:
        cells = [cell for line in csv.reader(file) for cell in line]
    assert any(cell.startswith("'=1+1") for cell in cells)
    assert not any(cell.startswith(("=", "-", "+", "@")) for cell in cells)


def test_two_sweeps_are_compared_by_route(finished_sweep, use_fake_trtexec):
    use_fake_trtexec(make_cost_model({"-a=on": -0.9}))
    run_command(*finished_sweep, make_sweep_flag("a"), "--tuningCacheFile=new.json")
    frame = autotune.load("new.json").compare(autotune.load())
    assert frame.row(0, named=True)["route"] == "-a=on"
    assert frame["speedup"][0] == pytest.approx(2.01, abs=0.03)
    assert frame["status_after"].null_count() == 3
    assert (
        "-d=on"
        in run_command("--tuningCacheFile=new.json", "--compareCache=best_config.json").stdout
    )


def read_triton_config(directory):
    return text_format.Parse(
        Path(directory, "config.pbtxt").read_text(), model_config_pb2.ModelConfig()
    )


def test_a_triton_export_fits_tritons_schema_and_adds_a_version(finished_sweep):
    for _ in range(2):
        run_command("--exportTriton=identity")
    assert Path("identity/2/model.plan").read_bytes() == Path("e.plan").read_bytes()
    parsed = read_triton_config("identity")
    assert (parsed.name, parsed.platform, list(parsed.input[0].dims)) == (
        "identity",
        "tensorrt_plan",
        [1, 16],
    )
    assert parsed.optimization.cuda.graphs


def test_triton_gets_the_tuned_settings_or_a_refusal():
    (engine := Path("e")).write_text("engine")
    tensor = {"name": 'a"\\é', "dtype": "float16", "shape": ["N"], "is_shape": False}
    winner = {
        "environment": {"edition": "TensorRT"},
        "engine_sha256": compute_sha256([engine]),
        "with_loader": {
            "runtime": {
                "-runtime:streams": "3",
                "-runtime:batch": "8",
                "-runtime:cuda_graph": "off",
            }
        },
        "signature": {"inputs": [tensor], "outputs": []},
        "use_profile": 0,
        "profiles": [{}, {}],
        "profile_of_shape": {"a:8": 1},
    }
    triton.export_triton_model(winner, engine, Path("m"))
    parsed = read_triton_config("m")
    assert (parsed.max_batch_size, parsed.instance_group[0].count) == (8, 3)
    assert list(parsed.instance_group[0].profile) == ["0", "1"]
    assert parsed.input[0].name == tensor["name"] and parsed.input[0].HasField("reshape")
    for change, message in (
        ({"environment": {"edition": "TensorRT-RTX"}}, "not of TensorRT-RTX"),
        ({"with_loader": {"runtime": {"-runtime:persistent_cache_ratio": "0.5"}}}, "cannot set"),
    ):
        with pytest.raises(autotune.TuneError, match=message):
            triton.export_triton_model(winner | change, engine, Path("refused"))
    assert not Path("refused").exists()

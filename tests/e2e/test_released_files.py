"""Files that version 0.4.2 wrote, with the fake trtexec, must open in this version.

In that sweep, -b=on won with a relative error of 0.005, and -c=on was rejected.
"""

import hashlib
import shutil
from pathlib import Path

import pytest

import autotune
from devtools.commands import ROOT, read_rows, read_winner, run_command
from devtools.fake_trtexec.cost_model import make_cost_model

EFFECTS = {"-a=on": -0.1, "-b=on": -0.3, "-c=on": -0.5}


@pytest.fixture
def restore_sweep(use_fake_trtexec):
    def restore_files(**faults):
        shutil.copytree(ROOT / "tests/released_sweep", ".", dirs_exist_ok=True)
        (directory := Path("best_config.state/engines")).mkdir()
        for engine in Path("fake_engines.jsonl").read_bytes().splitlines():
            (directory / f"{hashlib.sha256(engine).hexdigest()}.plan").write_bytes(engine)
        trtexec, _ = use_fake_trtexec(
            make_cost_model(EFFECTS, "abc", inaccurate_settings=["-b=on"], **faults)
        )
        return trtexec

    return restore_files


def test_report_and_table_have_every_row_and_the_winner(restore_sweep):
    restore_sweep()
    result = autotune.load("best_config.json")
    assert result.winner["build_route"] == "-a=off -b=on -c=off"
    assert result.table()["status"].to_list() == ["ok", "wrong_outputs", "ok", "ok"]
    result.report("report.html")
    assert "-b=on" in Path("report.html").read_text()


def test_verification_applies_the_current_rule(restore_sweep):
    trtexec = restore_sweep()
    engine = autotune.load("best_config.json").engine
    process = run_command(trtexec, f"--verifyEngine={engine}", exit_code=1)
    assert "times its rounding noise" in process.stderr
    process = run_command(trtexec, f"--verifyEngine={engine}", "--outputTolerance=*:0.01")
    assert "Verified" in process.stdout + process.stderr


@pytest.mark.parametrize(
    ("wrong_settings", "expected_route"),
    [([], "-a=off -b=off -c=on"), (["-c=on"], "-a=on -b=off -c=off")],
)
def test_resume_retries_rejected_routes_and_checks_the_winner(
    restore_sweep, wrong_settings, expected_route
):
    run_command(restore_sweep(wrong_settings=wrong_settings), "--continue")
    assert read_winner()["build_route"] == expected_route
    statuses = {row["build_route"]: row["status"] for row in read_rows()}
    assert len(statuses) == 4 and statuses["-a=off -b=on -c=off"] == "wrong_outputs"

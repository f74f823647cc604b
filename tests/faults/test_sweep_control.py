"""A sweep must run the requested routes and report only what it measured."""

import os
import shlex
from pathlib import Path

import onnx
import pytest

import autotune
from tests.faults import support

SWEEP = "--tuneBuildRoutes=-a=[on|off]"


def run_with_failing_default_route(message, build_duration_s=0):
    """Sweep -a with a trtexec that builds only -a=on, and otherwise fails with `message`."""
    shell_prefix = f"""case "$*" in
        *--loadEngine*|*--help*) ;;
        *-a=on*) sleep {build_duration_s} ;;
        *--onnx*) echo "[E] {message}" >&2; exit 1 ;;
    esac"""
    return support.run_command(*support.create_fake_trtexec(shell_prefix), SWEEP)


@pytest.mark.parametrize("kernel", [pytest.param("dense", id="control"), "sparse"])
def test_build_error_of_default_route_does_not_stop_the_sweep(kernel):
    """The word "sparse" contains "parse", but the error is not a parser error."""
    support.assert_success(run_with_failing_default_route(f"no {kernel} kernel"))
    assert autotune.load().winner["build_route"] == "-a=on"


@pytest.mark.slow
def test_failed_default_route_does_not_reduce_the_timeout_to_60_s():
    support.assert_success(run_with_failing_default_route("no kernel", build_duration_s=62))


def test_summary_does_not_claim_absence_of_gain_without_a_comparison():
    support.save_linear_model()
    process = support.run_on_cpu("--maxBuilds=1", "--report=report.html")
    support.require_success(process)
    texts = {"console": process.stdout, "report": Path("report.html").read_text()}
    claims = [name for name, text in texts.items() if "nothing to gain" in text.lower()]
    assert not claims, f"'nothing to gain' is in {claims}, but only the default route was built"


@pytest.mark.parametrize(
    "arguments",
    [
        {"route": support.FP16},
        {"route": support.FP16, "load_engine": None},
        {"set_build_route": support.FP16},
    ],
    ids=["control", "load_engine_none", "set_build_route"],
)
def test_run_builds_the_requested_route(arguments):
    support.save_linear_model()
    try:
        autotune.run("model.onnx", backend="cpu", save_onnx="converted.onnx", **arguments)
    except autotune.TuneError as error:
        # set_build_route may be refused in favour of the route parameter.
        assert "set_build_route" in arguments and "route" in str(error).lower()
    else:
        operators = [node.op_type for node in onnx.load("converted.onnx").graph.node]
        assert "Cast" in operators, f"the model is not converted to FP16: {operators}"


def test_trtexec_inherits_the_callers_pythonpath():
    log_path = Path("pythonpath.log").resolve()
    flags = support.create_fake_trtexec(f'echo "$PYTHONPATH" >> {shlex.quote(str(log_path))}')
    support.require_success(support.run_command(*flags, SWEEP))
    assert set(log_path.read_text().splitlines()) <= {"", os.environ.get("PYTHONPATH")}


def test_resuming_does_not_attribute_a_runtime_knobs_failure_to_the_build():
    shell_prefix = """case "$*" in
        *--infStreams=2*) echo "[E] no second stream" >&2; exit 1 ;;
    esac"""
    trtexec_flag, model = support.create_fake_trtexec(shell_prefix)
    expression = "-a=[on|off] -runtime:streams=[2|1]"
    autotune.tune(args=[trtexec_flag, model], expression=expression, search="full")
    # A failure in loading can have the status of a build error, as that of weight streaming does.
    header, first_row, *_ = Path("best_config.json").read_text().splitlines(keepends=True)
    assert "-a=on -runtime:streams=2" in first_row
    Path("best_config.json").write_text(header + first_row.replace('"crash","', '"build_error","'))
    statuses = {
        str(r.route): r.status for r in autotune.tune(args=[trtexec_flag], resume=True).rows
    }
    assert statuses["-a=on -runtime:streams=2"] == "build_error"
    assert statuses["-a=on -runtime:streams=1"] == "ok"

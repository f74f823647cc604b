import json
import re
import runpy
import shlex
from pathlib import Path

import jsonschema
import pytest

import autotune
from autotune.cli.demo import write_model
from devtools.commands import ROOT, has_gpu, run_command

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_readmes_commands_run():
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    commands = re.findall(r"^    (?:pip .* && )?trt-autotune (.*)", text, re.MULTILINE)
    assert len(commands) >= 4
    write_model(Path(), 1)
    for line in commands:
        arguments = shlex.split(line, comments=True)
        on_cpu = not has_gpu() and any(argument.startswith("--onnx") for argument in arguments)
        assert (
            "PASSED" in run_command(*arguments, *["--backend=cpu", "--maxBuilds=4"] * on_cpu).stdout
        )
    assert Path("model.plan").exists() and Path("report.html").exists()


def test_ci_runs_the_readmes_test_command():
    line = re.search(
        r"^    (pip .*pytest.*)", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    assert line[1] in (ROOT / ".ci/run").read_text()


def test_the_tables_match_the_declarations():
    for name, page in runpy.run_path(str(ROOT / "scripts/write_tables.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "winner", sorted(ROOT.glob("cache/*.winner.json")), ids=lambda path: path.name
)
def test_a_recorded_sweep_loads_every_row_and_matches_the_schema(winner):
    cache = winner.with_name(winner.name.replace(".winner", ""))
    validator = jsonschema.Draft202012Validator(
        json.loads((ROOT / "cache/schema.json").read_bytes())
    )
    lines = cache.read_bytes().splitlines()
    for document in (*lines, winner.read_bytes()):
        validator.validate(json.loads(document))
    result = autotune.load(cache)
    assert len(result.table()) == len(lines) - 1 == result.winner["routes"]
    result.report("r.html")
    assert "The layers that gained most" in Path("r.html").read_text(encoding="utf-8")

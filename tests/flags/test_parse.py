import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.errors import TuneError
from autotune.flags.outputs import check_outputs
from autotune.flags.parse import parse_arguments
from autotune.flags.resume import merge_resume_config
from autotune.flags.table import ALIASES, FLAGS, NO_EFFECT
from autotune.store.tensor_files import quote_name
from devtools import fake_trtexec

BASE_DIRECTORY = Path("/models")
NAMES = st.text("ab:/., *é", min_size=1, max_size=6).filter(str.strip)


def parse_flags(*arguments):
    return parse_arguments(arguments, BASE_DIRECTORY)


def test_every_flag_of_trtexec_is_known():
    known_flags = (
        fake_trtexec.PROGRAM.read_text().split('KNOWN_FLAGS = """')[1].split('"""')[0].split()
    )
    assert len(known_flags) > 100
    assert set(known_flags) <= {*FLAGS, *ALIASES, *NO_EFFECT}


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--saveEngin=a", "Did you mean --saveEngine"),
        ("--onnx a", "needs a value"),
        ("model.onnx", "Unexpected argument"),
        ("--jobs=0", "from 1 to"),
        ("--atol=nan --accuracyThreshold=1", "a number"),
        ("--verbose=false", "is a switch"),
        ("--onnx=a --onnx=b", "given twice"),
        ("--int8", "-model:source"),
        ("--calib=c", "-model:source"),
        ("--saveAllEngines", "needs --saveEngine"),
        ("--accuracyAlgorithm=l1 --accuracyThreshold=1 --atol=1", "belongs to"),
        ("--topP=1.5", "at most 1"),
        ("--temperature=0", "above 0"),
        ("--tuneBuildRoutes=-a=1 --skipInference", "must run its engines"),
        ("--tuneBuildRoutes=-a=1 --loadEngine=e", "belongs to a single run"),
        ("--tuneBuildRoutes=-a=1 --timeDeserialize", "belongs to a single run"),
        ("--tuneBuildRoutes=-a=1 --setBuildRoute=-a=1", "belongs to a single run"),
        ("--skipInference --dryRun", "belongs to a sweep"),
        ("--duration=-1", "Only a single run"),
        ("--profile=1 --minShapes=x:1", "no gaps"),
        ("--loadRefOutputs=y:y.bin", "need the --loadInputs"),
        ("--shapes=x:1x,y:2", "dimensions such as"),
        ("--devices=0,0", "each device once"),
    ],
)
def test_a_bad_command_names_its_cause(argv, message):
    with pytest.raises(TuneError, match=message):
        parse_flags(*argv.split())


def test_sizes_and_presets_have_trtexecs_units():
    config = parse_flags(
        "--memPoolSize=workspace:2,dlaSRAM:1.5K", "--maxAuxStreams=3", "--noCudaGraph"
    )
    assert config.build.mem_pool_size == {"workspace": 2 << 20, "dlaSRAM": 1536}
    assert config.presets == {
        "-builder:workspace": f"{2 << 20}B",
        "-builder:max_aux_streams": "3",
        "-runtime:cuda_graph": "off",
    }


def test_profiles_and_pairs_scope_the_flags_after_them():
    arguments = "--profile=1 --optShapes=x:2 --profile=0 --optShapes=x:1"
    arguments += " --refPair=0 --loadInputs=x:a --refPair=1 --loadRefOutputs=y:c --loadInputs=x:b"
    input_config = parse_flags(*arguments.split()).inputs
    assert [profile.opt for profile in input_config.profiles] == [{"x": (1,)}, {"x": (2,)}]
    assert input_config.sample_files[1].inputs == {"x": BASE_DIRECTORY / "b"}
    assert input_config.sample_files[1].outputs == {"y": BASE_DIRECTORY / "c"}


@given(st.dictionaries(NAMES, st.lists(st.integers(0, 999), max_size=4).map(tuple), min_size=1))
def test_shapes_round_trip(shapes):
    text = ",".join(
        f"{quote_name(k)}:{'x'.join(map(str, v)) or 'scalar'}" for k, v in shapes.items()
    )
    assert parse_flags(f"--shapes={text}").inputs.shapes == shapes


@given(st.dictionaries(NAMES, st.text("ab .é", min_size=1).map(lambda s: f"f{s}f"), min_size=1))
def test_recorded_arguments_mean_the_same_in_any_directory(files):
    text = ",".join(f"'{name}':{path}" for name, path in files.items())
    first = parse_flags(f"--loadInputs={text}", "--saveEngine=new.plan", "--timingCacheFile=t")
    assert first.inputs.sample_files[0].inputs == {
        name: BASE_DIRECTORY / path for name, path in files.items()
    }
    assert (
        replace(
            parse_arguments(first.arguments, Path("/elsewhere")),
            directory=BASE_DIRECTORY,
            cache=first.cache,
        )
        == first
    )


@given(st.sampled_from(sorted(FLAGS)), st.text(max_size=12))
def test_any_value_is_accepted_or_refused_cleanly(name, value):
    try:
        assert name in parse_flags(f"--{name}={value}").flag_names
    except TuneError as error:
        assert str(error)


def test_an_output_may_not_replace_an_input(tmp_path):
    with pytest.raises(TuneError, match="would overwrite --onnx"):
        check_outputs(parse_arguments(["--onnx=m.onnx", "--saveOnnx=./m.onnx"], tmp_path))
    with pytest.raises(TuneError, match="Cannot write --saveEngine"):
        check_outputs(parse_arguments(["--saveEngine=absent/e.plan"], tmp_path))


def test_resuming_accepts_new_budgets_and_refuses_flags_that_change_results():
    recorded = ["--onnx=/m", "--maxBuilds=5", "--seed=1", "--device=1"]
    current_config = parse_flags("--continue", "--maxBuilds=9", "--devices=0,2", "--seed=1")
    merged = merge_resume_config(recorded, None, BASE_DIRECTORY, current_config)
    assert (merged.max_builds, merged.devices, merged.seed) == (9, (0, 2), 1)
    with pytest.raises(TuneError, match=r"--seed would change.*--seed=1.*--seed=2"):
        merge_resume_config(recorded, None, BASE_DIRECTORY, parse_flags("--continue", "--seed=2"))
    with pytest.raises(TuneError, match="expression would change"):
        merge_resume_config(
            recorded, "-a=1", BASE_DIRECTORY, parse_flags("--continue", "--tuneBuildRoutes=-a=2")
        )


@pytest.mark.parametrize("argument", ["--trtexec=/p", "--staticPlugins=/p", "--plugins=/p", "--vc"])
def test_resuming_runs_no_code_that_only_the_cache_names(argument):
    with pytest.raises(TuneError, match="repeat these flags"):
        merge_resume_config(
            ["--onnx=/m", argument], None, BASE_DIRECTORY, parse_flags("--continue")
        )
    assert merge_resume_config(
        ["--onnx=/m", argument], None, BASE_DIRECTORY, parse_flags("--continue", argument)
    ).onnx


@pytest.mark.parametrize(
    "argv", [["--help"], ["--dryRun", "--tuneBuildRoutes=-builder:tf32=[on|off]"]]
)
def test_help_and_dry_runs_load_no_heavy_library(argv):
    code = f"import sys; from autotune.cli.main import main; main({argv}); print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "autotune.flags.table" in module_names
    assert not {"numpy", "onnx", "polars", "rich", "tensorrt_rtx", "psutil"} & set(module_names)

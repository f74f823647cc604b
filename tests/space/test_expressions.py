import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.errors import TuneError
from autotune.space.backend_knobs import TENSORRT
from autotune.space.database import format_database, parse_database
from autotune.space.default import create_default_space
from autotune.space.expression import MAX_BYTES, parse_expression, parse_route, read_route_file
from autotune.space.knobs import ON_OFF, Knob
from autotune.space.model_knobs import KNOBS as MODEL
from devtools.commands import ROOT

PROJECT_KNOBS = {knob.name: knob for knob in (*MODEL, *TENSORRT)}
KNOBS = {
    k.name: k
    for k in (
        Knob("-a", ON_OFF, "on", ""),
        Knob("-b", tuple("012"), "1", ""),
        Knob("-n", (), "8", ""),
    )
}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("  ", "empty"),
        ("-a", "no '='"),
        ("-aa=on", r"Unknown knob: -aa\. Did you mean -a"),
        ("-a=x[on]", "format"),
        ("-a=[on]x", "format"),
        ("-a=[on -b=1", "format"),
        ("-n=[1|...]", "Unbounded"),
        ("-a=[|]", "Empty value list"),
        ("-n=[1|01]", "Duplicate value"),
        ("-a=[on|maybe]", "one of on, off"),
        ("-n=int32_t", "a whole number"),
        ("-a=on -a=off", "Repeated knob"),
        ("[" * (MAX_BYTES + 1), "at most"),
        ("[" * MAX_BYTES, "no '='"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_expression_names_its_cause(text, message):
    with pytest.raises(TuneError, match=message):
        parse_expression(text, KNOBS)


def test_a_compiler_knob_on_a_library_without_them_says_which_has_them():
    with pytest.raises(TuneError, match=r"TensorRT 11\.1"):
        parse_expression("-kgen:tiling=[0|1]", PROJECT_KNOBS)


def test_a_route_has_no_lists():
    assert parse_route("-b=2 -a=OFF", KNOBS) == ("-b=2", "-a=off")
    with pytest.raises(TuneError, match="one value"):
        parse_route("-b=[2]", KNOBS)


@given(
    st.lists(st.integers(-99, 99), min_size=1, max_size=4, unique=True),
    st.sampled_from([" ", "\t", "\r\n", "\n\n", " # why [not] -a=off\r\n"]),
    st.sampled_from(["", " ", "\n"]),
    st.sampled_from(["", "\ufeff"]),
)
def test_a_route_file_reads_the_same_however_it_is_saved(
    numbers, separator, padding, byte_order_mark
):
    value_list = f"{padding}|{padding}".join(map(str, numbers))
    Path("r.txt").write_bytes(
        f"{byte_order_mark}{separator}-a=[ON|off]{separator}-n=[{padding}{value_list}]{separator}-b=2{separator}".encode()
    )
    space = parse_expression(read_route_file(Path("r.txt")), KNOBS)
    assert space.choices == {"-a": ON_OFF, "-n": tuple(map(str, numbers)), "-b": ("2",)}
    assert space.fixed == {"-b"}


@given(st.text("-abn=[]|01 on", max_size=16))
def test_an_expression_is_refused_or_survives_printing(text):
    try:
        space = parse_expression(text, KNOBS)
    except TuneError:
        return
    assert parse_expression(str(space), KNOBS) == space


@pytest.mark.parametrize("path", sorted((ROOT / "routes").iterdir()), ids=lambda path: path.stem)
def test_a_bundled_route_file_is_found_by_name(path):
    assert parse_expression(read_route_file(Path(path.stem)), PROJECT_KNOBS).variable


def test_the_database_is_read_from_among_trtexecs_banners():
    allowed = {"-k": "[on|off]", "-open": "[1|2|...]", "-int": "int", "-cask:fp16_acc": "[on|off]"}
    entries = [
        {"option": k, "allowed_values": f"{k}={v}", "default_value": "1"}
        for k, v in allowed.items()
    ]
    document = json.dumps({"tuner_version": "2.1", "tuner_options": [*entries, {"help": 3}]})
    version, knobs = parse_database(f"&&&& RUNNING [v1] {{x}}\n{document}\n&&&& PASSED")
    assert version == "2.1"
    assert [(k.values, k.lossy) for k in knobs] == [
        (ON_OFF, False),
        ((), False),
        ((), False),
        (ON_OFF, True),
    ]
    database_text = format_database({knob.name: knob for knob in knobs}, version, "k")
    assert parse_database(database_text) == ("2.1", knobs[:1])


def test_the_default_space_is_lossless_and_keeps_the_deployment_unless_requested():
    def get_default_choices(**keywords):
        return create_default_space(
            PROJECT_KNOBS, **{"skip": (), "lossy": False, "precisions": ()} | keywords
        ).choices

    assert "-model:attention" in get_default_choices()
    assert not any(PROJECT_KNOBS[name].lossy for name in get_default_choices())
    assert not any(PROJECT_KNOBS[name].is_opt_in for name in get_default_choices(lossy=True))
    assert get_default_choices(lossy=True)["-model:precision"] == ("source", "fp16", "bf16")
    assert get_default_choices(precisions=("fp16",))["-model:precision"] == ("source", "fp16")
    assert "-builder:tf32" not in get_default_choices(skip=["-builder:tf32"])

"""trtexec's tuning expressions: `-a=[on|off] -b=7`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from autotune.errors import TuneError, format_suggestion, truncate_text
from autotune.space.knobs import Knob, Stage, get_stage
from autotune.space.routes import Route, Space

MAX_BYTES = 1 << 20
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The bundled route files are inside the package in a wheel, and next to it in a checkout.
_ROUTE_DIRECTORIES = (_PACKAGE_DIRECTORY / "routes", _PACKAGE_DIRECTORY.parent / "routes")
_TOKEN = re.compile(r"(?:\[[^\[\]]*\]|\S)+")


def read_route_file(path: Path) -> str:
    """Returns the expression in `path`, on one line and without comments.

    A `path` that does not exist and has no suffix may name a bundled route file.
    """
    try:
        if not path.exists() and not path.suffix:
            bundled_paths = (directory / f"{path.name}.txt" for directory in _ROUTE_DIRECTORIES)
            path = next(filter(Path.is_file, bundled_paths), path)
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TuneError(f"Cannot read the route file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise TuneError(f"The route file {path} is not UTF-8 text. Save it as UTF-8.") from None
    _check_size(text)
    return " ".join(re.sub(r"(?:^|(?<=[\s\]]))#.*", "", text).split())


def parse_expression(text: str, knobs: Mapping[str, Knob]) -> Space:
    choices: dict[str, tuple[str, ...]] = {}
    fixed_names = set()
    for token in _split_tokens(text):
        name, separator, value = token.partition("=")
        if not separator:
            raise _make_expression_error(
                "Invalid expression (no '=')", token, "Write -knob=value or -knob=[a|b]"
            )
        if name in choices:
            raise _make_expression_error(
                "Repeated knob", name, "Give all of its values in one list"
            )
        knob = find_knob(name, knobs)
        if "[" in value or "]" in value:
            choices[name] = _parse_value_list(knob, value, token)
        else:
            choices[name] = (knob.normalize_value(value),)
            fixed_names.add(name)
    if not choices:
        raise TuneError("The tuning expression is empty. Name a knob, or leave the flag out.")
    return Space(knobs, choices, frozenset(fixed_names))


def parse_route(text: str, knobs: Mapping[str, Knob]) -> Route:
    if not text.strip():
        return Route()
    space = parse_expression(text, knobs)
    for name in space.variable:
        raise _make_expression_error(
            "A route has one value for each knob", name, "Use --tuneBuildRoutes"
        )
    return space.default_route


def find_knob(name: str, knobs: Mapping[str, Knob]) -> Knob:
    if name in knobs:
        return knobs[name]
    remedy = format_suggestion(name, knobs)
    has_compiler_knobs = any(knob.stage is Stage.COMPILER for knob in knobs.values())
    if get_stage(name) is Stage.COMPILER and not has_compiler_knobs:
        remedy += (
            " This library has no compiler knobs: they need data-centre TensorRT 11.1 or later "
            "on Linux. For --dryRun, --knobDatabase can supply them."
        )
    raise TuneError(f"Unknown knob: {truncate_text(name)}.{remedy or ' See --helpBuildRoute.'}")


def list_knob_names(text: str) -> list[str]:
    return [token.partition("=")[0] for token in _split_tokens(text)]


def _split_tokens(text: str) -> list[str]:
    _check_size(text)
    return _TOKEN.findall(" ".join(text.split()).replace(" =", "=").replace("= [", "=["))


def _parse_value_list(knob: Knob, value: str, token: str) -> tuple[str, ...]:
    if not re.fullmatch(r"\[[^\[\]]*\]", value):
        raise _make_expression_error(
            "Invalid expression format", token, "Write a list as -knob=[a|b]"
        )
    items = [item for part in value[1:-1].split("|") if (item := part.strip())]
    if "..." in items:
        raise _make_expression_error("Unbounded expression not allowed", token, "List each value")
    if not items:
        raise _make_expression_error(
            "Empty value list in expression", token, "List at least one value"
        )
    values: dict[str, None] = {}
    for item in map(knob.normalize_value, items):
        if item in values:
            raise _make_expression_error(
                f"Duplicate value '{truncate_text(item)}' in expression", token, "List it once"
            )
        values[item] = None
    return tuple(values)


def _make_expression_error(problem: str, token: str, remedy: str) -> TuneError:
    return TuneError(f"{problem}: {truncate_text(token)}. {remedy}.")


def _check_size(text: str) -> None:
    if len(text) > MAX_BYTES:
        raise TuneError(f"A tuning expression may have at most {MAX_BYTES} characters.")

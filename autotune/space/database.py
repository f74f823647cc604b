"""TensorRT's database of compiler knobs, in the JSON that --helpBuildRoute prints."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path

from autotune.errors import TuneError
from autotune.space.expression import find_knob
from autotune.space.knobs import Knob, Stage, get_stage, normalize_integer

# The database does not mark the knobs that change the arithmetic, so they are matched by name.
_LOSSY_NAME_PATTERN = re.compile(
    r"(fp16|bf16|fp8|half)_?acc|fast_?math|approx|low_?prec|flush_?denorm|ftz"
)


def _parse_token(text: str) -> str:
    if text.split() != [text] or text == "int32_t":
        raise ValueError("a value with no whitespace")
    return text


def parse_database(text: str) -> tuple[str, tuple[Knob, ...]]:
    """Returns the tuner's version and its knobs. trtexec's banners may surround the JSON."""
    json_start = re.search(r"^\s*\{", text, re.MULTILINE)
    try:
        document, _ = json.JSONDecoder().raw_decode(text, json_start.end() - 1 if json_start else 0)
        entries = [entry for entry in document["tuner_options"] if entry.get("option")]
        knobs = [
            _create_knob(entry) for entry in entries if get_stage(entry["option"]) is Stage.COMPILER
        ]
        return str(document.get("tuner_version", "unknown")), tuple(knobs)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise TuneError(
            f"The knob database is not what --helpBuildRoute prints ({error}). Save it again."
        ) from None


def read_database(path: Path) -> tuple[str, tuple[Knob, ...]]:
    try:
        return parse_database(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        raise TuneError(f"Cannot read --knobDatabase as UTF-8 text: {error}.") from None


def _create_knob(entry: Mapping[str, object]) -> Knob:
    name, allowed_values, default, help = (
        value if isinstance(value := entry.get(key), str) else ""
        for key in ("option", "allowed_values", "default_value", "help")
    )
    list_match = re.search(r"\[(.*)\]", allowed_values)
    values: tuple[str, ...] = ()
    if list_match and "..." not in allowed_values:
        values = tuple(filter(None, map(str.strip, list_match[1].split("|"))))
    syntax = (
        normalize_integer
        if re.search(r"=\s*(u?int(32_t|64_t)?$|\[-?\d)", allowed_values)
        else _parse_token
    )
    return Knob(
        name, values, default, help, lossy=bool(_LOSSY_NAME_PATTERN.search(name)), syntax=syntax
    )


def format_database(knobs: Mapping[str, Knob], version: str, name: str | None) -> str:
    """Returns the JSON for all `knobs`, or only for `name`, whose leading dash is optional."""
    selected_knobs = [find_knob(f"-{name.removeprefix('-')}", knobs)] if name else knobs.values()
    entries = [
        {
            "option": knob.name,
            "allowed_values": f"{knob.name}={format_allowed_values(knob)}",
            "default_value": knob.default,
            "help": knob.help,
        }
        for knob in selected_knobs
    ]
    return json.dumps({"tuner_version": version, "tuner_options": entries}, indent=2)


def format_allowed_values(knob: Knob) -> str:
    if knob.values:
        return f"[{'|'.join(knob.values)}]"
    return "int" if knob.syntax is normalize_integer else "string"

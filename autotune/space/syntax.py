"""The syntax of flag values. A parser's ValueError describes the expected value."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from autotune.config import Shape, TensorFiles

MAX_INT32 = 2**31 - 1

_UNITS = {"b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
# A quoted name may contain commas. Any name may contain colons, so the last colon ends it,
# unless a quoted value follows. A quoted value may contain both.
_ENTRY = re.compile(r"\s*(?:'([^']*)'\s*|([^,]*)):([^,]*)(?:,|$)")
_QUOTED_ENTRY = re.compile(r"\s*(?:'([^']*)'\s*|([^,']*)):'(.*?)'(?:,|$)")

# The tactic sources and preview features of TensorRT 8.
_REMOVED_SWITCHES = (
    *("cublas", "cublaslt", "cublas_lt", "cudnn"),
    *("profilesharing0806", "fasterdynamicshapes0805", "disableexternaltacticsourcesforcore0805"),
)


def parse_text(value: str) -> str:
    return value


def make_integer_parser(minimum: int = 0, maximum: int = MAX_INT32) -> Callable[[str], int]:
    def parse_value(value: str) -> int:
        if not re.fullmatch(r"[+-]?[0-9]{1,19}", value) or not minimum <= int(value) <= maximum:
            raise ValueError(f"a whole number from {minimum} to {maximum}")
        return int(value)

    return parse_value


def make_float_parser(
    minimum: float = 0, maximum: float = math.inf, exclude_minimum: bool = False
) -> Callable[[str], float]:
    def parse_value(value: str) -> float:
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        is_in_range = math.isfinite(number) and minimum <= number <= maximum
        if not is_in_range or (exclude_minimum and number == minimum):
            lower_bound = f"{'above' if exclude_minimum else 'of at least'} {minimum:g}"
            upper_bound = f" and at most {maximum:g}" if maximum < math.inf else ""
            raise ValueError(f"a number {lower_bound}{upper_bound}")
        return number

    return parse_value


def make_choice_parser(*allowed: str, **aliases: str) -> Callable[[str], str]:
    canonical_names = {name.lower(): name for name in allowed} | aliases

    def parse_value(value: str) -> str:
        if value.lower() not in canonical_names:
            raise ValueError(f"one of {', '.join(allowed)}")
        return canonical_names[value.lower()]

    return parse_value


def make_list_parser(
    parse_item: Callable[[str], object] = parse_text,
) -> Callable[[str], tuple[object, ...]]:
    return lambda value: tuple(parse_item(part.strip()) for part in value.split(","))


def make_size_parser(default_unit_bytes: int = 1) -> Callable[[str], int]:
    """Returns a parser of sizes in bytes. A number with no unit counts `default_unit_bytes`."""

    def parse_value(value: str) -> int:
        match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)(?:(b)|([kmg])(?:i?b)?)?", value.lower())
        if not match:
            raise ValueError("a size such as 512M or 2G")
        return int(float(match[1]) * _UNITS.get(match[2] or match[3], default_unit_bytes))

    return parse_value


def make_format_parser(*allowed: str) -> Callable[[str], tuple[str, ...]]:
    """Returns a parser of `FORMAT[+FORMAT]`."""

    def parse_value(value: str) -> tuple[str, ...]:
        if ":" in value:
            raise ValueError(
                f"the format alone, as in {value.partition(':')[2]}. The model sets the types"
            )
        return tuple(map(make_choice_parser(*allowed), value.split("+")))

    return parse_value


def make_switch_parser(*allowed: str) -> Callable[[str], dict[str, bool]]:
    """Returns a parser of `+NAME,-NAME`, which maps each name to whether it is enabled."""

    def parse_value(value: str) -> dict[str, bool]:
        parts = [part.strip() for part in value.split(",")]
        if not all(part.startswith(("+", "-")) for part in parts):
            raise ValueError(f"+NAME or -NAME for any of {', '.join(allowed)}")
        if removed_switches := [part for part in parts if part[1:].lower() in _REMOVED_SWITCHES]:
            raise ValueError(
                f"the flag without {removed_switches[0]}, which TensorRT no longer has"
            )
        return {make_choice_parser(*allowed)(part[1:]): part[0] == "+" for part in parts}

    return parse_value


def _split_entries(value: str, expected_format: str) -> Iterator[tuple[str, str]]:
    offset, seen_names = 0, set[str]()
    while offset < len(value) or not seen_names:
        match = _QUOTED_ENTRY.match(value, offset) or _ENTRY.match(value, offset)
        name = match and (match[1] or (match[2] or "").strip())
        if not match or not name:
            raise ValueError(expected_format)
        if name in seen_names:
            raise ValueError(f"each name once ({name} is repeated)")
        seen_names.add(name)
        yield name, match[3].strip()
        offset = match.end()


def make_mapping_parser(
    parse_item: Callable[[str], object],
    expected_format: str,
    parse_key: Callable[[str], str] = parse_text,
) -> Callable[[str], dict[str, object]]:
    """Returns a parser of `NAME:VALUE,...`. `expected_format` is its message for bad syntax."""
    return lambda value: {
        parse_key(name): parse_item(part) for name, part in _split_entries(value, expected_format)
    }


def parse_shape(value: str) -> Shape:
    if value.lower() in ("", "scalar"):
        return ()
    # The values of a shape tensor may be negative.
    if not re.fullmatch(r"-?[0-9]{1,10}(?:[xX×]-?[0-9]{1,10})*", value):
        raise ValueError("dimensions such as 1x3x224x224, or scalar")
    return tuple(map(int, re.split("[xX×]", value)))


parse_shapes = make_mapping_parser(parse_shape, "NAME:1x3x224x224,...")


def parse_path(value: str) -> Path:
    if not value or "\0" in value:
        raise ValueError("a path")
    return Path(value)


parse_files = make_mapping_parser(parse_path, "NAME:FILE,...")


def parse_tensor_files(value: str) -> TensorFiles:
    """Parses `NAME:FILE,...`, or the path of one .npz file or of a directory of them."""
    if ":" not in value or (value.startswith(("/", "./", "../")) and ":/" not in value):
        return parse_path(value)
    return {
        name: parse_path(part)
        for name, part in _split_entries(value, "NAME:FILE,..., or a directory")
    }


def parse_devices(value: str) -> tuple[int, ...] | None:
    """Returns the device indices, or None for `all`."""
    if value.lower() == "all":
        return None
    device_indices = tuple(make_integer_parser()(part.strip()) for part in value.split(","))
    if len(set(device_indices)) < len(device_indices):
        raise ValueError("each device once")
    return device_indices


def parse_objective(value: str) -> tuple[str, float]:
    """Returns the `goal` and the `percentile` of an Objective."""
    if value.lower() in ("latency", "throughput"):
        return value.lower(), 50.0
    if not re.fullmatch(r"[pP][1-9][0-9]?(\.[0-9]+)?", value):
        raise ValueError("latency, throughput, or a percentile such as p99")
    return "tail", float(value[1:])


def parse_function_name(value: str) -> str:
    if not re.fullmatch(r"[\w.]+:\w+", value):
        raise ValueError("module:name")
    return value


def parse_streaming_budget(value: str) -> str:
    """Returns -2 (off), -1 (automatic), a percentage such as 50%, or a size in bytes."""
    try:
        if value.endswith("%"):
            return f"{make_float_parser(0, 100)(value[:-1]):g}%"
        return value if value in ("-1", "-2") else str(make_size_parser()(value))
    except ValueError:
        raise ValueError("-2 (off), -1 (automatic), a share such as 50%, or a size") from None

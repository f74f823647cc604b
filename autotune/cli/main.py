"""The entry point: exit codes, signals and banners. Each mode imports only what it needs."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from autotune.cli.console import print_event, print_message
from autotune.cli.help import format_help
from autotune.config import TuneConfig
from autotune.errors import TuneError, escape_controls
from autotune.flags.parse import parse_arguments
from autotune.flags.rules import READING_FLAGS

_BANNER = "&&&& {} TensorRT.trtexec # trt-autotune"


class Terminated(BaseException):
    """Raised on SIGTERM, so that a sweep stops as it does on KeyboardInterrupt."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        return _dispatch_command(parse_arguments(arguments or ["--help"], Path.cwd()))
    except TuneError as error:
        print_message(f"[E] {error}")
        if not any(argument.startswith(("--dryRun", "--helpBuildRoute")) for argument in arguments):
            print(_BANNER.format("FAILED"))
        return 1
    except (KeyboardInterrupt, Terminated) as interrupt:
        is_verifying = any(argument.startswith("--verifyEngine") for argument in arguments)
        hint = "" if is_verifying else " A sweep can be resumed with --continue."
        print_message(f"Stopped.{hint}")
        return 128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT)
    except BrokenPipeError:
        # The reader has exited, as `| head` does. Python's flush at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _raise_terminated(*_: object) -> None:
    raise Terminated


def _dispatch_command(config: TuneConfig) -> int:
    flags = config.flag_names
    if "help" in flags:
        print(format_help())
    elif "helpBuildRoute" in flags:
        from autotune.tuning.listing import format_knob_help

        print(format_knob_help(config, print_event))
    elif "dryRun" in flags:
        _print_routes(config)
    else:
        from autotune.cli import commands

        if "doctor" in flags:
            return commands.run_doctor(config)
        has_model = config.onnx or flags & {"continue", "demo"}
        if "verifyEngine" in flags or (flags & set(READING_FLAGS) and not has_model):
            commands.read_sweep(config)
        elif config.is_single_run:
            commands.run_single_route(config)
        else:
            commands.run_tuning(config)
        print(_BANNER.format("PASSED"))
    return 0


def _print_routes(config: TuneConfig) -> None:
    from autotune.tuning.listing import list_routes

    if config.resume:
        from autotune.tuning.tuner import load_recorded_config

        config, _ = load_recorded_config(config)
    note, routes = list_routes(config, print_event)
    print_message(f"--dryRun: {note}")
    lines = (f"[{index}]:{' '.join(route)}\n" for index, route in enumerate(routes))
    chunk_size = 1  # The first route is flushed alone, so that it appears immediately.
    while text := "".join(islice(lines, chunk_size)):
        sys.stdout.write(text if text.replace("\n", "").isprintable() else escape_controls(text))
        sys.stdout.flush()
        chunk_size = 1024

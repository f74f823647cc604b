"""The text of --help."""

from autotune.flags.table import SECTIONS, Flag, Trait

_USAGE = """\
Finds the fastest correct TensorRT engine for an ONNX model.

  trt-autotune --onnx=model.onnx --loadInputs=samples/ --saveEngine=model.plan
  trt-autotune --onnx=model.onnx --tuneBuildRoutes="-builder:max_aux_streams=[0|4]"
  trt-autotune --continue
"""


def format_flag(flag: Flag) -> str:
    value = f"={flag.value}" if flag.value else ""
    return f"--{flag.name}{f'[{value}]' if flag.has_trait(Trait.MAY_BE_EMPTY) else value}"


def format_help() -> str:
    lines = [_USAGE]
    for title, flags in SECTIONS.items():
        lines += [f"{title}:", *(f"  {format_flag(flag):36} {flag.help}" for flag in flags), ""]
    return "\n".join(lines)

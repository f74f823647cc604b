"""Writes docs/flags.md and docs/knobs.md from the declarations. A test checks that they match."""

from pathlib import Path

from autotune.cli.help import format_flag
from autotune.flags.table import ALIASES, NO_EFFECT, REMOVED, SECTIONS
from autotune.space.backend_knobs import BY_NAME
from autotune.space.database import format_allowed_values
from autotune.space.model_knobs import KNOBS

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
# The flags that the GPU tests and benchmarks use.
GPU_TESTED_FLAGS = """
onnx loadInputs shapes minShapes optShapes maxShapes profile useProfile tuneBuildRoutes tuningSearch
objective saveEngine tuningCacheFile jobs setBuildRoute loadEngine skipInference
warmUp duration iterations sleepTime idleTime noTF32 allowWeightStreaming inputIOFormats
outputIOFormats stripAllWeights tempdir tempfileControls infStreams persistentCacheRatio
weightStreamingBudget noCudaGraph noSpinWait threads includeDataTransfers exposeDMA useManagedMemory
allocationStrategy refitFromOnnx avgRuns exportTimes dumpOutput exportOutput dumpRawBindingsToFile
dumpProfile exportProfile dumpLayerInfo exportLayerInfo dumpRefit timeRefit
timeDeserialize doctor verbose loadRefOutputs dumpOptimizationProfile fp16 baselineEngine saveOnnx
accuracyAlgorithm accuracyThreshold topK memPoolSize maxAuxStreams builderOptimizationLevel refit
sparsity timingCacheFile directIO tacticSources tilingOptimizationLevel l2LimitForTiling avgTiming
maxTactics noBuilderCache noCompilationCache monitorMemory profilingVerbosity percentile
"""


def _format_row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _format_flag_names(names) -> str:
    return ", ".join(f"`--{name}`" for name in names)


def render_flags_page() -> str:
    lines = [
        "# Flags",
        "",
        "The last column says whether the flag has been run on a GPU, with TensorRT-RTX 1.4. The",
        "others are tested on the CPU or not at all: no DLA, plugin or lean runtime was at hand.",
        "A flag that the backend cannot serve is refused by name. `--trtexec` passes it through.",
        "So are the flags that save debug tensors on TensorRT-RTX 1.4, whose engines report none.",
    ]
    for title, section in SECTIONS.items():
        lines += ["", f"## {title}", "", _format_row("Flag", "Meaning", "GPU"), "|---|---|---|"]
        for flag in section:
            gpu_cell = "yes" if flag.name in GPU_TESTED_FLAGS.split() else ""
            lines.append(_format_row(f"`{format_flag(flag)}`", flag.help, gpu_cell))
    aliases = ", ".join(f"`--{alias}` for `--{name}`" for alias, name in ALIASES.items())
    lines += ["", "## Older flags", "", f"- Other spellings: {aliases}."]
    lines += [f"- Accepted with no effect, as in trtexec: {_format_flag_names(NO_EFFECT)}."]
    return "\n".join(
        [*lines, f"- Refused, with the way forward: {_format_flag_names(REMOVED)}.", ""]
    )


def render_knobs_page() -> str:
    lines = [
        "# Knobs",
        "",
        "`--helpBuildRoute` lists those that your backend offers, with its compiler knobs. "
        "A *lossy*",
        "knob changes the arithmetic. A knob *by name* changes how the engine is deployed, "
        "and never",
        "joins the default space.",
        "",
        _format_row("Knob", "Values", "Default", "Kind", "Meaning"),
        "|---|---|---|---|---|",
    ]
    for knob in (*KNOBS, *BY_NAME.values()):
        kind = "lossy" * knob.lossy + "by name" * knob.is_opt_in
        values = format_allowed_values(knob)
        cells = (f"`{knob.name}`", f"`{values}`", f"`{knob.default}`", kind, knob.help)
        lines.append(_format_row(*cells))
    return "\n".join([*lines, ""])


PAGES = {"flags.md": render_flags_page, "knobs.md": render_knobs_page}

if __name__ == "__main__":
    for name, render_page in PAGES.items():
        (DOCS_DIRECTORY / name).write_text(render_page(), encoding="utf-8")

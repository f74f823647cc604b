"""The graph rewrites, each declared once as a knob. Importing this loads no heavy library."""

from __future__ import annotations

from dataclasses import dataclass, replace

from autotune.space.knobs import Knob


@dataclass(frozen=True)
class Rewrite(Knob):
    """A knob that modules of `autotune.model.rewrites` implement."""

    modules: tuple[str, ...] = ()  # In the order of application.


def _define_rewrite(name: str, help: str, *variants: str, lossy: bool = False) -> Rewrite:
    """Returns the knob `-model:NAME`, implemented by the module `name`."""
    values = ("off", *(variants or ("on",)))
    return Rewrite(f"-model:{name}", values, "off", help, lossy=lossy, modules=(name,))


CONSTANT_FOLDING = replace(
    _define_rewrite(
        "fold_constants", "Compute constants and shapes ahead. Every rewrite implies this."
    ),
    modules=(
        "fold_constants",
        "flat_softmax",
        "row_gathers",
        "constant_reshapes",
        "flat_gemm",
        "fold_scales",
    ),
)

# In the order of application.
REWRITES: tuple[Rewrite, ...] = (
    CONSTANT_FOLDING,
    _define_rewrite("merge_pads", "Move Pad nodes into the convolutions that read them."),
    _define_rewrite("normalisation", "Spelled-out layer normalisation as the one operator."),
    _define_rewrite("drop_guards", "Attention under open shapes without its test for NaN."),
    _define_rewrite("attention", "Attention with one scale and the smallest mask."),
    _define_rewrite(
        "tanh_gelu", "GELU by tanh instead of Erf, or the same by Exp.", "on", "exp", lossy=True
    ),
    _define_rewrite("prune_rows", "Compute only the token that is read from the last layer."),
    _define_rewrite("merge_projections", "Queries, keys and values from one MatMul with one bias."),
    _define_rewrite("patch_matmul", "A convolution over separate patches as a MatMul."),
    _define_rewrite(
        "upsample_matmul", "A transposed convolution onto separate patches as a MatMul."
    ),
    _define_rewrite(
        "pooled_stem", "A stride-2 stem and its max pooling on 4×4 blocks of the image."
    ),
    _define_rewrite(
        "space_to_depth", "A stride-2 stem on 2×2 blocks of the image.", "on", "padded"
    ),
    _define_rewrite("merge_shortcuts", "The sum of two 1×1 convolutions as one."),
    _define_rewrite("split_reduction", "Divide long sums of convolutions into groups.", "2", "4"),
    _define_rewrite("pad_channels", "Round awkward channel counts up to a multiple of 8."),
)

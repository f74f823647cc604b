"""The precisions that -model:precision converts to. Importing this loads no heavy library."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    onnx_type: str  # The name of its onnx_ir.DataType.
    min_opset: int  # An older model is upgraded to this, so that its operators take the type.
    needs_ranges: bool  # Its range is narrower than FP32's, so conversion needs observed values.
    noise_factor: float  # Its rounding error, relative to that of FP16.
    # A finer precision that is at least as fast. FP32 nodes are searched for only if that fails.
    preferred: str | None = None


# Each name is a value of -model:precision, and a flag.
PRECISIONS = {
    "fp16": Precision("FLOAT16", min_opset=0, needs_ranges=True, noise_factor=1),
    "bf16": Precision(
        "BFLOAT16", min_opset=22, needs_ranges=False, noise_factor=8, preferred="fp16"
    ),
}

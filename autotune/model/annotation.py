"""Type and shape inference that keeps declared shapes only if inference agrees with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from autotune.model.workload import Profile, is_dimension_name

type Dimension = int | ir.SymbolicDim

# From this IR version on, an initializer need not be a graph input.
_MIN_IR_VERSION = 4


def infer_types_and_shapes(model: ir.Model, profiles: Sequence[Profile] = ()) -> None:
    """Infers types and shapes in place. Afterwards, dimensions with the same name are equal.

    A model whose inputs were made dynamic after its export still declares the old sizes of its
    other tensors. If inference contradicts any declared shape, all of them are dropped.
    """
    _remove_constant_inputs(model)
    input_dimension_names = _assign_dimension_names(model.graph, profiles)
    declared_shapes = {
        value: ir.Shape([size if _is_known(size) else None for size in value.shape])
        for node in model.graph.all_nodes()
        for value in node.outputs
        if value.shape is not None
    }
    _infer_shapes(model, {})
    if all(
        _is_compatible(shape, value.shape, input_dimension_names)
        for value, shape in declared_shapes.items()
    ):
        if any(shape != value.shape for value, shape in declared_shapes.items()):
            _infer_shapes(model, declared_shapes)
    else:
        for value in model.graph.outputs:
            if value.shape is None and value in declared_shapes:
                value.shape = ir.Shape([None] * len(declared_shapes[value]))


def _infer_shapes(model: ir.Model, declared_shapes: Mapping[ir.Value, ir.Shape]) -> None:
    """Resets node output shapes to `declared_shapes`, then runs shape inference."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = declared_shapes.get(value)
    ShapeInferencePass(check_type=False, strict_mode=False)(model)


def _remove_constant_inputs(model: ir.Model) -> None:
    """Removes the graph inputs that have an initializer. TensorRT treats them as constants."""
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)


def _assign_dimension_names(graph: ir.Graph, profiles: Sequence[Profile]) -> set[str]:
    """Assigns a unique name to each dynamic input dimension that need not equal another.

    Those are the dimensions declared as -1 or `?`, and those whose range in `profiles` differs from
    that of an earlier dimension with the same name. Returns the names of all dynamic input
    dimensions.
    """
    bounds_by_name: dict[str, list[tuple[int, int]]] = {}
    for value in (value for value in graph.inputs if value.shape is not None):
        assert value.shape is not None
        dimensions = list(value.shape)
        shape_ranges = [profile[str(value.name)] for profile in profiles if value.name in profile]
        for axis, size in enumerate(dimensions):
            if isinstance(size, int) and size >= 0:
                continue
            bounds = [
                (shape_range.min[axis], shape_range.max[axis])
                for shape_range in shape_ranges
                if axis < len(shape_range.min)
            ]
            name = str(size) if _is_known(size) else ""
            if not name or bounds_by_name.setdefault(name, bounds) != bounds:
                name = f"{value.name}_dimension_{axis}"
                bounds_by_name[name] = bounds
            dimensions[axis] = ir.SymbolicDim(name)
        value.shape = ir.Shape(dimensions)
    return set(bounds_by_name)


def _is_known(size: Dimension) -> bool:
    return size >= 0 if isinstance(size, int) else is_dimension_name(size.value or "")


def _is_compatible(
    declared_shape: ir.Shape, inferred_shape: ir.Shape | None, input_dimension_names: set[str]
) -> bool:
    if inferred_shape is None:
        return True
    if len(declared_shape) != len(inferred_shape):
        return False

    def is_comparable(size: Dimension) -> bool:
        return isinstance(size, int) or size.value in input_dimension_names

    size_pairs = zip(declared_shape, inferred_shape, strict=True)
    return all(
        left == right for left, right in size_pairs if is_comparable(left) and is_comparable(right)
    )

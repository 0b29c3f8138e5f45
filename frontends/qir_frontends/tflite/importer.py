"""Walk a TFLite model, and hand each operator to its rule."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from qir import LoadOptions, ops
from qir.errors import ModelError, UnsupportedError, unknown
from qir.ir import F32, Graph
from qir_frontends.builder import (
    Builder,
    Const,
    SourceInput,
    Tensor,
    Value,
    elementwise,
    lower,
    naming,
)
from qir_frontends.tflite.file import ModelFile, distinct
from qir_frontends.tflite.fixed_point import requantized
from qir_frontends.tflite.float_ops import FLOAT_RULES
from qir_frontends.tflite.integer_ops import INTEGER_RULES
from qir_frontends.tflite.model import Operator, Subgraph, TensorInfo
from qir_frontends.tflite.moves import MOVES, SPLITS
from qir_frontends.tflite.site import Site

OPERATORS = frozenset([*MOVES, *SPLITS, *FLOAT_RULES])

_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")
_BYTES = ("INT8", "UINT8")


def import_file(path: Path, options: LoadOptions) -> Graph:
    with naming(path):
        model = ModelFile(path).subgraph(0)
        outputs = _outputs(model, options.outputs)
        operators, needed = _schedule(model, outputs)
        inputs = [x for x in model.inputs if x in needed or not options.outputs]
        if not inputs or not outputs:
            raise ModelError("it has no output that depends on an input")

        def body(b: Builder, given: list[Tensor]) -> dict[str, Value | None]:
            values: dict[TensorInfo, Value] = dict(zip(inputs, given, strict=True))
            for operator in operators:
                with b.layer(operator.outputs[0].name, operator.kind, is_result=True):
                    values.update(_lower(Site(b, operator), values))
            names = distinct(x.name for x in outputs)
            return {name: _value(x, values) for name, x in zip(names, outputs, strict=True)}

        graph = lower(path.stem, _source_inputs(inputs, options.dims), body)
        _absorb_input_quantizers(graph)
        return graph


def _outputs(model: Subgraph, cuts: Sequence[str]) -> list[TensorInfo]:
    named = {x.name: x for x in (*model.inputs, *(y for op in model.operators for y in op.outputs))}
    for name in cuts:
        if name not in named:
            raise ModelError(unknown("tensor", name, named))
    return [named[name] for name in cuts] or model.outputs


def _schedule(model: Subgraph, outputs: list[TensorInfo]) -> tuple[list[Operator], set[TensorInfo]]:
    """The operators that `outputs` need, in order, and the tensors that those read."""
    operators, needed, pending = [], set(outputs), set(outputs)
    for operator in reversed(model.operators):
        if not pending.isdisjoint(operator.outputs):
            operators.append(operator)
            pending.difference_update(operator.outputs)
            pending.update(filter(None, operator.inputs))
            needed.update(filter(None, operator.inputs))
    for x in pending.difference(model.inputs):
        if not (x.is_constant or x.is_state or x.unread):
            raise ModelError(f"tensor {x.name!r} is read, but nothing gives it a value")
    return operators[::-1], needed


def _source_inputs(inputs: list[TensorInfo], dims: Mapping[str, int]) -> list[SourceInput]:
    dynamic = {f"{x.name}.{axis}": (x, axis) for x in inputs for axis in x.dynamic_axes}
    for name in dims:
        if name not in dynamic:
            raise ModelError(unknown("dynamic dimension", name, dynamic))
    # Converters store a length of 1 where they know none. Any other was chosen by someone.
    free = [k for k, (x, axis) in dynamic.items() if axis and x.shape[axis] <= 1 and k not in dims]
    if free:
        example = ",".join(f"{name}=SIZE" for name in free)
        raise ModelError(f"its inputs have dynamic sizes; fix them with --dims {example}")
    sources = []
    for x in inputs:
        x.check_understood()
        shape = tuple(dims.get(f"{x.name}.{axis}", length) for axis, length in enumerate(x.shape))
        scaling = (x.grid.step, x.grid.zero) if x.grid else ()
        sources.append(SourceInput(x.name, shape, x.dtype or F32, *scaling))
    return sources


def _value(x: TensorInfo, values: dict[TensorInfo, Value]) -> Value | None:
    """None after an unsupported operator."""
    if x.is_state:
        raise UnsupportedError("state that lasts from one call to the next is not covered")
    return values.get(x) or (x.constant() if x.is_constant else None)


def _as_kernels_read(operator: Operator) -> list[TensorInfo | None]:
    """Its operands. Some kernels read their weights as signed and symmetric, whatever is declared:
    early converters typed the weights of hybrid layers UINT8."""
    inputs, kind = list(operator.inputs), operator.kind
    weights = inputs[1] if kind in _WEIGHTED and len(inputs) > 1 else None
    if weights and weights.is_constant and weights.scales.size and weights.kind in _BYTES:
        is_hybrid = operator.outputs[0].dtype is None
        if not weights.zeros.any() if is_hybrid else weights.kind == "INT8" and "CONV" in kind:
            inputs[1] = replace(weights, kind="INT8", zeros=np.zeros(0))
    return inputs


def _lower(site: Site, values: dict[TensorInfo, Value]) -> dict[TensorInfo, Value]:
    operator, kind = site.operator, site.operator.kind
    if kind not in OPERATORS:
        raise UnsupportedError("this operator is not covered")
    operator.check_understood()
    operands = [x and _value(x, values) for x in _as_kernels_read(operator)]
    if any(x and not value for x, value in zip(operator.inputs, operands, strict=True)):
        return {}
    variables = [x for x in operator.inputs if x and isinstance(values.get(x), Tensor)]
    output = operator.outputs[0]
    has_floats = any(isinstance(x, Const) and x.stored.dtype.kind == "f" for x in operands)
    is_quantized = not has_floats and all(x.grid for x in (output, *variables))
    if kind in SPLITS:
        return dict(zip(operator.outputs, SPLITS[kind](site, *operands), strict=True))
    if kind in MOVES:
        result = MOVES[kind](site, *operands)
    elif kind in INTEGER_RULES and variables and is_quantized:
        return {output: INTEGER_RULES[kind](site, *operands)}
    elif variables and output.dtype and not output.grid:
        raise UnsupportedError("arithmetic on integers that have no scale is not covered")
    else:
        # Integer weights in a float layer are only a way to store floats.
        reals = [Const(x.array, x.name) if isinstance(x, Const) else x for x in operands]
        result = FLOAT_RULES[kind](site, *reals)
    return {output: _finished(site, result)}


def _finished(site: Site, y: Value) -> Value:
    """`y` after the fused activation, and as the integers of the result if that is quantized."""
    b = site.b
    if not site.operator.outputs[0].grid:
        is_plain = site.clamp == (-np.inf, np.inf)
        return y if is_plain else elementwise.clip(b, y, *site.clamp)
    grid = site.grid()
    if isinstance(y, Const):
        return Const(grid.stored(y.array), y.name, grid.dtype, grid.step, grid.zero)
    if site.operator.kind in MOVES and not y.node.is_float:
        return requantized(b, y, grid)
    op = ops.Quantize("half_away", lo=grid.lo, hi=grid.hi)
    return y.holding(b.emit(op, y.node, dtype=grid.dtype, step=grid.step, zero=grid.zero))


def _absorb_input_quantizers(graph: Graph) -> None:
    """A float input that is only quantized is an integer input, whose callers round."""
    for x in graph.inputs:
        reader = graph.sole_reader(x)
        if reader and isinstance(reader.op, ops.Quantize) and isinstance(x.op, ops.Input):
            kind = reader.type
            if x.is_float and reader.op.lo is None and reader.op.hi is None:
                op = replace(x.op, rounding=reader.op.rounding)
                graph.update(x, op, dtype=kind.dtype, step=kind.step, zero=kind.zero)
                graph.replace(reader, x)

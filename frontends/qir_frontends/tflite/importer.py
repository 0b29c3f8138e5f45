"""From a TFLite file to a graph: its inputs, the operators that are needed, and its state."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from qir import LoadOptions, ops
from qir.errors import ModelError, unknown
from qir.ir import F32, Graph
from qir_frontends.builder import (
    Builder,
    SourceInput,
    Tensor,
    Value,
    lower,
    naming,
)
from qir_frontends.tflite import variables
from qir_frontends.tflite.file import ModelFile, distinct
from qir_frontends.tflite.model import Operator, Subgraph, TensorInfo
from qir_frontends.tflite.variables import Variables
from qir_frontends.tflite.walker import Walker


def import_file(path: Path, options: LoadOptions) -> Graph:
    with naming(path):
        file = ModelFile(path)
        model = file.subgraph(0)
        outputs, handles = _outputs(model, options.outputs), variables.handles(model)
        operators, needed = _schedule(model, outputs, handles)
        inputs = [x for x in model.inputs if x in needed or not options.outputs]
        if not inputs or not outputs:
            raise ModelError("it has no output that depends on an input")
        initial, attempts = variables.initial_values(file, model), []

        def body(b: Builder, given: list[Tensor]) -> dict[str, Value | None]:
            held = Variables(b, given, initial)
            walker = Walker(b, file, dict(zip(inputs, given, strict=True)), held, handles)
            attempts.append(held)
            walker.walk(operators)
            names = distinct(x.name for x in outputs)
            return dict(zip(names, map(walker.value, outputs), strict=True)) | held.outputs()

        graph = lower(path.stem, _source_inputs(inputs, options.dims), body)
        _absorb_input_quantizers(graph)
        return attempts[-1].tied(graph)


def _outputs(model: Subgraph, cuts: Sequence[str]) -> list[TensorInfo]:
    named = {x.name: x for x in (*model.inputs, *(y for op in model.operators for y in op.outputs))}
    for name in cuts:
        if name not in named:
            raise ModelError(unknown("tensor", name, named))
    return [named[name] for name in cuts] or model.outputs


def _schedule(
    model: Subgraph, outputs: list[TensorInfo], handles: Mapping[TensorInfo | None, str]
) -> tuple[list[Operator], set[TensorInfo]]:
    """The operators that `outputs` need, now or in a later call, and the tensors they read."""
    read: set[str | None] = set()  # of the resource variables
    while True:
        operators, needed, pending = [], set(outputs), set(outputs)
        for operator in reversed(model.operators):
            assigns = operator.kind == "ASSIGN_VARIABLE" and handles.get(operator.inputs[0]) in read
            if assigns or not pending.isdisjoint(operator.outputs):
                operators.append(operator)
                pending.difference_update(operator.outputs)
                pending.update(filter(None, operator.inputs))
                needed.update(filter(None, operator.inputs))
        if read >= (found := {handles[x] for x in needed if x in handles}):
            break
        read |= found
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

"""Hands each operator to its rule."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir_frontends.builder import (
    Builder,
    Const,
    Tensor,
    Value,
    elementwise,
    overflow,
)
from qir_frontends.tflite import variables
from qir_frontends.tflite.file import ModelFile
from qir_frontends.tflite.fixed_point import requantized
from qir_frontends.tflite.float_ops import FLOAT_RULES
from qir_frontends.tflite.indices import INDEX_RULES, kept_in_integers, top_k
from qir_frontends.tflite.integer_ops import INTEGER_RULES
from qir_frontends.tflite.loops import Loop
from qir_frontends.tflite.model import Operator, TensorInfo
from qir_frontends.tflite.moves import MOVES, SPLITS
from qir_frontends.tflite.recurrent import RECURRENT, Layer
from qir_frontends.tflite.site import Site
from qir_frontends.tflite.variables import Variables

OPERATORS = frozenset(
    [
        *MOVES,
        *SPLITS,
        *FLOAT_RULES,
        *INDEX_RULES,
        "TOPK_V2",
        "WHILE",
        *RECURRENT,
        *variables.OPERATORS,
    ]
)

_ON_COUNTS = ("ABS", "ADD", "MAXIMUM", "MINIMUM", "MUL", "NEG", "REDUCE_MIN", "SUB", "SUM")
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")


class Walker:
    def __init__(
        self,
        b: Builder,
        file: ModelFile,
        values: dict[TensorInfo, Value],
        held: Variables,
        handles: Mapping[TensorInfo | None, str],
    ) -> None:
        self._b, self._file, self._values = b, file, values
        self._variables, self._handles = held, handles

    def value(self, x: TensorInfo) -> Value | None:
        """None after an unsupported operator."""
        if x.is_state:
            raise UnsupportedError("only recurrent operators may read a variable tensor")
        return self._values.get(x) or (x.constant() if x.is_constant else None)

    def walk(self, operators: Sequence[Operator]) -> None:
        assigned = {
            self._handles.get(x.inputs[0]) for x in operators if x.kind == "ASSIGN_VARIABLE"
        }
        for operator in operators:
            name = operator.outputs[0].name if operator.outputs else operator.kind
            with self._b.layer(name, operator.kind, is_result=True):
                if operator.kind not in OPERATORS:
                    raise UnsupportedError("this operator is not covered")
                operator.check_understood()
                if operator.kind in variables.OPERATORS:
                    self._access(operator, assigned)
                else:
                    self._compute(Site(self._b, operator))

    def _inside(
        self, b: Builder, operators: Iterable[Operator], known: Mapping[TensorInfo, Value]
    ) -> dict[TensorInfo, Value]:
        """Run operators of a loop, whose problems are the loop's."""
        walker = Walker(b, self._file, dict(known), self._variables, {})
        for operator in operators:
            if operator.kind not in OPERATORS - {"WHILE", *RECURRENT, *variables.OPERATORS}:
                raise UnsupportedError(f"{operator.kind} is not covered within it")
            operator.check_understood()
            walker._compute(Site(b, operator))
        return walker._values

    def _access(self, operator: Operator, assigned: set[str | None]) -> None:
        if operator.kind == "READ_VARIABLE":
            name, (result,) = self._handles[operator.inputs[0]], operator.outputs
            held = self._variables
            self._values[result] = (
                held.read(name, result) if name in assigned else held.initial[name]
            )
        elif operator.kind == "ASSIGN_VARIABLE":
            handle, source = operator.inputs
            if source and (value := self.value(source)):
                self._variables.write(self._handles[handle], value)

    def _compute(self, site: Site) -> None:
        operator, kind = site.operator, site.operator.kind
        inputs = [
            None if x and x.is_state and kind in RECURRENT else x
            for x in _as_kernels_read(operator)
        ]
        operands = [self.value(x) if x else None for x in inputs]
        if any(x and not value for x, value in zip(inputs, operands, strict=True)):
            return
        if kind in RECURRENT:
            results = RECURRENT[kind](Layer(site, self._variables, operands))
        elif kind == "WHILE":
            graphs = (
                self._file.subgraph(site.option(f"{k}_subgraph_index")) for k in ("cond", "body")
            )
            loop = Loop(
                site.b, self._inside, next(graphs), next(graphs), list(filter(None, operands))
            )
            results = loop.results()
        elif kind == "TOPK_V2":
            results = [kept_in_integers(site, y) for y in top_k(site, *filter(None, operands))]
        elif kind in SPLITS:
            results = SPLITS[kind](site, *operands)
        else:
            results = [_result(site, operands)]
        self._values.update(zip(operator.outputs, results, strict=True))


def _as_kernels_read(operator: Operator) -> list[TensorInfo | None]:
    """Its operands. Some kernels read their weights as signed and symmetric, whatever is declared:
    early converters typed the weights of hybrid layers UINT8."""
    inputs, kind = list(operator.inputs), operator.kind
    is_hybrid = operator.outputs[0].dtype is None
    for i, x in enumerate(inputs):
        are_weights = kind in RECURRENT or (kind in _WEIGHTED and i == 1)
        if x and are_weights and x.is_constant and x.scales.size:
            is_mistyped = is_hybrid and x.kind == "UINT8" and not x.zeros.any()
            if is_mistyped or (not is_hybrid and x.kind == "INT8" and "CONV" in kind):
                inputs[i] = replace(x, kind="INT8", zeros=np.zeros(0))
    return inputs


def _result(site: Site, operands: Sequence[Value | None]) -> Value:
    kind, output = site.operator.kind, site.operator.outputs[0]
    if kind in MOVES:
        return _finished(site, MOVES[kind](site, *operands))
    if kind in INDEX_RULES:
        return _finished(site, kept_in_integers(site, INDEX_RULES[kind](site, *operands)))
    pairs = zip(site.operator.inputs, operands, strict=True)
    computed = [x for x, value in pairs if x and isinstance(value, Tensor)]
    has_floats = any(isinstance(x, Const) and x.stored.dtype.kind == "f" for x in operands)
    is_quantized = not has_floats and all(x.grid for x in (output, *computed))
    if kind in INTEGER_RULES and computed and is_quantized:
        return INTEGER_RULES[kind](site, *operands)
    counts = output.dtype if computed and not output.grid else None
    if counts and kind not in _ON_COUNTS:
        raise UnsupportedError("it is not covered on integers that have no scale")
    # Integer weights in a float layer are only a way to store floats.
    reals = [Const(x.array, x.name) if isinstance(x, Const) else x for x in operands]
    y = _finished(site, FLOAT_RULES[kind](site, *reals))
    return overflow.wrap(site.b, y, counts) if counts and isinstance(y, Tensor) else y


def _finished(site: Site, y: Value) -> Value:
    """`y` after the fused activation, and as the integers of the result if that is quantized."""
    b = site.b
    if not site.operator.outputs[0].grid:
        is_plain = site.clamp == (-np.inf, np.inf)
        return y if is_plain else elementwise.clip(b, y, *site.clamp)
    grid = site.grid()
    if isinstance(y, Const):
        return Const(grid.stored(y.array), y.name, grid.dtype, grid.step, grid.zero)
    if site.operator.kind in (*MOVES, *INDEX_RULES) and not y.node.is_float:
        return requantized(b, y, grid)
    op = ops.Quantize("half_away", lo=grid.lo, hi=grid.hi)
    return y.holding(b.emit(op, y.node, dtype=grid.dtype, step=grid.step, zero=grid.zero))

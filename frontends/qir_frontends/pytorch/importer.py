"""Walk an exported program, and hand each call to its rule."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from qir import LoadOptions, SourceOp
from qir.data import check_inputs, note_constants
from qir.errors import ModelError, UnsupportedError, unknown
from qir.ir import DType, Graph
from qir_frontends.builder import (
    Builder,
    Const,
    SourceInput,
    Tensor,
    Value,
    codes,
    logic,
    lower,
    overflow,
    plugged,
)
from qir_frontends.pytorch.constants import can_evaluate, evaluate
from qir_frontends.pytorch.memory import CASTS, MAYBE_VIEWS, SAME, VIEWS, Memory
from qir_frontends.pytorch.ops import RULES
from qir_frontends.pytorch.ops.spectra import on_complex
from qir_frontends.pytorch.program import Call, Program, Ref, element_type
from qir_frontends.pytorch.state import with_state

_WEIGHTED = ("aten.conv", "aten.linear", "aten.addmm")
_CONVERSIONS = {*CASTS, "aten._to_copy"}
# The ops whose integer results can leave their type.
_WRAPPING = {
    f"aten.{op}"
    for op in ("abs", "add", "matmul", "mm", "mul", "neg", "pow", "rsub", "square", "sub", "sum")
}
_SHARING = SAME | VIEWS | MAYBE_VIEWS | CASTS


def import_program(name: str, program: Program, options: LoadOptions) -> Graph:
    layers = _layer_names(program)
    cuts = _cuts(program, layers, options.outputs)
    outputs = {} if cuts else program.outputs
    calls, needed, written = _needed_calls(program, outputs.values(), set(cuts.values()))
    check_inputs(options.constants, [x.name for x in program.inputs])
    used = [x for x in _sized(program, options.dims) if x.name in needed or not cuts]
    fixed = {
        x.name: x.fixed_at(options.constants[x.name]) for x in used if x.name in options.constants
    }
    sources = [x for x in used if x.name not in fixed]

    def attempt(
        stored: Mapping[str, Const], states: Sequence[str]
    ) -> tuple[Graph, dict[str, Value]]:
        left: dict[str, Value] = {}

        def body(b: Builder, inputs: list[Tensor]) -> dict[str, Value | None]:
            walker = _Walker(b, program, needed, options.source_ops)
            names = [*stored, *(x.name for x in sources), *states]
            for key, value in zip(names, [*stored.values(), *inputs], strict=True):
                walker.memory[key] = value
            first = {}  # each value as it was made, before any later op changed it in place
            for call in calls:
                with b.layer(layers[call.name], call.op):
                    walker.lower(call)
                    first.update({x: walker.memory[x] for x in call.results if x in cuts.values()})
            found = {key: first.get(value) for key, value in cuts.items()}
            for key, result in outputs.items():
                with b.layer(key, "output"):
                    found[key] = walker.memory[result]
            for key in written:
                with b.layer(stored[key].name, "buffer"):
                    left[key] = walker.memory[key]
            odd = [key for key, x in found.items() if not isinstance(x, Value)]
            if odd and not b.refusals.problems:
                raise ModelError(f"its output {odd[0]!r} is no tensor")
            found |= {f"{stored[key].name}.next": left.get(key) for key in states}
            return {key: x and codes.as_numbers(b, x) for key, x in found.items()}

        held = [SourceInput(stored[key].name, stored[key].shape) for key in states]
        return lower(name, [*sources, *held], body), left

    graph = with_state(attempt, program.constants | fixed)
    note_constants(graph, options.constants)
    return graph


def _sized(program: Program, dims: Mapping[str, int]) -> list[SourceInput]:
    for name in dims:
        if name not in program.dynamic:
            raise ModelError(unknown("dynamic dimension", name, program.dynamic))
    return [
        replace(x, shape=tuple(dims.get(f"{x.name}.{axis}", n) for axis, n in enumerate(x.shape)))
        for x in program.inputs
    ]


def _path(call: Call) -> str:
    """The innermost module of `call`, short of the parts of a Brevitas quantizer."""
    quantizers = (path for path in call.modules if path.endswith("_quant"))
    return next(quantizers, call.modules[-1] if call.modules else "")


def _layer_names(program: Program) -> dict[str, str]:
    """A call takes its module's path if it is the module's only call, or its only one with
    weights. Any other adds its own name to that."""
    variable = {x.name for x in program.inputs}
    counts: Counter[tuple[str, bool]] = Counter()
    keys = {}
    for call in program.calls:
        if not variable.isdisjoint(call.reads):
            variable.update(call.results)
            keys[call.name] = _path(call), call.op.startswith(_WEIGHTED)
            counts[keys[call.name]] += 1
    names = {}
    for call in program.calls:
        path, weighted = keys.get(call.name, (_path(call), False))
        rivals = counts[path, True] if weighted else counts[path, True] + counts[path, False]
        alone = call.name in keys and rivals == 1
        names[call.name] = (path if alone else f"{path}.{call.name}") if path else call.name
    return names


def _cuts(program: Program, layers: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """A cut may name an output, a layer, or a module, which stands for its last result."""
    values = {}
    for call in program.calls:
        if result := next(filter(None, call.results), None):
            values[layers[call.name]] = result
    for call in program.calls:
        if call.results and call.results[0] in program.types:
            values.update(dict.fromkeys(filter(None, call.modules), call.results[0]))
    values |= program.outputs
    for name in names:
        if name not in values:
            raise ModelError(unknown("value", name, values))
    return {name: values[name] for name in names}


def _base(call: Call) -> str | None:
    """The tensor whose memory the results of `call` may share."""
    shares = call.in_place or call.op in _SHARING
    return call.args[0].name if shares and call.args and isinstance(call.args[0], Ref) else None


def _needed_calls(
    program: Program, outputs: Collection[str], cuts: set[str]
) -> tuple[list[Call], set[str], list[str]]:
    """The calls that matter to the outputs at the end, or to the cuts where they are made; the
    values that they read; and the stored tensors among those that the program also writes."""
    owners: dict[str, str] = {}
    for call in program.calls:
        if base := _base(call):
            owners.update(dict.fromkeys(call.results, owners.get(base, base)))
    writes = {
        x.name: owners.get(base, base) for x in program.calls if x.in_place and (base := _base(x))
    }
    changing = [x for x in program.constants if x in writes.values() and "lifted_tensor" not in x]
    written: list[str] = []
    while True:  # what a call leaves in a stored tensor matters if the next call reads that
        needed, calls = {*outputs, *written}, []
        read = {owners.get(name, name) for name in needed}
        for call in reversed(program.calls):
            if writes.get(call.name) in read or any(x in needed or x in cuts for x in call.results):
                calls.append(call)
                needed.update(call.reads)
                read.update(owners.get(name, name) for name in call.reads)
        if len(written) == len(found := [name for name in changing if name in read]):
            return calls[::-1], needed, written
        written = found


@functools.cache
def _signature(op: str) -> inspect.Signature:
    return inspect.signature(RULES[op])


def _rule(op: str, call: Call) -> Callable[..., Any]:
    if op not in RULES:
        raise UnsupportedError("no such op is covered")
    try:
        _signature(op).bind(None, *call.args, **call.kwargs)
    except TypeError as error:
        raise UnsupportedError(f"this form of it is not covered ({error})") from None
    return RULES[op]


class _Walker:
    def __init__(
        self,
        b: Builder,
        program: Program,
        needed: set[str],
        source_ops: Mapping[str, type[SourceOp]],
    ) -> None:
        self._source_ops = source_ops
        self._b, self._program, self._needed, self.memory = b, program, needed, Memory(b)

    def lower(self, call: Call) -> None:
        op, base, memory = call.op, _base(call), self.memory
        if call.in_place:
            op = op.replace(".__i", ".__") if op.endswith("__") else op[:-1]
        operands = [memory[name] for name in call.reads]
        varies = any(not isinstance(x, Const | int | float) for x in operands)
        source_op = self._source_ops.get(op.replace(".", "::")) if varies else None
        if any(x is None for x in operands):  # it follows an unsupported call
            if not source_op:
                _rule(op, call)
            return
        args = [self._resolved(argument, op) for argument in call.args]
        kwargs = {key: self._resolved(argument, op) for key, argument in call.kwargs.items()}

        def run(*args: Any) -> list[Any]:
            if source_op:
                return plugged.translate(self._b, source_op(), args, kwargs)
            try:
                result = on_complex(op, _rule(op, call), args)(self._b, *args, **kwargs)
                results = result if isinstance(result, list) else [result]
                if not self._needed.isdisjoint(call.results[len(results) :]):
                    raise UnsupportedError("only its first result is covered")
                return results
            except UnsupportedError:
                if varies or not can_evaluate(op):
                    raise
                return evaluate(op, args, kwargs)

        results = run(*args)
        given = self._program.types.get(next(call.reads, ""), "float32")
        source = element_type(given) if op in _CONVERSIONS and "float" not in given else None
        for i, (name, result) in enumerate(zip(call.results, results, strict=False)):
            value = self._typed(name, result, op, source)
            kept_type = self._program.types.get(name) == self._program.types.get(base or "")
            if base and (op in SAME or (op in CASTS and kept_type)):
                memory.share(name, base)
            elif base and call.in_place and op not in VIEWS:
                memory.overwrite(base, value)
                memory.share(name, base)
            else:
                memory[name] = value
                if base and op not in CASTS:
                    memory.add_view(name, base, lambda x, i=i: run(x, *args[1:])[i], op in VIEWS)  # type: ignore[misc]

    def _resolved(self, argument: Any, op: str) -> Any:
        if isinstance(argument, list):
            return [self._resolved(item, op) for item in argument]
        value = self.memory[argument.name] if isinstance(argument, Ref) else argument
        if isinstance(value, Tensor) and "dequantize" not in op:
            return codes.as_numbers(self._b, value)
        return value

    def _typed(self, name: str, value: Any, op: str, source: DType | None) -> Any:
        """`value` in the element type that the program gives it. `source` is the integer type
        of the op's first operand, if it is a conversion from one."""
        if not isinstance(value, Value) or name not in self._program.types:
            return value
        value, dtype = self._b.folded(value), element_type(self._program.types[name])
        if isinstance(value, Const) and dtype.is_float:
            return value if value.dtype else Const(value.array.astype("f", copy=False), value.name)
        is_truth = self._program.types[name] == "bool"
        if ("bitwise" in op or op.endswith("__")) and not is_truth and isinstance(value, Tensor):
            raise UnsupportedError("it is covered for truth values only")
        converts = op in (*_CONVERSIONS, "aten.copy") or (is_truth and op == "aten.add")
        if not dtype.is_float and (converts or isinstance(value, Const)):
            return logic.cast(self._b, value, dtype, source)
        wraps = op in _WRAPPING and not dtype.is_float and not is_truth
        return (
            overflow.wrap(self._b, value, dtype) if wraps and isinstance(value, Tensor) else value
        )

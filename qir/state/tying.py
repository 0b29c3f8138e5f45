"""Makes state of the inputs that a model's callers feed back from its outputs."""

import re
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from typing import Any

from numpy.typing import ArrayLike

from qir.errors import ModelError, unknown
from qir.ir import Graph, Node, Stage, Trait, ancestry, collapsed, frozen
from qir.ops import Input, Quantize, Reshape, State
from qir.state.splitting import split

_ALIKE = 0.6  # names, as `difflib` measures them: "h" and "hn" are


def state_pairs(given: Any) -> dict[str, str]:
    """The output for each input, from a mapping, or from text such as `h=hn,c=cn`."""
    if given is None or isinstance(given, Mapping):
        pairs = list((given or {}).items())
    else:
        texts = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
        parts = (part for text in texts for part in str(text).split(",") if part.strip())
        pairs = [tuple(map(str.strip, part.partition("=")[::2])) for part in parts]
    if not all(isinstance(name, str) and name for pair in pairs for name in pair):
        raise ModelError(f"state is pairs of names, INPUT=OUTPUT, such as h=hn,c=cn; not {given!r}")
    if len(dict(pairs)) < len(pairs):
        raise ModelError(f"state names an input twice: {given!r}")
    return dict(pairs)


def tie(
    graph: Graph, pairs: Mapping[str, str], initial: Mapping[str, ArrayLike] | None = None
) -> Graph:
    """A copy of `graph` in which each input of `pairs` is fed its output of the step before, and at
    first its `initial` value or else zeros. Pairs that are tied already are skipped."""
    tied = state_pairs(graph.meta.get("state"))
    pairs = {name: output for name, output in pairs.items() if tied.get(name) != output}
    graph = graph.copy()
    inputs, outputs = {x.name: x for x in graph.data_inputs}, dict(graph.data_outputs)
    for name, output in pairs.items():
        if name not in inputs:
            raise ModelError(f"state: {unknown('input', name, inputs)}")
        if output not in outputs:
            raise ModelError(f"state: {unknown('output', output, outputs)}")
    if pairs.keys() == inputs.keys():
        raise ModelError("state: every input would be state, but the model needs one for its data")
    # A model such as a recurrent cell has no other result than its state, so that stays one.
    kept = list(outputs)[:1] if outputs.keys() <= set(pairs.values()) else []
    ports = {k: y for k, y in graph.outputs.items() if k in kept or k not in pairs.values()}
    for name, output in pairs.items():
        x, port = inputs[name], output
        while port in ports:
            port += ".next"
        ports[port] = _fitted(graph, outputs[output], output, x)
        assert isinstance(x.op, Input)
        first = collapsed(frozen((initial or {}).get(name, 0.0), float))
        if first.size > 1:
            first = frozen((initial or {})[name], float).reshape(x.shape)
        graph.update(x, State(x.shape, x.op.range, x.op.rounding, next=port, initial=first))
    graph.set_outputs(ports)
    graph.remove_dead()
    if pairs:
        graph.meta["state"] = tuple(f"{k}={v}" for k, v in (tied | pairs).items())
    for name in pairs:
        graph = split(graph, name) or graph
    return graph


def _fitted(graph: Graph, y: Node, output: str, x: Node) -> Node:
    """`y` in the shape of `x`, and in an integer program, with its type."""
    if _core(x) != _core(y):
        raise ModelError(
            f"state: input {x.name!r} is {list(x.shape)}, but output {output!r} is "
            f"{list(y.shape)}; the two of a pair must have one shape"
        )
    while y.has(Trait.AFFINE) and _changes_nothing(y):  # it would hide the parts of the state
        (y,) = y.variables
    if y.shape != x.shape:
        y = graph.add(Reshape(x.shape), y, name=f"{y.name}.shape")
    if graph.stage is Stage.INTEGER and y.type != x.type:
        assert isinstance(x.op, Input)
        op, kind = Quantize(x.op.rounding), x.type
        y = graph.add(
            op, y, name=f"{x.name}.next", dtype=kind.dtype, step=kind.step, zero=kind.zero
        )
    return y


def _changes_nothing(node: Node) -> bool:
    scale, shift = node.op.affine(node)
    return node.type == node.variables[0].type and bool((scale == 1).all()) and not shift.any()


def _core(node: Node) -> list[int]:
    return [length for length in node.shape if length > 1]


def suggestion(graph: Graph) -> str | None:
    """Advice to tie the inputs and outputs that look like state, if there are any."""
    inputs, outputs = graph.data_inputs, graph.data_outputs
    found = []
    for position, (name, y) in enumerate(outputs.items() if len(inputs) > 1 else ()):
        sources = set(ancestry([y]))
        for x in inputs:
            likeness = SequenceMatcher(None, x.name.lower(), name.lower()).ratio()
            stems = [re.sub(r"(in|out)put|[^a-z]", "", each.lower()) for each in (x.name, name)]
            is_named = all(stems) and SequenceMatcher(None, stems[0], stems[1]).ratio() > _ALIKE
            # The first of each is usually the data, which may keep its shape as in a denoiser.
            is_likely = is_named or (position and x is not inputs[0])
            if is_likely and x in sources and _core(x) == _core(y):
                found.append((-likeness, x.name, name))
    pairs: dict[str, str] = {}
    for _, x_name, name in sorted(found, key=lambda entry: entry[0]):
        if x_name not in pairs and name not in pairs.values():
            pairs[x_name] = name
    if len(pairs) == len(inputs):
        del pairs[inputs[0].name]
    if not pairs:
        return None
    option = ",".join(f"{x.name}={pairs[x.name]}" for x in inputs if x.name in pairs)
    return f"the model seems to pass its state in and out; if so, give --state {option}"

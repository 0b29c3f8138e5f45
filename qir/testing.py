"""Checks for the authors of passes: text in, text out, and equal results."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from qir import api
from qir.ir import BIPOLAR, Array, Graph, Node
from qir.ir.graph import ancestry
from qir.ops import Input

SAMPLES = 64


def graph_of(text: str, plugins: Iterable[Any] = ()) -> Graph:
    """The graph that `text` spells. It may leave out the version line."""
    has_version = any(line.split()[:1] == ["qir"] for line in text.splitlines())
    return api.parse(text if has_version else f"qir 1 {text}", plugins=plugins)


def check_pass(
    pipeline: Any,
    before: str | Graph,
    after: str | None = None,
    *,
    tolerance: float | None = 1e-5,
    plugins: Iterable[Any] = (),
    **settings: Any,
) -> Graph:
    """Run `pipeline` (text, or passes) on `before`, check the result, and return it.

    The result must be the graph that `after` spells, if that is given: layout, comments, the order
    of lines, the names of constants and inferred types make no difference. Unless `tolerance` is
    None, it must also compute what `before` does. `settings`, such as `calib`, go to `qir.compile`.
    """
    source = before if isinstance(before, Graph) else graph_of(before, plugins)
    result = api.compile(source, pipeline, plugins=plugins, **settings)
    if after is not None:
        wanted, got = _canonical(graph_of(after, plugins)), _canonical(result)
        if difference := list(difflib.unified_diff(wanted, got, "expected", "result", lineterm="")):
            raise AssertionError("\n".join(["the pass gave another graph:", *difference]))
    if tolerance is not None:
        assert_same_results(source, result, tolerance=tolerance)
    return result


def assert_same_results(
    expected: Graph, actual: Graph, x: Mapping[str, Array] | None = None, *, tolerance: float = 0
) -> None:
    """On `x`, or else on random inputs, no output may differ by more than `tolerance` times its
    own largest magnitude."""
    x = random_inputs(expected) if x is None else x
    wanted, got = api.build(expected).run(x), api.build(actual).run(x)
    if list(wanted) != list(got):
        raise AssertionError(f"the outputs were {list(wanted)}, and are now {list(got)}")
    for name, y in wanted.items():
        allowed = tolerance * float(np.abs(y[np.isfinite(y)]).max(initial=0))
        np.testing.assert_allclose(
            got[name], y, 0, allowed, err_msg=f"output {name!r}", strict=True
        )


def random_inputs(graph: Graph, samples: int = SAMPLES, seed: int = 0) -> dict[str, Array]:
    """Reals over the type or the declared range of each input, or else from -1 to 1."""
    random = np.random.default_rng(seed)

    def draw(node: Node) -> Array:
        size, dtype = (samples, *node.shape), node.type.dtype
        if node.is_float:
            span = node.op.range if isinstance(node.op, Input) else None
            lo, hi = span or (-1, 1)
            return random.uniform(lo, hi, size).astype(np.float32)
        stored = random.integers(dtype.lo, dtype.hi, size, endpoint=True)
        return node.type.real(stored | 1 if dtype == BIPOLAR else stored - node.type.zero)

    return {node.name: draw(node) for node in graph.inputs}


def _canonical(graph: Graph) -> list[str]:
    """The lines of `graph`, in an order and with names for its constants that only its structure
    decides."""
    twin = Graph()
    made: dict[Node, Node] = {}
    for node in ancestry([*graph.inputs, *graph.outputs.values(), *graph.nodes]):
        kind, name = node.type, "const" if node.is_constant else node.name
        operands = (made[x] for x in node.inputs)
        made[node] = twin.add(
            node.op, *operands, name=name, dtype=kind.dtype, step=kind.step, zero=kind.zero
        )
    twin.set_outputs({name: made[node] for name, node in graph.outputs.items()})
    return api.to_text(twin).splitlines()

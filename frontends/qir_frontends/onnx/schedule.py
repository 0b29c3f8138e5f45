"""Which nodes a model's outputs need, and in what order."""

from collections.abc import Collection, Iterable, Iterator

from onnx import AttributeProto, GraphProto, NodeProto

from qir.errors import ModelError


def reads(node: NodeProto) -> Iterator[str]:
    """The values that `node` reads, those that its branches take from outside included."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            branch = attribute.g
            own = {x.name for x in (*branch.input, *branch.initializer)}
            own.update(name for inner in branch.node for name in inner.output)
            names = [name for inner in branch.node for name in reads(inner)]
            yield from (x for x in (*names, *(x.name for x in branch.output)) if x not in own)


def schedule(
    graph: GraphProto, given: Collection[str], outputs: Iterable[str]
) -> tuple[list[NodeProto], set[str]]:
    """The nodes that `outputs` depend on, operands first and otherwise in the file's order, and
    the names of the values that they depend on."""
    producers = {name: node for node in graph.node for name in node.output if name}
    needed, pending = set(), list(outputs)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending.extend(reads(producers[name]) if name in producers else ())
    known, entered, order = set(given), set(), []
    stack = [name for name in reversed(producers) if name in needed]
    while stack:
        if (name := stack[-1]) in known:
            stack.pop()
            continue
        if name not in producers:
            raise ModelError(f"nothing defines the value {name!r}; export the model again")
        node = producers[name]
        if not (missing := [x for x in reads(node) if x not in known]):
            known.update(node.output)
            order.append(node)
        elif name in entered:
            raise ModelError(f"the value {name!r} depends on itself; export the model again")
        entered.add(name)
        stack.extend(missing)
    return order, needed

"""A loop is ONNX's Scan. Its body is written in the exact form, and takes and gives reals."""

from weakref import WeakKeyDictionary

from onnx.compose import add_prefix_graph

from qir import Node, lowers, ops
from qir_backends.onnx.writer import Value, Writer, channels_last

# For each model that is being written: the results of its loops, by the names in their bodies.
_WRITTEN: WeakKeyDictionary[Writer, dict[object, dict[str, str]]] = WeakKeyDictionary()


@lowers(ops.Scan, to="onnx")
def _scan(node: Node[ops.Scan], out: Writer, *operands: Node) -> Value:
    loops, key = _WRITTEN.setdefault(out, {}), node.op.loop_of(node)
    if key not in loops:
        loops[key] = _loop(node.op, out, operands)
    return Value(loops[key][node.op.result], channels_last(node))


def _loop(scan: ops.Scan, out: Writer, operands: tuple[Node, ...]) -> dict[str, str]:
    body = scan.body
    inner = Writer(body).write()
    out.model.need_opset(next(each.version for each in inner.opset_import if not each.domain))
    # ONNX wants the states first, among both inputs and outputs.
    inputs = [body.inputs.index(x) for x in (*body.state, *body.data_inputs)]
    names = [*(x.op.next for x in body.state if isinstance(x.op, ops.State)), *body.data_outputs]
    outputs = [list(body.outputs).index(name) for name in names]
    for ports, order in ((inner.graph.input, inputs), (inner.graph.output, outputs)):
        ordered = [ports[i] for i in order]
        del ports[:]
        ports.extend(ordered)
    sequences, stacked = len(body.data_inputs), len(body.data_outputs)
    first = out.model.emit(
        "Scan",
        *(out.read_batch(operands[i], channels_last(operands[i])) for i in inputs),
        body=add_prefix_graph(inner.graph, out.model.fresh(f"{out.model.scope}/body") + "/"),
        num_scan_inputs=sequences,
        scan_input_axes=[1] * sequences,
        scan_input_directions=[int(scan.reverse)] * sequences,
        scan_output_axes=[1] * stacked,
        scan_output_directions=[int(scan.reverse)] * stacked,
    )
    return {names[0]: first} | {name: out.model.further_result() for name in names[1:]}

"""A loop in PyTorch. Gradients pass through it, but its own weights are no parameters."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qir import Node, lowers, ops

if TYPE_CHECKING:
    from qir_backends.torch.runner import TorchRunner


@lowers(ops.Scan, to="torch")
def _scan(node: Node[ops.Scan], out: TorchRunner, *operands: Tensor) -> Tensor:
    scan, batch = node.op, max(map(len, operands))
    body, given = out.nested(scan.body), {}
    for inner, outer, x in zip(scan.body.inputs, node.inputs, operands, strict=True):
        reals = x if node.is_float else x * out.tensor(outer.type.step)
        given[inner.name] = reals.expand(batch, *outer.shape)
    tied = {x.name: x.op.next for x in scan.body.state if isinstance(x.op, ops.State)}
    state = {name: given.pop(name) for name in tied}
    order, results = slice(None, None, -1 if scan.reverse else 1), []
    for step in range(scan.steps(node))[order]:
        outputs = body.forward({name: x[:, step] for name, x in given.items()} | state)
        state = {name: outputs[following] for name, following in tied.items()}
        results.append(outputs[scan.result])
    y = results[-1] if scan.is_final else torch.stack(results[order], 1)
    return y if node.is_float else y / out.tensor(node.type.step)

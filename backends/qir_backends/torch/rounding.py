"""The ops that round. Each computes its own result, and has the gradient of a smooth stand-in."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from qir import ops
from qir.ir import BIPOLAR, Bounds, Node, Op
from qir.ir.rounding import Rounding
from qir_backends.torch.layers import Function, Rule, ToTensor, aligned


def _half_up(x: Tensor) -> Tensor:
    below = x.floor()
    return below + (x - below >= 0.5)


_ROUNDINGS: dict[Rounding, Callable[[Tensor], Tensor]] = {
    "half_up": _half_up,
    "half_even": torch.round,
    "half_away": lambda x: _half_up(x.abs()).copysign(x),
    "half_zero": lambda x: _half_up(-x.abs()).copysign(x),
    "floor": torch.floor,
    "ceil": torch.ceil,
    "zero": torch.trunc,
    "away": lambda x: x.abs().ceil().copysign(x),
}


def straight_through(result: Tensor, smooth: Tensor) -> Tensor:
    """Exactly `result`, with the gradient of `smooth`."""
    return result + (smooth - smooth.detach()) if smooth.requires_grad else result


def rounded(x: Tensor, rounding: Rounding = "half_even") -> Tensor:
    return straight_through(_ROUNDINGS[rounding](x.detach()), x)


def _saturating(limits: Bounds, rounding: Rounding, tensor: ToTensor) -> Function:
    lo, hi = tensor(limits.lo), tensor(limits.hi)

    def run(x: Tensor) -> Tensor:
        whole = _ROUNDINGS[rounding](x.detach())
        result = whole.clamp(lo, hi)
        return straight_through(result, x * (result == whole)) if x.requires_grad else result

    return run


def on_grid(node: Node, tensor: ToTensor) -> Function:
    """Rounds reals to those that an integer input or constant can hold."""
    step = tensor(node.type.step)
    if node.type.dtype == BIPOLAR:
        return lambda x: straight_through(torch.where(x.detach() >= 0, step, -step), x)
    rounding = node.op.rounding if isinstance(node.op, ops.Input) else "half_even"
    saturate = _saturating(Op.bounds(node.op, node), rounding, tensor)
    return lambda x: saturate(x / step) * step


def _quantize(op: ops.Quantize, node: Node, tensor: ToTensor) -> Function:
    step, saturate = tensor(node.type.step), _saturating(op.limits(node), op.rounding, tensor)
    return lambda x: saturate(x / step)


def _rescale(op: ops.Rescale, node: Node, tensor: ToTensor) -> Function:
    offset, *gains = (tensor(a / 2.0**op.shift) for a in (op.bias, *op.multipliers))
    saturate = _saturating(op.limits(node), op.rounding, tensor)
    return lambda *operands: saturate(
        reduce(torch.add, map(torch.mul, aligned(*operands), gains)) + offset
    )


def _staircase(op: ops.Staircase, node: Node, tensor: ToTensor) -> Function:
    """The stand-in is a ramp from half a stair below the first to half a stair above the last."""
    at, sign = np.atleast_2d(op.thresholds()).astype(np.float64), tensor(op.sign)
    count, (lowest, second) = at.shape[1], op.levels(node, np.arange(2)).tolist()
    exact = torch.tensor(at, device=sign.device)
    reachable = np.ma.masked_invalid(at)
    first, last = (tensor(end.filled(0)) for end in (reachable.min(1), reachable.max(1)))

    def run(x: Tensor) -> Tensor:
        x = x * sign
        rows = x.detach().reshape(-1, len(at)).T.double().contiguous()
        reached = torch.searchsorted(exact, rows, right=True).T.reshape(x.shape).to(x.dtype)
        if x.requires_grad:
            # A lone threshold has no spacing to go by, so it takes the spread of its input.
            spread = 2 * x.detach().std(correction=0).clamp(min=1e-6)
            stair = torch.where(last > first, (last - first) / max(count - 1, 1), spread)
            reached = straight_through(reached, ((x - first) / stair + 0.5).clamp(0, count))
        y: Tensor = lowest + reached * (second - lowest)
        return y

    return run


def _table(op: ops.Table, node: Node, tensor: ToTensor) -> Function:
    """The stand-in joins the entries with straight lines."""
    entries = tensor(op.entries.ravel())
    rises = tensor(np.diff(op.entries, append=op.entries[..., -1:]).ravel())
    rows = torch.arange(0, op.entries.size, op.entries.shape[-1], device=entries.device)

    def run(x: Tensor) -> Tensor:
        position = (x - op.start).clamp(0, op.span) / 2**op.shift
        cell = position.detach().long()
        return entries[cell + rows] + rounded(rises[cell + rows] * (position - cell), "half_up")

    return run


def _div(op: ops.Div, node: Node, tensor: ToTensor) -> Function:
    def in_integers(a: Tensor, b: Tensor) -> Tensor:
        return rounded(a / torch.where(b == 0, 1, b), "zero") * (b != 0)

    return lambda a, b: (torch.div if node.is_float else in_integers)(*aligned(a, b))


ROUNDING_LAYERS: dict[type[Op], Rule] = {
    ops.Quantize: _quantize,
    ops.Rescale: _rescale,
    ops.Threshold: _staircase,
    ops.IntThreshold: _staircase,
    ops.SpacedThreshold: _staircase,
    ops.Table: _table,
    ops.Div: _div,
    ops.Floor: lambda *_: lambda x: rounded(x, "floor"),
    ops.Ceil: lambda *_: lambda x: rounded(x, "ceil"),
    ops.Round: lambda *_: rounded,
}

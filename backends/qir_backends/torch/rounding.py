"""The ops that round. Each computes its own result, and has the gradient of a smooth stand-in."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from qir import lowers, ops
from qir.differentiable import Differentiable
from qir.ir import BIPOLAR, Bounds, Node, Op, Rounding
from qir_backends.torch.layers import aligned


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


def _saturated(out: Differentiable, x: Tensor, limits: Bounds, rounding: Rounding) -> Tensor:
    whole = _ROUNDINGS[rounding](x.detach())
    result = whole.clamp(out.tensor(limits.lo), out.tensor(limits.hi))
    return straight_through(result, x * (result == whole)) if x.requires_grad else result


def on_grid(node: Node, out: Differentiable, x: Tensor) -> Tensor:
    """Rounds reals to those that an integer input or constant can hold."""
    step = out.tensor(node.type.step)
    if node.type.dtype == BIPOLAR:
        return straight_through(torch.where(x.detach() >= 0, step, -step), x)
    rounding = node.op.rounding if isinstance(node.op, ops.Input) else "half_even"
    return _saturated(out, x / step, Op.bounds(node.op, node), rounding) * step


@lowers(ops.Quantize, to="torch")
def _quantize(node: Node[ops.Quantize], out: Differentiable, x: Tensor) -> Tensor:
    return _saturated(out, x / out.tensor(node.type.step), node.op.limits(node), node.op.rounding)


@lowers(ops.Rescale, to="torch")
def _rescale(node: Node[ops.Rescale], out: Differentiable, *operands: Tensor) -> Tensor:
    op = node.op
    offset, *gains = (out.tensor(a / 2.0**op.shift) for a in (op.bias, *op.multipliers))
    total = reduce(torch.add, map(torch.mul, aligned(*operands), gains)) + offset
    return _saturated(out, total, op.limits(node), op.rounding)


@lowers(ops.Staircase, to="torch")
def _staircase(node: Node[ops.Staircase], out: Differentiable, x: Tensor) -> Tensor:
    """The stand-in is a ramp from half a stair below the first to half a stair above the last."""
    at, x = np.atleast_2d(node.op.thresholds()).astype(np.float64), x * out.tensor(node.op.sign)
    count, (lowest, second) = at.shape[1], node.op.levels(node, np.arange(2)).tolist()
    rows = x.detach().reshape(-1, len(at)).T.double().contiguous()
    reached = torch.searchsorted(torch.tensor(at, device=x.device), rows, right=True)
    reached = reached.T.reshape(x.shape).to(x.dtype)
    if x.requires_grad:
        reachable = np.ma.masked_invalid(at)
        first, last = (out.tensor(end.filled(0)) for end in (reachable.min(1), reachable.max(1)))
        # A lone threshold has no spacing to go by, so it takes the spread of its input.
        spread = 2 * x.detach().std(correction=0).clamp(min=1e-6)
        stair = torch.where(last > first, (last - first) / max(count - 1, 1), spread)
        reached = straight_through(reached, ((x - first) / stair + 0.5).clamp(0, count))
    y: Tensor = lowest + reached * (second - lowest)
    return y


@lowers(ops.Table, to="torch")
def _table(node: Node[ops.Table], out: Differentiable, x: Tensor) -> Tensor:
    """The stand-in joins the entries with straight lines, or with their parabolas."""
    op, entries = node.op, out.tensor(node.op.entries.ravel())
    rows = torch.arange(0, op.entries.size, op.entries.shape[-1], device=entries.device)
    position = ((x.abs() if op.mirrored else x) - op.start).clamp(0, op.span) / 2**op.shift
    cell = position.detach().long()
    rise, fraction = out.tensor(op.rises.ravel())[cell + rows], position - cell
    if op.is_bowed:
        rise = rise + rounded(out.tensor(op.bows)[cell] * (1 - fraction), "half_up")
    return entries[cell + rows] + rounded(rise * fraction, "half_up")


@lowers(ops.BitLength, to="torch")
def _bit_length(node: Node, out: Differentiable, x: Tensor) -> Tensor:
    """It has no gradient: the normalised number that it is used with carries all of it."""
    return torch.frexp(x.detach().clamp(min=0)).exponent.to(x.dtype)


@lowers(ops.Shift, to="torch")
def _shift(node: Node, out: Differentiable, *operands: Tensor) -> Tensor:
    x, n = aligned(*operands)
    dtype = node.type.dtype
    return rounded(x * torch.exp2(n.detach()), "half_up").clamp(dtype.lo, dtype.hi)


@lowers(ops.Div, to="torch")
def _div(node: Node, out: Differentiable, *operands: Tensor) -> Tensor:
    a, b = aligned(*operands)
    return a / b if node.is_float else rounded(a / torch.where(b == 0, 1, b), "zero") * (b != 0)


lowers(ops.Floor, to="torch")(lambda node, out, x: rounded(x, "floor"))
lowers(ops.Ceil, to="torch")(lambda node, out, x: rounded(x, "ceil"))
lowers(ops.Round, to="torch")(lambda node, out, x: rounded(x))

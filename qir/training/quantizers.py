"""The learnable parts of a graph.

Gradients pass straight through rounding, and a step gets the gradient of learned step size
quantization (LSQ; Esser et al., 2020). Steps are learned as logarithms, so they stay positive and
one learning rate suits them all.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qir.ir import BIPOLAR, Array, Floats, Node, Op, Rounding, constant_values


def _tensor(array: Any) -> Tensor:
    return torch.tensor(np.asarray(array, np.float32))


def _limits(node: Node[Any]) -> tuple[Tensor, Tensor]:
    """The least and greatest value of a quantizer or of an integer constant."""
    bounds = node.op.limits(node) if node.inputs else Op.bounds(node.op, node)
    return _tensor(bounds.lo), _tensor(bounds.hi)


def _is_power_of_two(step: Floats) -> bool:
    return bool((np.frexp(step)[0] == 0.5).all())


class Reals(nn.Module):
    """A float constant, such as a bias."""

    def __init__(self, reals: Array) -> None:
        super().__init__()
        self.reals = nn.Parameter(_tensor(reals))

    def forward(self) -> Tensor:
        return self.reals


class Weights(nn.Module):
    """Integer weights: `latent` holds reals from about -1 to 1, which are rounded to the levels.

    With `binary`, the levels are -1 and 1 whatever type `node` has. A filter that has a step of
    its own learns it. Steps that are powers of two stay as they are.
    """

    lo: Tensor
    hi: Tensor
    step: Tensor

    def __init__(self, node: Node, *, binary: bool = False) -> None:
        super().__init__()
        values, self.first_step = constant_values(node).astype(np.float32), node.type.step
        self.binary = binary or node.type.dtype == BIPOLAR
        lo, hi = _limits(node)
        by_filter = (len(values), *(1,) * (values.ndim - 1))
        if binary and node.type.dtype != BIPOLAR:
            # The mean magnitude is the step that loses least, as in XNOR-Net.
            mean = np.abs(values).reshape(len(values), -1).mean(1).clip(1e-3).reshape(by_filter)
            values, self.first_step = values / mean / 2, self.first_step * mean
            lo, hi = -torch.ones(()), torch.ones(())
        self.reach = float(max(-lo.min(), hi.max()))
        for name, value in (("lo", lo), ("hi", hi), ("step", _tensor(self.first_step))):
            self.register_buffer(name, value)
        self.latent = nn.Parameter(_tensor(values / self.reach))
        is_shared = self.first_step.ndim < values.ndim or len(self.first_step) == 1
        self.log_gain = nn.Parameter(
            torch.zeros(() if is_shared else by_filter), not _is_power_of_two(self.first_step)
        )

    def unrounded(self) -> Tensor:
        return self.latent * self.reach

    def levels(self) -> Tensor:
        x = self.unrounded().detach()
        return torch.where(x < 0, -1.0, 1.0) if self.binary else x.round().clamp(self.lo, self.hi)

    def forward(self) -> Tensor:
        # Half a level past the last, a weight gets no more gradient, and so cannot drift away.
        x = self.unrounded().clamp(self.lo - 0.5, self.hi + 0.5)
        return (self.levels() + (x - x.detach())) * (self.step * self.log_gain.exp())

    def learned_step(self) -> Floats:
        return np.asarray(self.first_step * self.log_gain.detach().exp().cpu().numpy())


class Activations(nn.Module):
    """A quantizer of activations. Its steps learn one factor between them, which the next layer's
    weights can absorb with no change of their integers. With `binary`, one that has no
    negative values keeps two levels."""

    lo: Tensor
    hi: Tensor
    step: Tensor

    def __init__(self, node: Node[Any], *, binary: bool = False, learns: bool = True) -> None:
        super().__init__()
        (lo, hi), self.first_step = _limits(node), node.type.step
        self.binary = binary and learns and bool(lo.min() >= 0)
        if self.binary:  # its upper level starts halfway along the range
            lo, hi, self.first_step = lo * 0, torch.ones(()), self.first_step * float(hi.max()) / 2
        for name, value in (("lo", lo), ("hi", hi), ("step", _tensor(self.first_step))):
            self.register_buffer(name, value)
        self.rounding: Rounding = node.op.rounding
        self.log_gain = nn.Parameter(
            torch.zeros(()), learns and not _is_power_of_two(self.first_step)
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _Quantize.apply(x, self.log_gain, self)  # type: ignore[no-untyped-call]
        return y

    def learned_step(self) -> Floats:
        return np.asarray(self.first_step * self.log_gain.detach().exp().item())


class _Quantize(torch.autograd.Function):
    """Written out, since autograd would keep and read back a tensor for each of its operations."""

    @staticmethod
    def forward(context: Any, x: Tensor, log_gain: Tensor, owner: Activations) -> Tensor:
        step = owner.step * log_gain.exp()
        y = x / step
        whole = y.add_(0.5).floor_() if owner.rounding == "half_up" else y.round_()
        y = whole.clamp(owner.lo, owner.hi)
        inside = torch.eq(y, whole, out=whole)
        context.save_for_backward(x, y.mul_(step), inside)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, y, inside = context.saved_tensors
        passed = gradient * inside
        if not context.needs_input_grad[1]:
            return passed, None, None
        return passed, torch.addcmul(y, x, inside, value=-1).mul_(gradient).sum(), None

"""A graph running in PyTorch. It implements `qir.differentiable.Differentiable`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from qir import Runner, ops
from qir.errors import ToolError, UnsupportedError
from qir.ir import Array, Form, Graph, Node, constant_reals, decompose
from qir_backends.torch import loops, transformers  # noqa: F401
from qir_backends.torch.rounding import on_grid, rounded

_RECTIFIERS = (ops.Clip, ops.LeakyRelu, ops.Elu, ops.HardSwish, ops.Silu, ops.Gelu, ops.Softplus)
_GROUP_ELEMENTS = 1 << 22  # `run` takes samples in groups whose largest tensor has about this many


def _can_run(node: Node) -> bool:
    return node.op.form is Form.SOURCE or bool(node.op.lowering("torch"))


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).splitlines()[0]
        raise ToolError(f"torch cannot use device {name!r} ({reason}); try device=cpu") from None


class TorchRunner(Runner):
    def __init__(self, graph: Graph, device: str, double: bool, threads: int) -> None:
        super().__init__(graph.copy())
        if stuck := decompose(self.graph, _can_run):
            raise UnsupportedError(
                f"torch has no form for {', '.join(map(str, stuck))}: "
                "give the op a `decompose` method, or a function that `qir.lowers` it to 'torch'"
            )
        self.device, self._threads = _device(device), threads
        self._dtype = torch.float64 if double else torch.float32
        self._precision = np.float64 if double else np.float32
        nodes = self._nodes = self.graph.live_nodes
        self.parameters: Mapping[str, Tensor] = {
            node.name: self.tensor(constant_reals(node))
            for node in nodes
            if isinstance(node.op, ops.Constant)
        }
        self._last_reader = {operand: node for node in nodes for operand in node.inputs}

    def __reduce__(self) -> tuple[Any, ...]:
        options = str(self.device), self._dtype is torch.float64, self._threads
        kept = {"parameters": self.parameters, "_state": self._state}
        return type(self), (self.graph, *options), kept

    def nested(self, body: Graph) -> "TorchRunner":
        """A runner like this one, for the body of a loop."""
        return TorchRunner(body, str(self.device), self._dtype is torch.float64, self._threads)

    def tensor(self, array: ArrayLike) -> Tensor:
        return torch.from_numpy(np.array(array, self._precision, order="C")).to(self.device)

    def apply(self, node: Node, *operands: Tensor) -> Tensor:
        if node.op.form is Form.SOURCE:
            return operands[0] if node.is_float else on_grid(node, self, operands[0])
        lowering: Callable[..., Tensor] | None = node.op.lowering("torch")
        assert lowering
        if node.is_float or node.op.form is Form.SELECT:
            return lowering(node, self, *operands)
        if node.op.form is not Form.QUANTIZER:
            steps = (self.tensor(x.type.step) for x in node.inputs)
            operands = tuple(rounded(x / step) for x, step in zip(operands, steps, strict=True))
        return lowering(node, self, *operands) * self.tensor(node.type.step)

    @contextmanager
    def _settings(self) -> Iterator[None]:
        """torch's settings are global, so they are put back."""
        threads = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            # A GPU would otherwise convolve with 10-bit mantissas.
            with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
                yield
        finally:
            torch.set_num_threads(threads)

    def forward(
        self,
        inputs: Mapping[str, Array | Tensor],
        wanted: Iterable[str | Node] | None = None,
        *,
        guided: bool = False,
    ) -> dict[str, Tensor]:
        nodes = dict(
            (x, self.graph[x]) if isinstance(x, str) else (x.name, self.graph.named[x.name])
            for x in (wanted or self.graph.outputs)
        )
        kept, tensors = set(nodes.values()), dict[Node, Tensor]()
        with self._settings():
            for node in self._nodes:
                operands = [tensors[x] for x in node.inputs] or [self._source(node, inputs)]
                y = self.apply(node, *operands)
                if guided and y.requires_grad and isinstance(node.op, _RECTIFIERS):
                    y.register_hook(torch.relu)  # type: ignore[no-untyped-call]
                    y = y.view_as(y)  # whose own gradient is not yet rectified
                tensors[node] = y
                for operand in node.inputs:
                    if self._last_reader[operand] is node and operand not in kept:
                        tensors.pop(operand, None)
        return {name: tensors[node] for name, node in nodes.items()}

    def _source(self, node: Node, inputs: Mapping[str, Array | Tensor]) -> Tensor:
        if node.is_constant:
            return self.parameters[node.name][None]
        given = inputs[node.name]
        x = given.to(self.device, self._dtype) if isinstance(given, Tensor) else self.tensor(given)
        return x if x.requires_grad or not torch.is_grad_enabled() else x.detach().requires_grad_()

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        samples = len(next(iter(inputs.values())))
        largest = max(node.type.size for node in self._nodes if not node.is_constant)
        group = max(1, _GROUP_ELEMENTS // largest)
        outputs = {
            name: np.empty((samples, *node.shape), np.float32)
            for name, node in self.graph.outputs.items()
        }
        for start in range(0, samples, group):
            with torch.no_grad():
                results = self.forward({k: x[start : start + group] for k, x in inputs.items()})
            for name, y in results.items():
                outputs[name][start : start + group] = y.detach().cpu().numpy()
        return outputs

"""The torch backend, through which passes get gradients. torch loads only when it is used."""

from dataclasses import dataclass, field
from importlib.util import find_spec

from qir import Backend, Runner, Target
from qir.errors import ToolError
from qir.ir import Graph


@dataclass(frozen=True)
class TorchBackend(Backend):
    """Runs a graph of any stage differentiably in PyTorch, on a GPU if there is one."""

    name = "torch"

    device: str = field(default="auto", metadata={"help": "auto, cpu, cuda or cuda:N"})
    double: bool = field(default=False, metadata={"help": "compute in float64, not float32"})

    def build(self, graph: Graph, target: Target, threads: int) -> Runner:
        if find_spec("torch") is None:
            raise ToolError("the torch backend needs the extra qir[torch]: pip install torch")
        from qir_backends.torch.runner import TorchRunner

        return TorchRunner(graph, self.device, self.double, threads)

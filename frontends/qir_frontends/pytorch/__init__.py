"""The PyTorch frontend: modules, through `torch.export`, and `.pt2` files, without torch."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qir import Frontend, LoadOptions
from qir.ir import Graph


@dataclass(frozen=True)
class TorchFrontend(Frontend):
    """Reads PyTorch modules, exported programs and .pt2 files. It never unpickles."""

    name = "pytorch"
    # Pickles come here too, to be refused with the remedy.
    suffixes = (".pt2", ".pt", ".pth", ".ckpt", ".pkl")

    def accepts(self, source: object) -> bool:
        torch = sys.modules.get("torch")  # whoever holds a module has imported it
        if torch and isinstance(source, torch.nn.Module | torch.export.ExportedProgram):
            return True
        return super().accepts(source)

    def load(self, source: Any, options: LoadOptions) -> Graph:
        from qir_frontends.builder import naming
        from qir_frontends.pytorch.importer import import_program

        if isinstance(source, Path):
            from qir_frontends.pytorch.archive import read_archive

            with naming(source):
                return import_program(source.stem, read_archive(source), options)
        from qir_frontends.pytorch.modules import capture, one_sample

        name = type(source).__name__
        with naming(name):
            program = capture(source, options.example_inputs)
            graph = import_program(name, program, options)
            # Attention moves the batch off the first axis, where the builder cannot follow it.
            kept = {x.name: x.shape for x in graph.inputs}
            lost = any(kept.get(x.name) == x.shape for x in program.inputs)
            if lost and (sample := one_sample(source, options.example_inputs)):
                return import_program(name, capture(source, sample), options)
            return graph

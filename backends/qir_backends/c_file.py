"""The backend that writes a `.c` file and its header."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qir import Backend, Runner, Target
from qir.errors import OutputError
from qir.ir import Graph
from qir.pipeline import FOLDER, spell_component
from qir_backends.c.code import identifier
from qir_backends.c.component.entry_points import source
from qir_backends.c.component.harness import harness
from qir_backends.c.component.header import Origin, header, source_head
from qir_backends.c.component.packages import MARK, Package, package_files
from qir_backends.c.component.ports import Interface
from qir_backends.c.identity import model_hash
from qir_backends.c.program import Program
from qir_backends.c.schedule import lowered
from qir_backends.c.target import Portable, c_target
from qir_backends.c.vectors import random_vector


@dataclass(frozen=True)
class CBackend(Backend):
    """Writes an integer program as one C99 file and its header: no heap, float or library."""

    name = "c"
    suffixes = (".c",)

    prefix: str = field(
        default="", metadata={"help": "the start of every public name; by default, the file's name"}
    )
    self_test: bool = field(
        default=False, metadata={"help": "add a sample, and a function that checks its outputs"}
    )
    harness: bool = field(
        default=False, metadata={"help": "add the function with which a board answers `qir board`"}
    )
    package: Package | None = field(
        default=None,
        metadata={"help": "write a folder for this build system, with an example; `-o` names it"},
    )

    @property
    def writes_folder(self) -> bool:
        return self.package is not None

    def export(self, graph: Graph, path: Path, target: Target | None) -> dict[Path, bytes]:
        device = c_target(target or Portable())
        program = Program.of(graph, device)
        device.check(graph)
        prefix = identifier(self.prefix or (path.resolve() if self.package else path).stem)
        interface = Interface(program, prefix, self.self_test, self.harness)
        origin = Origin(model_hash(graph), spell_component(device), spell_component(self))
        code = path / "src" / f"{prefix}.c" if self.package else path
        declarations = code.with_suffix(".h")
        if re.search(r'["\\\x00-\x1f]|\?\?', declarations.name):
            raise OutputError(f"C cannot include a header named {declarations.name!r}; rename it")
        vector = random_vector(graph) if self.self_test else None
        serving = harness(interface, origin, lowered(graph)) if self.harness else []
        head = source_head(interface, origin, declarations.name)
        files = {code: source(interface, head, vector, serving)}
        files[declarations] = header(interface, origin, graph)
        if self.package:
            files |= {path / name: x for name, x in package_files(self.package, interface).items()}
        contents = {file: text.encode(errors="surrogateescape") for file, text in files.items()}
        return _with_folders(path, contents) if self.package else contents

    def check_board(self, graph: Graph, *arguments: Any, **options: Any) -> dict[str, Any]:
        from qir_backends.c.component.board import check_board

        return check_board(graph, *arguments, **options)

    def build(self, graph: Graph, target: Target, threads: int) -> Runner:
        """Run the portable C, which is what a file holds unless a target is named."""
        from qir_backends.native.runner import NativeRunner

        return NativeRunner(graph.copy(), Portable(), threads)


def _with_folders(root: Path, files: dict[Path, bytes]) -> dict[Path, bytes]:
    """A package has files that `-o` does not name, so it replaces only those that qir wrote."""
    for file in files:
        if file.is_file() and MARK.encode() not in file.read_bytes():
            raise OutputError(
                f"the package would replace {file}, which qir did not write; name another folder"
            )
    folders = {root / inner for file in files for inner in file.relative_to(root).parents}
    return dict.fromkeys(sorted(folders), FOLDER) | files

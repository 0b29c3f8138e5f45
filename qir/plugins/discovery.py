"""Finds plugins: the installed packages that have an entry point, and files that users name."""

import sys
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from zlib import crc32

from qir.errors import PluginError
from qir.files import protect


@dataclass(frozen=True)
class Provider:
    """A package or a file that holds plugins."""

    name: str
    version: str = ""

    @property
    def is_built_in(self) -> bool:
        return self.name == "qir"

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()


@cache
def installed() -> list[tuple[Provider, EntryPoint]]:
    found = []
    for entry in entry_points(group="qir"):
        about = entry.dist.metadata if entry.dist else None
        provider = Provider(about["Name"], about["Version"]) if about else Provider(entry.name)
        found.append((provider, entry))
    return sorted(found, key=lambda pair: (not pair[0].is_built_in, pair[0].name))


def load_file(path: Path) -> ModuleType:
    """Import a file once, so that its classes are the same ones in every registry."""
    protect(path, "a plugin")
    name = f"qir_plugin_{crc32(bytes(path.resolve()) + path.read_bytes()):08x}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise PluginError("a plugin is a .py file")
        sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]

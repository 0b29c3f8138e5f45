"""Building shared libraries with the host's C compiler, and keeping them for the user."""

from __future__ import annotations

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from qir.errors import ToolError

_FLAGS = ("-std=gnu11", "-shared", "-fPIC", "-pthread", "-fno-math-errno", "-fno-trapping-math")
_CACHE_BYTES = 2**30


def load_library(
    key: bytes, flags: Iterable[str], files: Callable[[], Mapping[str, bytes]]
) -> ctypes.CDLL:
    """The library built from `model.c` among `files()`, which `key` identifies."""
    command = [*_compiler(), *_FLAGS, "-ffp-contract=off", *flags]
    built_by = repr((command, Path(command[0]).stat().st_mtime_ns, os.uname().machine))
    name = hashlib.sha256(key + built_by.encode()).hexdigest()[:40] + ".so"
    cache = _private_folder()
    if cache:
        with suppress(OSError):  # not built yet, or damaged
            if _is_whole(cache / name):
                os.utime(cache / name)
                return ctypes.CDLL(str(cache / name))
    try:
        with tempfile.TemporaryDirectory(prefix="qir-", dir=cache) as folder:
            built = Path(folder) / name
            _build(command, files(), built)
            library = ctypes.CDLL(str(built))
            if cache:
                with built.open("ab") as file:
                    file.write(_seal(built.stat().st_size))
                _trim(cache)
                built.replace(cache / name)  # atomic, so concurrent builders do no harm
            return library
    except OSError as error:
        raise ToolError(
            f"cannot build the native model: {error}; QIR_CACHE can name another folder for it"
        ) from None


def _compiler() -> list[str]:
    named = shlex.split(os.environ.get("CC", ""))
    for name in named[:1] or ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return [str(Path(path).absolute()), *named[1:]]
    missing = f"CC names {named[0]!r}, which was not found" if named else "none is on the PATH"
    raise ToolError(
        f"the native backend needs a C compiler, and {missing}; install gcc or clang, set CC to "
        "one, or use the numpy backend"
    )


def _build(command: list[str], files: Mapping[str, bytes], library: Path) -> None:
    for name, content in files.items():
        library.with_name(name).write_bytes(content)
    done = subprocess.run(
        [*command, "model.c", "-o", library.name, "-lm"],
        cwd=library.parent,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode or not library.exists():
        lines = done.stderr.strip().splitlines() or ["it gave no reason"]
        reason = next((line for line in lines if "error" in line.lower()), lines[-1])
        raise ToolError(f"the C compiler {command[0]} failed ({reason}); set CC to gcc or clang")


def _seal(size: int) -> bytes:
    return b"qir" + size.to_bytes(8, "little")


def _is_whole(library: Path) -> bool:
    """Loading a truncated library would kill the process, so each ends with its own length."""
    with library.open("rb") as file:
        size = file.seek(-len(_seal(0)), os.SEEK_END)
        return file.read() == _seal(size)


def _private_folder() -> Path | None:
    """The cache, unless it cannot be written, or another user could put code in it."""
    with suppress(OSError, RuntimeError):
        root = os.environ.get("QIR_CACHE")
        shared = os.environ.get("XDG_CACHE_HOME")
        folder = (Path(root) if root else Path(shared or Path.home() / ".cache") / "qir") / "native"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid == os.getuid() and status.st_mode & 0o722 == 0o700:
            return folder.absolute()
    return None


def _trim(cache: Path) -> None:
    """Keep the most recently used libraries."""
    with suppress(FileNotFoundError):  # another process is at it
        total = 0
        for path in sorted(cache.glob("*.so"), key=lambda path: -path.stat().st_mtime):
            total += path.stat().st_size
            if total > _CACHE_BYTES:
                path.unlink()

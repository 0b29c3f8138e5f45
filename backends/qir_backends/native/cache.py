"""Building shared libraries with the host's C compiler, and keeping them for the user."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from qir.errors import ToolError, UnsupportedError

_FLAGS: tuple[str, ...] = ("-std=gnu11", "-shared", "-fPIC", "-pthread")
# Inputs must round as IEEE 754 says, whatever flags `CC` holds.
_FLAGS += ("-fno-fast-math", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
_CACHE_BYTES = 2**30


def load_library(
    key: bytes, flags: Iterable[str], files: Callable[[], Mapping[str, bytes]]
) -> ctypes.CDLL:
    """The library built from `model.c` among `files()`, which `key` identifies."""
    if not hasattr(os, "getuid"):
        raise UnsupportedError(
            "the native backend needs Linux, macOS or another POSIX system; use the numpy backend"
        )
    command = [*_compiler(), *_FLAGS, *flags]
    built_by = repr((command, Path(command[0]).stat().st_mtime_ns, platform.machine()))
    stem = hashlib.sha256(key + built_by.encode()).hexdigest()[:40]
    cache = _private_folder()
    for path in cache.glob(f"{stem}-*.so") if cache else ():
        with suppress(OSError):  # another process has trimmed it away
            if path.name == _sealed_name(stem, path):
                os.utime(path)
                return ctypes.CDLL(str(path))
    try:
        with tempfile.TemporaryDirectory(prefix="qir-", dir=cache) as folder:
            built = Path(folder) / f"{stem}.so"
            _build(command, files(), built)
            library = ctypes.CDLL(str(built))
            if cache:
                _trim(cache)
                # This is atomic, so concurrent builders do no harm.
                built.replace(cache / _sealed_name(stem, built))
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


def _sealed_name(stem: str, library: Path) -> str:
    """Loading a damaged library can kill the process, so its name holds its checksum. The file
    itself must stay as the linker left it, because macOS signs it."""
    return f"{stem}-{zlib.crc32(library.read_bytes()):08x}.so"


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

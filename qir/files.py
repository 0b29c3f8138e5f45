"""Writing results so that no file is lost: not an input, and not an earlier result."""

import os
import shutil
import signal
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from qir.errors import OutputError

MODEL, WEIGHTS = "the model", "the model's weights"


class _Folder(bytes):
    """The contents of a path that is a folder."""


FOLDER = _Folder()

# The files that the job in hand has read, each with what it is to the user.
_INPUTS: ContextVar[set[tuple[Path, str]]] = ContextVar("inputs")


@contextmanager
def guarding_inputs() -> Iterator[None]:
    """One job: within it, no file given to `protect` can be written."""
    token = _INPUTS.set(set())
    try:
        yield
    finally:
        _INPUTS.reset(token)


def protect(path: Path, role: str) -> None:
    """Declare that `path` is read as `role`, such as `WEIGHTS`, so that no output replaces it."""
    _INPUTS.get(set()).add((path, role))


def allow_rewriting_model() -> None:
    """Let outputs replace the model and its weights, for a job that writes the model back."""
    inputs = _INPUTS.get(set())
    inputs -= {(path, role) for path, role in inputs if role in (MODEL, WEIGHTS)}


def is_same_file(a: Path, b: Path) -> bool:
    """Whether two paths lead to one file, through links of either kind."""
    return _identity(a) == _identity(b)


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:  # yet to be written
        return os.path.normcase(os.path.realpath(path))
    return status.st_dev, status.st_ino


def check_writable(*paths: Path, folders: Collection[Path] = ()) -> None:
    """Fail now, rather than after the work, if `paths` plainly cannot all be written.
    `folders` will be made if they are missing."""
    for folder in folders:
        if folder.exists() and not folder.is_dir():
            raise OutputError(f"cannot write the folder {folder}: it is a file")
        if not (folder.parent.is_dir() or folder.parent in folders):
            raise OutputError(
                f"cannot write {folder}: there is no folder {folder.parent}; create it"
            )
    taken = {_identity(path): f"{role}, {path}" for path, role in _INPUTS.get(set())}
    for path in paths:
        try:
            if path.is_dir():
                raise OutputError(f"cannot write {path}: it is a folder; name a file in it")
            if not (path.parent.is_dir() or path.parent in folders):
                raise OutputError(
                    f"cannot write {path}: there is no folder {path.parent}; create it"
                )
            if is_stream(path):
                continue
        except OSError as error:
            raise OutputError(f"cannot write {path}: {error.strerror}") from None
        if other := taken.get(identity := _identity(path)):
            raise OutputError(f"cannot write {path}: it would replace {other}; choose another name")
        taken[identity] = f"another output, {path}"


def is_stream(path: Path) -> bool:
    """Whether `path` is a device or a pipe, which is written to and never replaced."""
    return path.is_char_device() or path.is_fifo()


def write_files(*groups: Mapping[Path, bytes]) -> list[Path]:
    """Write all the files of all `groups`, or none of them. Returns their paths."""
    entries = [entry for group in groups for entry in group.items()]
    files = [(path, contents) for path, contents in entries if contents is not FOLDER]
    folders = [path for path, contents in entries if contents is FOLDER]
    check_writable(*(paths := [path for path, _ in files]), folders=folders)
    missing = [folder for folder in sorted(folders) if not folder.exists()]
    drafts: dict[Path, Path] = {}
    path = None
    try:
        for path in missing:
            path.mkdir(exist_ok=True)
        for path, contents in files:
            if is_stream(path):
                path.write_bytes(contents)
                continue
            final = path.resolve()
            draft = final.with_name(f".qir-{os.urandom(8).hex()}.tmp")
            drafts[draft] = final
            draft.write_bytes(contents)
            if final.exists():
                shutil.copymode(final, draft)
        with _uninterrupted():
            for draft, path in drafts.items():
                draft.replace(path)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)
        for folder in reversed(missing):
            with suppress(OSError):  # it is empty only after a failure
                folder.rmdir()
    return paths


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put Ctrl-C off until the block ends."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler or signal.SIG_DFL)
    if caught:
        signal.raise_signal(signal.SIGINT)

"""Writing results so that a failure, a full disk or Ctrl-C leaves the earlier ones whole."""

import os
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from qir.errors import OutputError


def check_writable(path: Path) -> None:
    """Fail now, rather than after the work, if `path` plainly cannot be written."""
    try:
        if path.is_dir():
            raise OutputError(f"cannot write {path}: it is a folder; name a file in it")
        if not path.parent.is_dir():
            raise OutputError(f"cannot write {path}: there is no folder {path.parent}; create it")
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from None


def is_stream(path: Path) -> bool:
    """Whether `path` is a device or a pipe, which is written to and never replaced."""
    return path.is_char_device() or path.is_fifo()


def write_files(files: Mapping[Path, bytes]) -> None:
    """Write all of `files`, or none of them."""
    drafts: dict[Path, Path] = {}
    path = None
    try:
        for path, contents in files.items():
            check_writable(path)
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

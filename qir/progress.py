"""Progress bars and notes, for compilations that someone may be watching."""

import logging
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from qir.pipeline.context import Reporter
from qir.wording import for_reader

T = TypeVar("T")


class ProgressReporter(Reporter):
    """Draws bars if standard error is a terminal, and tells the rest to the logger `qir`."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._bars: Any = None

    def progress(
        self, items: Iterable[T], description: str, total: int | None = None
    ) -> Iterable[T]:
        return self._tracked(items, description, total) if sys.stderr.isatty() else items

    def note(self, text: str) -> None:
        text = for_reader(text)
        if text not in self.notes:  # a search runs the same passes many times
            self.notes.append(text)
            self.tell(text, logging.INFO)

    def warn(self, text: str) -> None:
        text = for_reader(text)
        if text not in self.warnings:
            self.warnings.append(text)
            self.tell(text, logging.WARNING)

    def tell(self, text: str, level: int) -> None:
        logging.getLogger("qir").log(level, "%s", text)

    def _tracked(self, items: Iterable[T], description: str, total: int | None) -> Iterable[T]:
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        # Bars nest when a search runs a pipeline, so they share one display.
        self._bars = self._bars or Progress(console=Console(stderr=True), transient=True)
        task = self._bars.add_task(escape(description))
        self._bars.start()
        try:
            yield from self._bars.track(items, total, task_id=task)
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks:
                self._bars.stop()

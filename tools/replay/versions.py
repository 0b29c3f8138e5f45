"""A version of qir's source, and what it makes, kept under build/replay/."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.cache import CHECKOUT

PACKAGES = ("qir", "passes", "frontends", "backends")


def git(*arguments: str, **environment: str) -> str:
    command = ["git", "-C", str(CHECKOUT), *arguments]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


def cache_folder() -> Path:
    """In the main checkout, so that its worktrees share results."""
    common = Path(git("rev-parse", "--path-format=absolute", "--git-common-dir"))
    return common.parent / "build" / "replay"


@dataclass(frozen=True)
class Version:
    tree: str  # the git object that holds the source
    folder: Path  # named after the packages' contents: a change to docs or tests keeps it

    @classmethod
    def of(cls, revision: str | None) -> "Version":
        """A commit, or with None the working tree as it is now, new files included."""
        tree = _working_tree() if revision is None else git("rev-parse", f"{revision}^{{tree}}")
        digest = hashlib.sha256(git("ls-tree", tree, *PACKAGES).encode()).hexdigest()
        return cls(tree, cache_folder() / digest[:12])

    def run(self, jobs: Iterable[dict[str, Any]]) -> None:
        """Have this version do those of the worker's `jobs` that have no result yet."""
        missing = [job for job in jobs if not Path(job["result"]).exists()]
        if not missing:
            return
        with tempfile.TemporaryDirectory() as source:
            git("archive", "--output", f"{source}/source.tar", self.tree, *PACKAGES)
            subprocess.run(["tar", "-xf", "source.tar"], cwd=source, check=True)
            path = os.pathsep.join([source, *(f"{source}/{name}" for name in PACKAGES[1:])])
            # Float sums, and so the rounded weights, may depend on the number of threads.
            fixed = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            subprocess.run(
                [sys.executable, str(Path(__file__).with_name("worker.py"))],
                input=json.dumps(missing, default=str).encode(),
                env=os.environ | fixed,
                check=True,
            )


def _working_tree() -> str:
    with tempfile.TemporaryDirectory() as folder:
        index = f"{folder}/index"
        git("add", "--all", *PACKAGES, GIT_INDEX_FILE=index)
        return git("write-tree", GIT_INDEX_FILE=index)

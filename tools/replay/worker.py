"""Runs inside one version of qir, so it keeps to the Python interface that every version has.

Standard input holds a JSON list of jobs. A job that fails leaves its error as its result.
"""

import json
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import qir


@cache
def _load(path: str) -> Any:
    return qir.load(path)


def _run(job: dict[str, Any], folder: Path) -> None:
    if "program" in job:
        qir.save(_load(job["program"]), folder / "model.c", target=job["target"])
        return
    calib = np.load(job["calib"]) if job["calib"] else None
    graph = qir.load(job["model"], **job["preprocessing"])
    qir.save(qir.compile(graph, job["pipeline"], calib=calib), folder / "model.qir")


def main() -> None:
    for job in json.load(sys.stdin):
        result = Path(job["result"])
        result.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=result.parent))
        try:
            _run(job, draft)
        except Exception as error:
            (draft / "error.txt").write_text(f"{type(error).__name__}: {error}\n")
        if not result.exists():  # another run may have made it meanwhile
            draft.rename(result)


if __name__ == "__main__":
    main()

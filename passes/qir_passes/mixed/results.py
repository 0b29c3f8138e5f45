"""What a search leaves besides the program: the front of a sweep, and a pipeline to replay."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from qir.ops import Input
from qir.pipeline import format_config, spell_component
from qir.preprocessing import Preprocessing
from qir_passes.mixed.search import Search, Trial, Widths


def front(search: Search, ladder: Sequence[Widths], points: int) -> list[str]:
    """A table of accuracy against size, for rungs whose sizes are evenly spaced in ratio."""
    sizes = np.log([max(search.weight_bytes(rung), 1) for rung in ladder])
    marks = np.linspace(sizes[0], sizes[-1], points)
    rungs = sorted({int(np.abs(sizes - mark).argmin()) for mark in marks})
    progress = search.context.reporter.progress(rungs, "sweeping", len(rungs))
    trials = [search.trial(ladder[rung]) for rung in progress]
    unit, widest = search.judge.unit, max(trials[-1].cost.weight_bytes, 1)
    lines = [f"weight bytes  of widest  SQNR, dB{f'  drop, {unit}' if unit else ''}"]
    for trial in trials:
        size, (drop, sqnr) = trial.cost.weight_bytes, trial.verdict.measured
        lost = f"{drop:8.2f}" if unit else ""
        lines.append(f"{size:12,}  {size / widest:9.1%}  {sqnr:8.1f}{lost}")
    return lines


def replay_config(trial: Trial, comment: str) -> str:
    """The TOML pipeline that makes the trial's program from the same model and samples."""
    source, target = trial.search.source, trial.context.target
    settings: dict[str, Any] = {
        k: v or None for k, v in asdict(Preprocessing.recorded(source)).items()
    }
    ranges = {node.op.range for node in source.inputs if isinstance(node.op, Input)}
    settings |= {
        "input_range": ranges.pop() if len(ranges) == 1 else None,
        "outputs": source.meta.get("outputs"),
        "state": source.meta.get("state"),
        "goal": 0,  # the overrides hold the repairs
        "target": None if target.name == "host" else spell_component(target),
    }
    passes = ",".join([*map(spell_component, trial.context.earlier), trial.search.pipeline])
    return format_config(passes, trial.context.overrides, comment, **settings)

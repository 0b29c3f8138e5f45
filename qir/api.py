"""The Python interface. See docs/python.md.

Every function takes `plugins`: paths of one-file plugins, or modules, beside the installed ones;
or, within a pass, its `context.registry`.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from qir import accuracy, compiler
from qir.compiler import Compilation, Settings
from qir.data import open_data
from qir.differentiable import differentiable
from qir.errors import PipelineError, UnsupportedError
from qir.files import check_writable, guarding_inputs, write_files
from qir.ir import Graph, Stage
from qir.pipeline.components import Pass
from qir.pipeline.context import Catalog, Context
from qir.plugins.registry import Registry
from qir.progress import ProgressReporter
from qir.runner import Runner
from qir.summary import summarize

StrPath = str | os.PathLike[str]
Plugins = Iterable[Any] | Catalog
Numbers = float | Sequence[float] | None


def load(
    source: Any,
    example_inputs: Any = None,
    *,
    scale: Numbers = None,
    mean: Numbers = None,
    std: Numbers = None,
    input_range: tuple[float, float] | None = None,
    outputs: Iterable[str] | None = None,
    dims: Mapping[str, int] | None = None,
    constants: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    plugins: Plugins = (),
    **reading: Any,
) -> Graph:
    """Read a model from a file, or from a `torch.nn.Module` and its `example_inputs`.

    `(x * scale - mean) / std` goes in front of it, and `input_range` declares the raw values that
    it is fed. `outputs` cuts it at named values. `dims` fixes dynamic dimensions, by name,
    and `constants` fixes inputs at these values. `state` gives the output that is fed back to each
    input that is state. Other keywords say how data files are read, such as `hop` and `columns`.
    """
    settings = Settings(None, None, None, scale, mean, std, input_range, outputs, reading=reading)
    settings = replace(settings, constants=constants, state=state)
    return compiler.load(source, _registry(plugins), settings, example_inputs, dims)


@guarding_inputs()
def compile(
    graph: Graph,
    pipeline: StrPath | Pass | Sequence[str | Pass] | None = None,
    calib: Any = None,
    target: str | None = None,
    *,
    eval: Any = None,
    scale: Numbers = None,
    mean: Numbers = None,
    std: Numbers = None,
    input_range: tuple[float, float] | None = None,
    outputs: Iterable[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    goal: float | None = None,
    metric: Callable[..., float] | str | None = None,
    loss: Callable[..., Any] | None = None,
    report: StrPath | None = None,
    plugins: Plugins = (),
    **reading: Any,
) -> Graph:
    """Run a pipeline on a copy of `graph`: text, the path of a TOML file, or passes.

    With none, a float graph gets `int8` and a quantized one `fold,fixpoint`. An integer program
    is measured on some of `calib`, and repaired until its worst output has `goal` dB; its
    `accuracy` has the figures. `metric` and `loss` are for search passes, and `report` is an HTML
    file to write. The rest are as for `load`.
    """
    chosen = compiler.read_pipeline(pipeline)
    settings = Settings(
        calib,
        eval,
        target,
        scale,
        mean,
        std,
        input_range,
        outputs,
        goal,
        constants,
        state,
        reading=reading,
    )
    settings = settings.over(chosen)
    source = settings.adapt(compiler.checked(graph).copy())
    compilation = Compilation.prepare(
        source,
        chosen,
        settings,
        _registry(plugins),
        metric=metric,
        loss=loss,
        reporter=ProgressReporter(),
    )
    if report:
        check_writable(Path(report))
    result, context = compilation.run(), compilation.context
    page = {}
    if report:
        from qir.report.page import render_report

        summary, scores = summarize(result, context.target), compilation.scores()
        page[Path(report)] = render_report(compilation, result, summary, scores).encode()
    write_files(context.files, page)
    return result


def save(
    graph: Graph,
    path: StrPath,
    *,
    format: str | None = None,
    target: str | None = None,
    plugins: Plugins = (),
) -> list[Path]:
    """Write `graph` by the suffix of `path`, or by a `format` such as `onnx(form=qdq)`.

    Returns the files written: all of them appear, or none.
    """
    registry, path = _registry(plugins), Path(path)
    backend = compiler.exporter(path, registry, [format] if format else [])
    device = registry.create("target", target) if target else None
    return write_files(backend.export(compiler.checked(graph), path, device))


def build(
    graph: Graph,
    backend: str = "numpy",
    threads: int = 1,
    target: str = "host",
    *,
    plugins: Plugins = (),
) -> Runner:
    """A function from real inputs to real outputs, at any batch size."""
    if not isinstance(threads, int) or threads < 1:
        raise PipelineError(f"threads must be a whole number from 1 up, not {threads!r}")
    return _context(plugins, target).build(compiler.checked(graph), backend, threads)


def evaluate(
    graph: Graph,
    data: Any,
    against: Graph | None = None,
    backend: str | None = None,
    *,
    metric: Callable[..., float] | str | None = None,
    plugins: Plugins = (),
    **reading: Any,
) -> accuracy.Scores:
    """Scores against the labels of `data`; and agreement and SQNR with another model, if given.

    `metric(outputs, labels)` is a further score, or the name of a plugin's.
    """
    graph = Settings(reading=reading).adapt(compiler.checked(graph).copy())
    dataset, context = open_data(data, graph), _context(plugins)
    context = replace(context, metric=compiler.metric_of(metric, context.registry))
    return compiler.score(graph, dataset, context, against, backend)


def layer_errors(
    graph: Graph, data: Any, against: Graph, *, plugins: Plugins = ()
) -> accuracy.LayerErrors:
    """Each layer's error against the source model, its causes, and what would remedy them."""
    graph, against = compiler.comparable(compiler.checked(graph), against)
    dataset = open_data(data, graph, strict_labels=False)
    return accuracy.layer_errors(graph, against, dataset, _context(plugins))


def show(graph: Graph, target: str = "host", *, plugins: Plugins = ()) -> dict[str, Any]:
    """Layers, widths and sizes, as `qir show --json` prints them."""
    return asdict(summarize(compiler.checked(graph), _context(plugins, target).target))


def trainable(
    graph: Graph,
    calib: Any = None,
    *,
    weights: int | None = None,
    activations: int | None = None,
    plugins: Plugins = (),
) -> Any:
    """A `torch.nn.Module` that computes `graph`, with its weights, biases and steps as parameters.

    Given bits for `weights` or `activations`, from 1 up, a float graph first gets quantizers that
    are calibrated on `calib`. `load` takes the module back.
    """
    if compiler.checked(graph).stage is Stage.INTEGER:
        raise UnsupportedError("an integer program cannot be trained; start from its float model")
    if weights is not None or activations is not None:
        # Binary tensors start from a calibration for two bits. Their weights have no room to
        # absorb a step for each channel.
        widths = [
            2 if bits == 1 else 8 if bits is None else bits for bits in (weights, activations)
        ]
        scheme = "calibrate(weights={}, activations={}, activation_steps=tensor)".format(*widths)
        graph = compile(graph, f"{scheme},errorfeedback", calib, plugins=plugins)
    backend = differentiable(graph, _context(plugins), device="cpu")
    from qir.training import Trainable

    return Trainable(
        graph, backend, binary_weights=weights == 1, binary_activations=activations == 1
    )


def parse(text: str, *, plugins: Plugins = ()) -> Graph:
    """The graph that `text`, in the text form, spells."""
    from qir.source import Source
    from qir.text import parse_graph

    return parse_graph(Source(text, "the text"), _registry(plugins).classes("op"))


def to_text(graph: Graph) -> str:
    """The whole of `graph` in the text form, large arrays included."""
    from qir.text import format_graph

    return format_graph(compiler.checked(graph))


def _context(plugins: Plugins, target: str = "host") -> Context:
    registry = _registry(plugins)
    return Context(registry, registry.create("target", target))


def _registry(plugins: Plugins) -> Catalog:
    return Registry(plugins) if isinstance(plugins, Iterable | os.PathLike) else plugins

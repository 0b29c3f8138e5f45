"""`qir compile`."""

import sys
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

from qir import compiler
from qir.accuracy import Scores
from qir.cli.session import registry_of, settings_of
from qir.cli.terminal import TerminalReporter, describe_size, print_json
from qir.compiler import Compilation, PassRecord
from qir.display import printable
from qir.errors import OutputError, PipelineError, unknown
from qir.files import allow_rewriting_model, check_writable, is_same_file, write_files
from qir.ir import Graph
from qir.pipeline.components import Backend
from qir.pipeline.plan import spell_component
from qir.plugins.registry import Registry
from qir.summary import Summary, summarize


def run(args: Namespace) -> None:
    registry, reporter = registry_of(args), TerminalReporter()
    pipeline = compiler.read_pipeline(args.config or args.pipeline)
    settings = settings_of(args).over(pipeline)
    exporters = _exporters(args, registry)
    if settings.target is None:
        implied = (backend.target for backend in exporters.values() if backend.target)
        settings = replace(settings, target=next(implied, None))
    source = compiler.load(args.model, registry, settings, dims=args.dims)
    compilation = Compilation.prepare(
        source, pipeline, settings, registry, reporter=reporter, metric=args.metric
    )
    if any(_rewrites(Path(args.model), *output) for output in exporters.items()):
        allow_rewriting_model()
    folders = [path for path, backend in exporters.items() if backend.writes_folder]
    paths = (path for path in (*exporters, args.report) if path and path not in folders)
    check_writable(*paths, folders=folders)
    printed = _printed(args.print_after, compilation)

    def after(record: PassRecord) -> None:
        if record.action.name in printed:
            from qir.text import format_outline

            print(f"# after {record.action.name}\n{format_outline(record.graph)}", file=sys.stderr)

    graph, context = compilation.run(after), compilation.context
    named = context.target if settings.target else None
    groups = [backend.export(graph, path, named) for path, backend in exporters.items()]
    # The sizes are those of the C file if there is one, and that is portable by default.
    portable = not named and any(backend.name == "c" for backend in exporters.values())
    summary = summarize(
        graph, registry.create("target", "portable") if portable else context.target
    )
    scores = compilation.scores()
    if args.report:
        from qir.report.page import render_report

        groups.append({args.report: render_report(compilation, graph, summary, scores).encode()})
    files = write_files(context.files, *groups)

    if args.json:
        passes = [
            {"name": record.action.name, "seconds": record.seconds}
            for record in compilation.records
        ]
        extras = {
            "passes": passes,
            "notes": reporter.notes,
            "warnings": reporter.warnings,
            "files": list(map(str, files)),
            "accuracy": graph.accuracy and asdict(graph.accuracy),
            "eval": scores and asdict(scores),
        }
        print_json(asdict(summary) | extras)
    elif not exporters:
        from qir.text import format_graph, format_outline

        sys.stdout.write((format_outline if sys.stdout.isatty() else format_graph)(graph))
        sys.stdout.flush()
    print("\n".join(_describe(compilation, graph, summary, scores, files)), file=sys.stderr)


def _exporters(args: Namespace, registry: Registry) -> dict[Path, Backend]:
    if not args.format:  # only a format can make an output a folder
        check_writable(*dict.fromkeys(args.output), *filter(None, [args.report]))
    exporters = {path: compiler.exporter(path, registry, args.format) for path in args.output}
    for text in args.format:
        if registry.create("backend", text) not in exporters.values():
            raise OutputError(f"--format {text} fits none of the outputs; name one with -o")
    return exporters


def _rewrites(model: Path, output: Path, backend: Backend) -> bool:
    """Whether `output` is a `.qir` model written back in place, where its arrays go with it."""
    in_place = is_same_file(model, output) and is_same_file(model.parent, output.parent)
    return in_place and backend.name == "qir" and model.suffix.lower() in backend.suffixes


def _printed(wanted: list[str], compilation: Compilation) -> set[str]:
    names = {step.action.name for step in compilation.steps}
    for name in (wanted := [name.strip() for text in wanted for name in text.split(",")]):
        if name != "all" and name not in names:
            raise PipelineError(f"--print-after: {unknown('pass of this pipeline', name, names)}")
    return names if "all" in wanted else set(wanted)


def _describe(
    compilation: Compilation,
    graph: Graph,
    summary: Summary,
    scores: Scores | None,
    files: list[Path],
) -> list[str]:
    lines = [f"{printable(summary.name)}: {summary.heading}"]
    if compilation.records:
        timed = (f"{spell_component(r.action)} {r.seconds:.2f} s" for r in compilation.records)
        lines.append(f"  passes    {', '.join(timed)}")
    lines.append(f"  size      {describe_size(summary)}")
    for heading, text in graph.accuracy.describe() if graph.accuracy else ():
        lines.append(f"  {heading:10}{printable(text)}")
    if scores:
        accuracy = printable(", ".join(scores.describe()))
        lines.append(f"  accuracy  {accuracy}, on {scores.samples:,} samples")
    if files:
        lines.append(f"  wrote     {', '.join(map(str, files))}")
    return lines

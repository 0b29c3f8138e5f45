"""The report: one HTML page with no script and nothing to fetch."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from typing import Any

from qir.accuracy import LayerErrors, Scores, layer_errors
from qir.accuracy.tasks import title_of
from qir.compiler import Compilation
from qir.display import cell, html_table, short_names
from qir.ir import Graph, Node
from qir.options import options_of
from qir.patterns import chains, matches
from qir.pipeline.config import format_override
from qir.pipeline.plan import offered_options, spell_component
from qir.report import charts, drawing
from qir.report.rows import COLUMNS, layer_rows
from qir.summary import Summary, estimate_cost, layers_of

_BLOCKS = "[CF][^CF]*"  # shown when no pass has a pattern of its own
_WIDEST_NAME = 32
_TEXT = ("name", "op", "type", "cause")
# Columns in which a bar behind each figure shows its size.
_METERED = {
    "error_share": "harm",
    "flash_bytes": "cost",
    "arena_bytes": "cost",
    "operations": "cost",
}
_PICTURES = {
    "histogram": ("values", "Stored values, from the least that the type holds to the greatest"),
    "contribution": ("contribution", "Each channel's share, greatest first"),
}


def render_report(
    compilation: Compilation, program: Graph, summary: Summary, scores: Scores | None
) -> str:
    context = compilation.context
    data = context.eval or context.calib
    measured = (
        layer_errors(compilation.measured, compilation.source, data, context) if data else None
    )
    rows = layer_rows(summary, measured)
    sections = {
        "Outputs": _outputs(scores or (measured.scores if measured else None)),
        "Repairs": _repairs(program),
        "Causes of error": _advice(compilation, measured),
        "Error along the network": _errors(rows, measured),
        "Memory over time": _memory(rows, summary),
        "Layers": _layers(program, rows, context.findings.get("contribution", {})),
        "Substructures of the source": _substructures(compilation),
        "Passes": _passes(compilation),
    }
    shown = {title: body for title, body in sections.items() if body}
    links = "".join(f'<a href="#part-{i}">{title}</a>' for i, title in enumerate(shown))
    body = (
        f'<h2 id="part-{i}">{title}</h2>\n{text}' for i, (title, text) in enumerate(shown.items())
    )
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width">',
            '<meta http-equiv="Content-Security-Policy" '
            "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            f"<title>{_text(summary.name)}: qir report</title>",
            f"<style>\n{files('qir.report').joinpath('style.css').read_text('utf-8')}</style>",
            f"<h1>{_text(summary.name)}</h1>\n<nav>{links}</nav>",
            _headline(compilation.source, summary, scores),
            *body,
            "</html>\n",
        ]
    )


def _text(value: Any) -> str:
    return escape(cell(value))


def _headline(source: Graph, summary: Summary, scores: Scores | None) -> str:
    target = summary.target or "estimate"
    cards = [
        (
            "program",
            "integer-only" if summary.integer_only else summary.stage,
            f"from {source.stage}",
        ),
        (
            "weights",
            f"{summary.weight_bytes:,} B",
            f"from {estimate_cost(source).weight_bytes:,} B",
        ),
        ("flash", f"{summary.flash_bytes:,} B", target),
        ("RAM", f"{summary.arena_bytes:,} B", target),
        ("operations", f"{summary.operations:,}", "per sample"),
    ]
    if scores:
        on = f"{scores.samples:,} samples"
        for key, value in scores.metrics.items():
            title, spell = title_of(key)
            cards.append(
                (escape(title), spell(value), f"from {spell(scores.against_metrics[key])}")
            )
        if scores.agreement is not None:
            cards.append(("agreement", f"{scores.agreement:.2f}%", on))
        cards.append(("SQNR of the worst output, dB", cell(scores.worst_sqnr), on))
    shown = (f"<div>{label}<b>{value}</b>{escape(note)}</div>" for label, value, note in cards)
    return f'<div class="cards">{"".join(shown)}</div>'


def _outputs(scores: Scores | None) -> str:
    if scores is None:
        return ""
    rows = [
        (x.name, x.sqnr, *worst, ", ".join(map(cell, x.columns or ())) or None)
        for x in scores.outputs
        for worst in [(x.worst_sqnr, x.worst) if x.worst_sqnr != x.sqnr else (None, None)]
    ]
    caption = f"SQNR about the mean, in dB, on {scores.samples:,} samples."
    return html_table(caption, ("output", "in all", "at worst", "in", "each column"), rows)


def _repairs(program: Graph) -> str:
    return program.accuracy.repairs_html() if program.accuracy and program.accuracy.repairs else ""


def _advice(compilation: Compilation, measured: LayerErrors | None) -> str:
    if measured is None:
        return "<p>Compile with <code>--calib</code> or <code>--eval</code> to measure errors.</p>"
    if not (advice := measured.advice):
        return "<p>No layer adds much error.</p>"
    items = "".join(f"<li>{_text(each)}.</li>" for each in advice)
    steps = compilation.steps
    if "weights" not in offered_options(steps, compilation.context.registry):
        return f"<ol>{items}</ol><p>This pipeline has no option for a layer's width.</p>"
    passes = ",".join(span.text for span in dict.fromkeys(step.at for step in steps) if span)
    lines = "\n\n".join(format_override(x) for each in advice for x in each.overrides)
    return (
        f'<div class="advice"><div><ol>{items}</ol><p>To apply the remedies, add these to your '
        "pipeline file (<code>-c FILE.toml</code>).<br>A new one starts with "
        f"<code>passes = {escape(json.dumps(passes, ensure_ascii=False))}</code>.</p></div>"
        f"<pre>{escape(lines, False)}</pre></div>"
    )


def _errors(rows: list[dict[str, Any]], measured: LayerErrors | None) -> str:
    if measured is None or not (chart := charts.error_chart(rows)):
        return ""
    return (
        f"<p>SQNR on {measured.samples} samples; higher is better. "
        '<span class="own">Dots</span> are each layer\'s own error, and '
        f'<span class="total">the line</span> is all the error so far.</p>{chart}'
    )


def _memory(rows: list[dict[str, Any]], summary: Summary) -> str:
    if not (chart := charts.memory_chart(rows)):
        return ""
    return (
        f"<p>The part of the {summary.arena_bytes:,} B arena that is in use while each layer runs. "
        f'Only <span class="own">the highest</span> bars set its size.</p>{chart}'
    )


def _layers(program: Graph, rows: list[dict[str, Any]], contributions: dict[str, Any]) -> str:
    columns = {
        key: about
        for key, about in (COLUMNS | _PICTURES).items()
        if any(row.get(key) is not None for row in rows)
    }
    head = "".join(
        f'<th class="{"text" * (key in _TEXT or key in _PICTURES)}" '
        f'title="{escape(meaning)}">{title}</th>'
        for key, (title, meaning) in columns.items()
    )
    most = {key: max(row.get(key) or 0 for row in rows) for key in columns if key in _METERED}
    lines, short = [], short_names((row["name"] for row in rows), _WIDEST_NAME)
    for index, (row, strip) in enumerate(zip(rows, drawing.lanes(program), strict=True)):
        if row["name"] in contributions:  # a pass's own measure, such as one from gradients
            row = row | {"contribution": list(contributions[row["name"]])}
        cells = f'<td class="text" title="{_text(row["name"])}">{_text(short[row["name"]])}</td>'
        cells += "".join(_cell(k, row.get(k), most.get(k)) for k in columns if k != "name")
        start = f'<td>{index + 1}</td><td class="graph">{strip}</td>'
        lines.append(f'<tr id="layer-{index}">{start}{cells}</tr>')
    legend = "".join(f"<dt>{t}</dt><dd>{escape(m)}</dd>" for t, m in columns.values() if m)
    return (
        f"<details><summary>What the columns mean</summary><dl>{legend}</dl></details>"
        f'<table class="layers"><thead><tr><th></th><th></th>{head}</tr></thead>\n'
        + "\n".join(lines)
        + "</table>"
    )


def _cell(key: str, value: Any, most: float | None) -> str:
    if value is None:
        return "<td></td>"
    if key in _PICTURES:
        values = sorted(value, reverse=True) if key == "contribution" else value
        return f"<td>{drawing.bars(values, key)}</td>"
    if key in _TEXT:
        return f'<td class="text">{_text(value)}</td>'
    if most:
        return f'<td class="{_METERED[key]}" style="--fill:{value / most:.0%}">{_text(value)}</td>'
    return f"<td>{_text(value)}</td>"


def _substructures(compilation: Compilation) -> str:
    graph = compilation.source
    own = [step.action for step in compilation.steps if "pattern" in options_of(step.action)]
    pattern = vars(own[0])["pattern"] if own else _BLOCKS
    found = {match[0]: match for match in matches(graph, pattern)}
    drawn = "".join(
        f'<span class="chain">{"".join(_chain(c, found))}</span>' for c in chains(graph)
    )
    whose = (
        f"the pattern of <code>{escape(own[0].name)}</code>" if own else "each layer with weights"
    )
    return (
        f"<p>A letter for each layer, and a gap where a value forks or joins. Boxes mark {whose}, "
        f"<code>{escape(pattern)}</code>: {len(found)} in all.</p><div>{drawn}</div>"
    )


def _chain(chain: list[Node], found: dict[Node, list[Node]]) -> Iterator[str]:
    last = None
    for node in chain:
        if node in found:
            last = found[node][-1]
            yield '<span class="match">'
        if node.letter:
            tip = _text(f"{node.name}: {node.op.name}, {node.type}")
            yield f'<i class="{drawing.letter_class(node)}" title="{tip}">{_text(node.letter)}</i>'
        if node is last:
            yield "</span>"


def _passes(compilation: Compilation) -> str:
    lines, before = [], compilation.source
    for record in compilation.records:
        after = record.graph
        cells = (
            f'<td class="text"><code>{_text(spell_component(record.action))}</code></td>'
            f'<td>{record.seconds:.2f}</td><td class="text">{after.stage}</td>'
            f"<td>{len(layers_of(after)):,}</td><td>{estimate_cost(after).weight_bytes:,}</td>"
            f'<td class="text">{escape(", ".join(_changes(before, after)) or "nothing")}</td>'
        )
        lines.append(f"<tr>{cells}</tr>")
        before = after
    head = (
        '<th class="text">pass</th><th>seconds</th><th class="text">stage</th><th>layers</th>'
        '<th>weight bytes</th><th class="text">what changed</th>'
    )
    return f'<table class="passes"><tr>{head}</tr>{"".join(lines)}</table>' if lines else ""


def _changes(before: Graph, after: Graph) -> Iterable[str]:
    counts = Counter(node.op.name for node in layers_of(after))
    counts.subtract(node.op.name for node in layers_of(before))
    yield from (f"{count:+} {op}" for op, count in counts.most_common() if count)
    old = {node.name: node for node in before.nodes}
    retyped = sum(n.name in old and n.type != old[n.name].type for n in after.nodes)
    if retyped:
        yield f"new types or steps for {retyped} values"
    # Copies of a graph share their ops, so a constant with another op has been rewritten.
    constants = [node for node in after.nodes if node.is_constant and not node.inputs]
    if fresh := sum(n.name not in old or n.op is not old[n.name].op for n in constants):
        yield f"{fresh} new constants"

"""From the text of a pipeline to passes with checked options, before anything runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from qir.errors import PipelineError, QirError, unknown
from qir.ir import Stage
from qir.options import Option, coerce, options_of, require_all
from qir.pipeline.components import Component, Pass, Target
from qir.pipeline.config import Config, LayerRule, read_config
from qir.pipeline.context import Catalog, Override
from qir.pipeline.syntax import Argument, Call, Span, parse_calls, spell
from qir.source import Mistake

DEFAULTS = {Stage.FLOAT: "int8", Stage.QUANTIZED: "fold,fixpoint", Stage.INTEGER: ""}


@dataclass(frozen=True)
class Step:
    action: Pass
    at: Span | None = None  # where the user named it, or the preset that holds it
    overrides: tuple[Override, ...] = ()  # those of the files that it came from
    # The user's own overrides that this pass is the first to read: each must find a layer.
    expects: tuple[tuple[Override, Span], ...] = ()

    def error(self, message: str) -> PipelineError:
        return self.at.error(message) if self.at else PipelineError(message)


Pipeline: TypeAlias = str | Config | Pass | Sequence[str | Pass | Step]


def plan(
    pipeline: Pipeline, registry: Catalog, stage: Stage, target: Target | None = None
) -> list[Step]:
    """The steps of `pipeline`, which must be in an order that a graph at `stage` can go through."""
    planner = _Planner(registry)
    if isinstance(pipeline, Config):
        preset = target.preset if target and stage is Stage.FLOAT else None
        default = Span.of(preset or DEFAULTS[stage], "the default pipeline")
        calls = parse_calls(default) if pipeline.calls is None else pipeline.calls
        steps = planner.ruled(planner.steps(calls), pipeline.rules, by_user=True)
    else:
        items = [pipeline] if isinstance(pipeline, str | Pass) else pipeline
        steps = [step for item in items for step in planner.item(item)]
    if target and target.constraints:
        steps = [_with_options(step, target.constraints) for step in steps]
    cause = "the model is"
    for step in steps:
        check_stage(step, stage, cause)
        if step.action.leaves not in (None, stage):
            stage, cause = step.action.leaves or stage, f"{step.action.name} leaves it"
    return steps


def _with_options(step: Step, values: Mapping[str, Any]) -> Step:
    """`step` with those of `values` that are options of its pass."""
    own = {name: value for name, value in values.items() if name in options_of(step.action)}
    try:
        return replace(step, action=replace(step.action, **own)) if own else step
    except (QirError, ValueError) as error:
        raise step.error(str(error)) from None


def check_stage(step: Step, stage: Stage, cause: str) -> None:
    if stage not in (needs := step.action.needs):
        raise step.error(
            f"{step.action.name} needs a graph at the {' or '.join(needs)} stage, but {cause} "
            f"at the {stage} stage; reorder or remove the pass"
        )


def create(kind: str, span: Span, registry: Catalog) -> Any:
    """The one component of a `kind` that `span` names."""
    calls = parse_calls(span)
    if len(calls) != 1:
        raise span.error(f"expected one {kind}, of: {', '.join(registry.classes(kind))}")
    return _Planner(registry).component(kind, calls[0])


def offered_options(steps: Iterable[Step], registry: Catalog) -> dict[str, Option]:
    """The options of `steps`, and of the pipelines that they search over."""
    offered = {}
    for step in steps:
        for name, option in options_of(step.action).items():
            offered[name] = option
            if option.kind == "pipeline" and (inner := getattr(step.action, name)):
                offered |= offered_options(_Planner(registry).item(inner), registry)
    return offered


def spell_component(component: Component) -> str:
    """The text that makes `component`."""
    changed = [
        f"{name}={spell(value)}"
        for name, option in options_of(component).items()
        if (value := getattr(component, name)) != option.default
    ]
    return f"{component.name}({', '.join(changed)})" if changed else component.name


class _Planner:
    def __init__(self, registry: Catalog, within: tuple[Path, ...] = ()) -> None:
        self._registry = registry
        self._within = within  # the presets that are being expanded

    def item(self, item: str | Pass | Step) -> list[Step]:
        if isinstance(item, str):
            return self.steps(parse_calls(Span.of(item, "the pipeline")))
        if not isinstance(item, Pass | Step):
            raise PipelineError(f"a pipeline is made of text and Pass objects, not {item!r}")
        return [Step(item) if isinstance(item, Pass) else item]

    def steps(self, calls: Iterable[Call]) -> list[Step]:
        steps = []
        for call in calls:
            if isinstance(found := self._find("pass", call), Path):
                steps += self._preset(call, found)
            else:
                steps.append(Step(self.component("pass", call), call.at))
        return steps

    def _find(self, kind: str, call: Call) -> Any:
        try:
            return self._registry.find(kind, call.name)
        except PipelineError as error:
            raise call.at.error(error) from None

    def component(self, kind: str, call: Call) -> Any:
        cls = self._find(kind, call)
        values = self._values(call, options_of(cls))
        try:
            require_all(cls, values)
            return cls(**values)
        except (Mistake, QirError, ValueError) as error:
            raise call.at.error(error) from None

    def ruled(self, steps: list[Step], rules: list[LayerRule], by_user: bool) -> list[Step]:
        """`steps` under the overrides that `rules` describe."""
        offered = offered_options(steps, self._registry) if rules else {}
        pending = []
        for rule in rules:
            options = self._values(Call("the passes", rule.at, dict(rule.arguments)), offered)
            pending.append((Override(options, rule.name, rule.pattern), rule.at))
        overrides, ruled = tuple(override for override, _ in pending), []
        for step in steps:
            own = options_of(step.action).keys()
            expects = tuple(each for each in pending if by_user and own & each[0].options.keys())
            pending = [each for each in pending if not own & each[0].options.keys()]
            ruled.append(replace(step, overrides=step.overrides + overrides, expects=expects))
        return ruled

    def _preset(self, call: Call, path: Path) -> list[Step]:
        """A preset's steps. An option of the preset goes to each of its passes that has it."""
        if path in self._within:
            raise call.at.error(f"the preset {call.name} names itself")
        config, inner = read_config(path), _Planner(self._registry, (*self._within, path))
        if config.settings:
            keys = ", ".join(config.settings)
            raise call.at.error(f"a preset holds only passes and layers, but {path} sets {keys}")
        steps = self.ruled(inner.steps(config.calls or ()), config.rules, by_user=False)
        offered = {n: o for step in steps for n, o in options_of(step.action).items()}
        values = self._values(call, offered)
        return [_with_options(replace(step, at=call.at), values) for step in steps]

    def _values(self, call: Call, options: Any) -> dict[str, Any]:
        values = {}
        for name, argument in call.arguments.items():
            if name not in options:
                raise argument.key.error(unknown(f"option of {call.name}:", name, options))
            values[name] = self._value(argument, options[name], call.folder)
        return values

    def _value(self, argument: Argument, option: Option, folder: Path) -> Any:
        value = argument.value
        if option.kind and isinstance(value, list) and argument.inside is not argument.key:
            value = argument.inside.text
        try:
            value = coerce(value, option.hint, option.name)
        except Mistake as mistake:
            raise argument.inside.error(mistake) from None
        if option.kind == "pipeline" and value is not None:
            self.steps(parse_calls(argument.inside))
        elif option.kind and value is not None:
            create(option.kind, argument.inside, self._registry)
        if isinstance(value, tuple):
            return tuple(folder / x if isinstance(x, Path) else x for x in value)
        return folder / value if isinstance(value, Path) else value

"""What the plugins provide, by kind and name."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pluggy

from qir.errors import PipelineError, PluginError, PluginWarning, unknown
from qir.ir import Graph, Op
from qir.ops import BUILT_IN
from qir.pipeline.components import Backend, Component, Frontend, Metric, Pass, SourceOp, Target
from qir.pipeline.context import Context
from qir.pipeline.plan import create
from qir.pipeline.run import run_pipeline
from qir.pipeline.syntax import Span
from qir.plugins import hookspecs
from qir.plugins.discovery import Provider, installed, load_file
from qir.plugins.hookspecs import hookimpl

# For each kind of thing that plugins provide: its hook, and the class that it derives from.
HOOKS: dict[str, tuple[str, type]] = {
    "preset": ("qir_presets", Path),
    "pass": ("qir_passes", Pass),
    "op": ("qir_ops", Op),
    "source op": ("qir_source_ops", SourceOp),
    "frontend": ("qir_frontends", Frontend),
    "backend": ("qir_backends", Backend),
    "target": ("qir_targets", Target),
    "calibrator": ("qir_calibrators", Component),
    "strategy": ("qir_strategies", Component),
    "metric": ("qir_metrics", Metric),
}
_BASES = dict(HOOKS.values())
_QIR = Provider("qir")


class _Core:
    """What the core itself provides, through the hooks that plugins use."""

    @hookimpl
    def qir_ops(self) -> Iterable[type[Op]]:
        return BUILT_IN

    @hookimpl
    def qir_presets(self) -> Iterable[Path]:
        return sorted((Path(__file__).parent.parent / "presets").glob("*.toml"), key=_name_of)


class Registry:
    """The installed plugins but those in `blocked`, and `plugins`: files, modules or objects.

    An installed plugin that is broken gets a warning and is left out. A name that two plugins
    claim stays with qir's own if there is one, and is otherwise an error to use.
    """

    def __init__(self, plugins: Iterable[Any] = (), blocked: Iterable[str] = ()) -> None:
        self._manager = pluggy.PluginManager("qir")
        self._manager.add_hookspecs(hookspecs)
        self.hook = self._manager.hook
        self._plugins: list[Any] = []
        self._providers: dict[Any, Provider] = {}
        self._provided: dict[str, dict[str, Any]] = {}
        self._clashes: dict[tuple[str, str], str] = {}
        self._register(_Core(), _QIR)
        blocked = set(blocked)
        for provider, entry in installed():
            if not {provider.name, entry.name} & blocked:
                try:
                    self._register(entry.load(), provider)
                except (Exception, SystemExit) as error:
                    _left_out(provider, error)
        for plugin in [plugins] if isinstance(plugins, str | os.PathLike) else plugins:
            self._add(plugin)

    def classes(self, kind: str) -> Mapping[str, Any]:
        """Every class of a kind in `HOOKS`, or the file of every preset, in pluggy's order."""
        if kind not in self._provided:
            claims: dict[str, dict[Any, None]] = {}
            for answer in getattr(self.hook, HOOKS[kind][0])():
                for item in answer:
                    claims.setdefault(_name_of(item), {})[item] = None
            settled = {name: self._settle(kind, name, [*rivals]) for name, rivals in claims.items()}
            self._provided[kind] = {name: item for name, item in settled.items() if item}
        return self._provided[kind]

    def find(self, kind: str, name: str) -> Any:
        """What is called `name`. Where a pass is wanted, that can be a preset."""
        kinds = ("pass", "preset") if kind == "pass" else (kind,)
        found = [self.classes(each)[name] for each in kinds if name in self.classes(each)]
        if found:
            return min(found, key=lambda item: not self.provider(item).is_built_in)
        for each in kinds:
            if (each, name) in self._clashes:
                raise PluginError(self._clashes[each, name])
        raise PipelineError(unknown(kind, name, [x for each in kinds for x in self.classes(each)]))

    def create(self, kind: str, text: str) -> Any:
        """The component that `text`, as `name` or `name(option=value)`, stands for."""
        return create(kind, Span.of(text, f"the {kind}"), self)

    def run(self, graph: Graph, pipeline: str, context: Context) -> Graph:
        return run_pipeline(graph, pipeline, context)

    def provider(self, item: Any) -> Provider:
        return self._providers.get(item, Provider("a hook wrapper"))

    def outside_provider(self, item: Any) -> Provider | None:
        """The plugin that `item` came from, unless it is built in or was never registered."""
        provider = self._providers.get(item, _QIR)
        return None if provider.is_built_in else provider

    def _add(self, plugin: Any) -> None:
        """Register a plugin that the user asked for, so that its faults are errors."""
        is_file = isinstance(plugin, str | os.PathLike)
        name = str(plugin) if is_file else getattr(plugin, "__name__", type(plugin).__name__)
        try:
            self._register(load_file(Path(plugin)) if is_file else plugin, Provider(name))
        except (Exception, SystemExit) as error:
            raise PluginError(f"plugin {name} cannot be loaded: {_reason(error)}") from error

    def _register(self, plugin: Any, provider: Provider) -> None:
        if any(plugin is known for known in self._plugins):
            return
        hooks = {}
        for name in dir(plugin):
            if options := self._manager.parse_hookimpl_opts(plugin, name):
                function, hook = getattr(plugin, name), options.get("specname") or name
                if hook not in vars(self.hook):
                    raise PluginError(unknown("hook", hook, vars(self.hook)))
                if hook in _BASES and not (options.get("wrapper") or options.get("hookwrapper")):
                    # pluggy calls the newest first, but qir's own are the defaults.
                    first = options.get("tryfirst") or provider.is_built_in
                    mark = hookimpl(specname=hook, tryfirst=first, trylast=options["trylast"])
                    function = mark(self._guarded(function, hook, provider))
                hooks[name] = function
        if not hooks:
            raise PluginError("it has no function marked with @qir.hookimpl")
        key = str(len(self._plugins))  # entry points need not have distinct names
        self._plugins.append(plugin)
        try:
            self._manager.register(SimpleNamespace(**hooks), key)
        except Exception:
            self._manager.unregister(name=key)
            raise

    def _guarded(
        self, function: Callable[[], Any], hook: str, provider: Provider
    ) -> Callable[[], list[Any]]:
        """`function`, noting who provides what. Its failure does not silence the other plugins."""

        def answer() -> list[Any]:
            try:
                items = [_checked(item, hook) for item in function() or ()]
            except Exception as error:
                if provider.is_built_in:
                    raise
                _left_out(provider, error)
                return []
            for item in items:
                self._providers.setdefault(item, provider)
            return items

        return answer

    def _settle(self, kind: str, name: str, rivals: list[Any]) -> Any:
        if len(rivals) == 1:
            return rivals[0]
        providers = sorted(map(self.provider, rivals), key=lambda x: (not x.is_built_in, x.name))
        clash = f"{kind} {name!r} is provided by both {' and '.join(map(str, providers))}"
        if own := [item for item in rivals if self.provider(item).is_built_in]:
            warnings.warn(f"{clash}; using qir's own", PluginWarning, stacklevel=1)
            return own[0]
        self._clashes[kind, name] = f"{clash}; leave one out with --block-plugin"
        warnings.warn(self._clashes[kind, name], PluginWarning, stacklevel=1)
        return None


def _name_of(item: Any) -> str:
    return item.stem if isinstance(item, Path) else str(item.name)


def _checked(item: Any, hook: str) -> Any:
    base = _BASES[hook]
    if base is Path:
        if not Path(item).is_file():
            raise PluginError(f"{hook} must return paths of pipeline files, and {item} is missing")
        return Path(item)
    named = isinstance(getattr(item, "name", None), str)
    if not (isinstance(item, type) and issubclass(item, base) and named):
        raise PluginError(
            f"{hook} must return subclasses of {base.__name__} that have a name, not {item!r}"
        )
    return item


def _reason(error: BaseException) -> str:
    return str(error) if isinstance(error, PluginError) else f"{type(error).__name__}: {error}"


def _left_out(provider: Provider, error: BaseException) -> None:
    message = f"plugin {provider} is broken, and is left out: {_reason(error)}"
    warnings.warn(message, PluginWarning, stacklevel=1)

"""Finds plugins, and the classes that they provide."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any
from zlib import crc32

import pluggy

from qir.errors import PipelineError, PluginError, PluginWarning, unknown
from qir.files import protect
from qir.ir import Op
from qir.ops import BUILT_IN
from qir.plugins import hookspecs
from qir.plugins.components import Backend, Component, Frontend, Pass, SourceOp, Target

# For each kind of thing that plugins provide: its hook, and the class that it derives from.
HOOKS: dict[str, tuple[str, type]] = {
    "pass": ("qir_passes", Pass),
    "op": ("qir_ops", Op),
    "source op": ("qir_source_ops", SourceOp),
    "frontend": ("qir_frontends", Frontend),
    "backend": ("qir_backends", Backend),
    "target": ("qir_targets", Target),
    "calibrator": ("qir_calibrators", Component),
    "strategy": ("qir_strategies", Component),
}


@dataclass(frozen=True)
class Provider:
    """A package or a file that holds plugins."""

    name: str
    version: str = ""

    @property
    def is_built_in(self) -> bool:
        return self.name == "qir"

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()


_CORE = Provider("qir")


class Registry:
    """The installed plugins but those in `blocked`, and `plugins`: files, modules or objects.

    An installed plugin that is broken gets a warning and is left out. A name that two plugins
    claim stays with qir's own if there is one, and is otherwise an error to use.
    """

    def __init__(self, plugins: Iterable[Any] = (), blocked: Iterable[str] = ()) -> None:
        self._manager = pluggy.PluginManager("qir")
        self._manager.add_hookspecs(hookspecs)
        self._plugins: dict[str, Provider] = {}
        self._providers: dict[type, Provider] = {}
        self._classes: dict[str, dict[str, Any]] = {}
        self._clashes: dict[tuple[str, str], str] = {}
        blocked = set(blocked)
        for provider, entry in _installed():
            if not {provider.name, entry.name} & blocked:
                try:
                    self._register(entry.load(), provider)
                except (Exception, SystemExit) as error:
                    _left_out(provider, error)
        for plugin in [plugins] if isinstance(plugins, str | os.PathLike) else plugins:
            self._add(plugin)

    def classes(self, kind: str) -> Mapping[str, Any]:
        """Every class of a kind in `HOOKS`, by name."""
        if kind not in self._classes:
            claims: dict[str, list[type]] = {}
            for provider, cls in self._answers(kind):
                if cls not in claims.setdefault(cls.name, []):
                    claims[cls.name].append(cls)
                    self._providers[cls] = provider
            settled = {name: self._settle(kind, name, rivals) for name, rivals in claims.items()}
            self._classes[kind] = {name: cls for name, cls in settled.items() if cls}
        return self._classes[kind]

    def find(self, kind: str, name: str, others: Iterable[str] = ()) -> Any:
        """The class called `name`. `others` are further names to suggest."""
        classes = self.classes(kind)
        if name in classes:
            return classes[name]
        if (kind, name) in self._clashes:
            raise PluginError(self._clashes[kind, name])
        raise PipelineError(unknown(kind, name, [*classes, *others]))

    def create(self, kind: str, text: str) -> Any:
        """The component that `text`, as `name` or `name(option=value)`, stands for."""
        from qir.pipeline.plan import create
        from qir.pipeline.syntax import Span

        return create(kind, Span.of(text, f"the {kind}"), self)

    def provider(self, cls: type) -> Provider:
        return self._providers[cls]

    def outside_provider(self, cls: type) -> Provider | None:
        """The plugin that `cls` came from, unless it is built in or was never registered."""
        provider = self._providers.get(cls, _CORE)
        return None if provider.is_built_in else provider

    def _add(self, plugin: Any) -> None:
        """Register a plugin that the user asked for, so that its faults are errors."""
        is_file = isinstance(plugin, str | os.PathLike)
        name = str(plugin) if is_file else getattr(plugin, "__name__", type(plugin).__name__)
        try:
            self._register(_load_file(Path(plugin)) if is_file else plugin, Provider(name))
        except (Exception, SystemExit) as error:
            raise PluginError(f"plugin {name} cannot be loaded: {_reason(error)}") from error

    def _register(self, plugin: Any, provider: Provider) -> None:
        if self._manager.is_registered(plugin):
            return
        key = str(len(self._plugins))  # entry points need not have distinct names
        self._plugins[key] = provider
        try:
            self._manager.register(plugin, key)
            hooks = [hook.name for hook in self._manager.get_hookcallers(plugin) or ()]
            known = [hook for hook, _ in HOOKS.values()]
            if not hooks:
                raise PluginError("it has no function marked with @qir.hookimpl")
            if strange := [hook for hook in hooks if hook not in known]:
                raise PluginError(unknown("hook", strange[0], known))
        except Exception:
            self._manager.unregister(name=key)
            raise

    def _answers(self, kind: str) -> list[tuple[Provider, Any]]:
        """Calls each plugin by itself, so that one that fails does not silence the others."""
        hook, base = HOOKS[kind]
        answers = [(_CORE, op) for op in BUILT_IN if kind == "op"]
        for implementation in getattr(self._manager.hook, hook).get_hookimpls():
            provider = self._plugins[implementation.plugin_name]
            try:
                classes = list(implementation.function() or ())
                for cls in classes:
                    named = isinstance(getattr(cls, "name", None), str)
                    if not (isinstance(cls, type) and issubclass(cls, base) and named):
                        raise PluginError(
                            f"{hook} must return subclasses of {base.__name__} that have a name, "
                            f"not {cls!r}"
                        )
                answers += [(provider, cls) for cls in classes]
            except Exception as error:
                if provider.is_built_in:
                    raise
                _left_out(provider, error)
        return answers

    def _settle(self, kind: str, name: str, rivals: list[type]) -> type | None:
        if len(rivals) == 1:
            return rivals[0]
        providers = " and ".join(str(self._providers[cls]) for cls in rivals)
        clash = f"{kind} {name!r} is provided by both {providers}"
        if own := [cls for cls in rivals if self._providers[cls].is_built_in]:
            warnings.warn(f"{clash}; using qir's own", PluginWarning, stacklevel=1)
            return own[0]
        self._clashes[kind, name] = f"{clash}; leave one out with --block-plugin"
        warnings.warn(self._clashes[kind, name], PluginWarning, stacklevel=1)
        return None


@cache
def _installed() -> list[tuple[Provider, EntryPoint]]:
    found = []
    for entry in entry_points(group="qir"):
        about = entry.dist.metadata if entry.dist else None
        provider = Provider(about["Name"], about["Version"]) if about else Provider(entry.name)
        found.append((provider, entry))
    return sorted(found, key=lambda pair: (not pair[0].is_built_in, pair[0].name))


def _load_file(path: Path) -> Any:
    """Import a file once, so that its classes are the same ones in every registry."""
    protect(path, "a plugin")
    name = f"qir_plugin_{crc32(bytes(path.resolve()) + path.read_bytes()):08x}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise PluginError("a plugin is a .py file")
        sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _reason(error: BaseException) -> str:
    return str(error) if isinstance(error, PluginError) else f"{type(error).__name__}: {error}"


def _left_out(provider: Provider, error: BaseException) -> None:
    message = f"plugin {provider} is broken, and is left out: {_reason(error)}"
    warnings.warn(message, PluginWarning, stacklevel=1)

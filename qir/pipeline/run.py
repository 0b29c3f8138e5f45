"""Runs a pipeline, and verifies the graph after every pass."""

import time
from collections.abc import Callable
from dataclasses import replace

from qir.errors import GraphError, PluginError, QirError, unknown
from qir.ir import Graph, Op, Role, TensorType
from qir.ir.verify import verify
from qir.patterns import letters
from qir.pipeline.components import Pass
from qir.pipeline.context import Context
from qir.pipeline.plan import Pipeline, Step, check_stage, plan

Observer = Callable[[Pass, Graph, float], None]  # a pass, its result and its seconds


def run_pipeline(
    graph: Graph, pipeline: Pipeline, context: Context, observe: Observer | None = None
) -> Graph:
    """The result of `pipeline` on a copy of `graph`."""
    steps = plan(pipeline, context.registry, graph.stage)
    graph, hook = graph.copy(), context.registry.hook
    done: list[str] = []
    context = replace(context, history=(), earlier=())
    for step in steps:
        check_stage(step, graph.stage, f"{done[-1]} left it" if done else "the model is")
        _check_overrides(step, graph)
        action, own = step.action, replace(context, overrides=step.overrides + context.overrides)
        hook.qir_before_pass(action=action, graph=graph, context=own)
        started = time.perf_counter()
        before, graph = _quantization(graph), _run(step, graph, own)
        context = replace(context, earlier=(*context.earlier, action))
        if (quantization := _quantization(graph)) != before:
            context = replace(context, history=(*context.history, action) if quantization else ())
        try:
            verify(graph)
            if action.leaves and graph.stage is not action.leaves:
                raise GraphError(
                    f"it promises the {action.leaves} stage, and left the {graph.stage}"
                )
        except GraphError as error:
            after = f" (after {', '.join(done)})" if done else ""
            raise GraphError(f"pass {action.name}{after} broke the graph: {error}") from error
        done.append(action.name)
        seconds = time.perf_counter() - started
        hook.qir_after_pass(action=action, graph=graph, context=own, seconds=seconds)
        if observe:
            observe(action, graph, seconds)
    return graph


def _quantization(graph: Graph) -> list[tuple[Op, TensorType]]:
    return [(x.op, x.type) for x in graph.nodes if x.role in (Role.PLACED, Role.CORRECTION)]


def _run(step: Step, graph: Graph, context: Context) -> Graph:
    action = step.action
    try:
        result = action.run(graph, context)
    except GraphError as error:
        raise GraphError(f"in pass {action.name}: {error}") from error
    except (QirError, MemoryError):
        raise
    except Exception as error:
        if plugin := context.registry.outside_provider(type(action)):
            raise PluginError(f"pass {action.name} of plugin {plugin} failed: {error!r}") from error
        raise
    if result is not None and not isinstance(result, Graph):
        raise PluginError(f"pass {action.name} must return a graph or None, not {result!r}")
    return result or graph


def _check_overrides(step: Step, graph: Graph) -> None:
    for override, at in step.expects:
        if override.layers(graph):
            continue
        if override.name is None:
            raise at.error(
                f"no layers match this pattern; {step.action.name} sees {letters(graph)[:200]}"
            )
        layers = [node.name for node in graph.nodes if not node.is_constant]
        raise at.error(unknown("layer", override.name, layers))

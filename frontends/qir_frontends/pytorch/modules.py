"""Capture a module's inference behaviour with `torch.export`."""

import contextlib
import copy
import io
import logging
import math
import operator
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves, tree_map_only

from qir.errors import ModelError, UnsupportedError
from qir_frontends.builder import Const, SourceInput
from qir_frontends.pytorch.program import WRAPPERS, Call, Program, Ref, element_type
from qir_frontends.pytorch.tracing import Assistant, buffers_restored

_NEEDS_DATA = (DataDependentOutputException, GuardOnDataDependentSymNode)


def capture(source: torch.nn.Module | ExportedProgram, examples: Any) -> Program:
    exported = source if isinstance(source, ExportedProgram) else _export(source, examples)
    program, signature = Program(), exported.graph_signature
    stored = {**exported.state_dict, **exported.constants}
    placeholders = exported.graph.find_nodes(op="placeholder")
    for spec, node in zip(signature.input_specs, placeholders, strict=True):
        example = node.meta.get("val")
        if not isinstance(example, torch.Tensor):
            continue
        if spec.kind is InputKind.USER_INPUT:
            _add_input(program, node.name, example)
        elif node.users:
            tensor = stored[spec.target].detach().cpu()
            array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
            # A program's tensors are still the user's, who may go on to change them.
            owned = array.copy() if exported is source else array
            program.constants[node.name] = Const(owned, str(spec.target))
    results = zip(signature.output_specs, _add_calls(program, exported.graph_module), strict=True)
    values, updates = [], {}
    for spec, result in results:
        if spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION"):
            given = (x.arg.name for x in signature.input_specs if x.target == spec.target)
            updates[next(given)] = result
        if spec.kind is OutputKind.USER_OUTPUT:
            values.append(result.name if isinstance(result, Ref) else None)
    structure = exported.call_spec.out_spec
    is_dict = structure and isinstance(structure.type, type) and issubclass(structure.type, dict)
    program.name_outputs(values, structure.context if is_dict else ())
    program.end_with(updates)
    return program


def one_sample(source: torch.nn.Module | ExportedProgram, examples: Any) -> Any:
    """The examples cut to their first sample, if they are a batch whose samples the module keeps
    apart: on random inputs, it gives each the same result alone as among the others."""
    if isinstance(source, ExportedProgram):
        return None
    given, rng = _arguments(examples), torch.Generator().manual_seed(0)
    sizes = {x.shape[:1] if x.ndim > 1 else () for x in tree_leaves(given) if torch.is_tensor(x)}
    if len(sizes) != 1 or (size := math.prod(sizes.pop())) < 2:
        return None

    def random(x: torch.Tensor) -> torch.Tensor:
        if x.is_floating_point():
            return torch.randn(x.shape, generator=rng)
        return torch.randint(max(int(x.max()), 1) + 1, x.shape, generator=rng).to(x.dtype)

    def results(rows: slice) -> list[torch.Tensor]:
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x[rows].clone(), batch)
        return [x for x in tree_leaves(twin(*args, **kwargs)) if torch.is_tensor(x)]

    twin, batch = _for_inference(source), tree_map_only(torch.Tensor, random, given)
    with contextlib.suppress(Exception), torch.no_grad():  # it may insist on its batch size
        alone = zip(*(results(slice(i, i + 1)) for i in range(size)), strict=True)
        for whole, parts in zip(results(slice(None)), alone, strict=True):
            slack = 1e-4 * float(whole.float().nan_to_num().std())
            torch.testing.assert_close(
                torch.cat(parts), whole, rtol=1e-4, atol=slack, equal_nan=True
            )
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x[:1], given)
        return kwargs or args
    return None


def _arguments(examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(examples, Mapping):
        return (), {name: _example(x) for name, x in examples.items()}
    given = examples if isinstance(examples, tuple | list) else [examples]
    return tuple(map(_example, given)), {}


def _export(module: torch.nn.Module, examples: Any) -> ExportedProgram:
    if examples is None:
        raise ModelError("a module needs example inputs: qir.load(module, torch.randn(1, ...))")
    args, kwargs = _arguments(examples)
    is_recurrent = any(isinstance(x, torch.nn.RNNBase) and x.batch_first for x in module.modules())
    if is_recurrent and len(args) == 1 and not kwargs and args[0].ndim > 2 and len(args[0]) > 1:
        # Such a layer's states have the batch second, where only a batch of one can be followed.
        with contextlib.suppress(ModelError):  # unless the module insists on its batch size
            return _export(module, args[0][:1])
    try:
        twin = _for_inference(module)
        assistant = Assistant(twin)
        try:
            with _quiet():
                exported = torch.export.export(twin, args, kwargs)
        except _NEEDS_DATA:
            assistant.rehearse(args, kwargs)
            with _quiet():
                exported = torch.export.export(twin, args, kwargs)
        assigned = assistant.assigned
        repeats = not assigned or _repeats_itself(_for_inference(module), assigned, args, kwargs)
    except Exception as error:  # the module's own code runs here, and may raise anything
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"torch.export cannot trace it ({type(error).__name__}: {reason}); check that the "
            "example inputs fit, and that its control flow does not depend on the data"
        ) from error
    if not repeats:
        raise UnsupportedError(
            f"it keeps state in {', '.join(map(repr, sorted(assigned)))}, which a trace "
            "cannot follow; hold state in buffers that keep their shape, made with register_buffer"
        )
    return exported


def _repeats_itself(module: torch.nn.Module, assigned: set[str], args: Any, kwargs: Any) -> bool:
    """Whether what a call leaves in plain attributes, such as a cache, changes no later result."""
    results = []
    for _ in range(3):
        with torch.no_grad(), buffers_restored(module, assigned):
            given, named = copy.deepcopy((args, kwargs))
            leaves = tree_leaves(module(*given, **named))
            results.append([x.clone() for x in leaves if isinstance(x, torch.Tensor)])
    return all(
        a.shape == b.shape and torch.allclose(a, b, equal_nan=True)
        for later in results[1:]
        for a, b in zip(results[0], later, strict=True)
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A trace that fails prints its partial graph, and logs, which help no one here."""
    log = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    was_disabled, log.disabled = log.disabled, True
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        log.disabled = was_disabled


def _example(value: Any) -> Any:
    if not isinstance(value, np.ndarray | torch.Tensor):
        return value
    tensor = torch.tensor(value) if isinstance(value, np.ndarray) else value.detach().cpu().clone()
    return tensor.float() if tensor.is_floating_point() else tensor


def _for_inference(module: torch.nn.Module) -> torch.nn.Module:
    """A copy in eval mode, in float32 on the CPU, with its observers frozen."""
    # Computed tensors, such as the weight that `weight_norm` leaves, refuse a deep copy.
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    twin = copy.deepcopy(module, computed).cpu().float()
    with contextlib.suppress(NotImplementedError):  # an exported module's mode is fixed
        twin.eval()
    for part in twin.modules():
        if hasattr(part, "fake_quant_enabled") and hasattr(part, "activation_post_process"):
            part.forward = _frozen_fake_quantize(part)
        _without_torchao_runtime(part)
    twin.register_forward_hook(_plain_result)
    return twin


def _without_torchao_runtime(part: Any) -> None:
    """torchao scales activations anew for each token, which an integer program cannot do, so they
    stay float, to be calibrated. The weights that it has packed are read as the reals they mean."""
    config = getattr(getattr(part, "activation_fake_quantizer", None), "config", None)
    if getattr(config, "is_dynamic", False):
        part.activation_fake_quantizer = None
    for name, weights in list(part.named_parameters(recurse=False)):
        if type(weights).__module__.startswith("torchao."):
            setattr(part, name, torch.nn.Parameter(weights.dequantize().float()))


def _plain_result(module: torch.nn.Module, inputs: Any, result: Any) -> Any:
    """Brevitas can return a tensor wrapped with its scale and width."""
    return result.value if type(result).__name__.endswith("QuantTensor") else result


def _frozen_fake_quantize(part: Any) -> Any:
    """The forward of a `FakeQuantize`, without its observer's branches on data."""
    if not part.fake_quant_enabled[0]:
        return torch.clone
    observer = part.activation_post_process
    limits = {"quant_min": observer.quant_min, "quant_max": observer.quant_max}
    if part.scale.numel() == 1:
        grid = {"scale": float(part.scale), "zero_point": round(float(part.zero_point))}
        return partial(torch.fake_quantize_per_tensor_affine, **grid, **limits)
    return lambda x: torch.fake_quantize_per_channel_affine(
        x, part.scale, part.zero_point, part.ch_axis, **limits
    )


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _add_input(program: Program, name: str, example: torch.Tensor) -> None:
    shape: list[int | None] = []
    for axis, length in enumerate(example.shape):
        if isinstance(length, torch.SymInt):
            program.dynamic.add(f"{name}.{axis}")
            shape.append(length.node.hint if axis else None)
        else:
            shape.append(length)
    program.inputs.append(SourceInput(name, tuple(shape), element_type(_type_name(example.dtype))))


def _add_calls(program: Program, module: torch.fx.GraphModule, prefix: str = "") -> list[Any]:
    """Add the calls of a graph, whose names all get `prefix`, and return its results."""

    def plain(argument: Any) -> Any:
        if isinstance(argument, torch.fx.Node):
            return Ref(prefix + argument.name)
        if isinstance(argument, list | tuple):
            return [plain(item) for item in argument]
        return _type_name(argument) if isinstance(argument, torch.dtype) else argument

    for node in module.graph.nodes:
        name, example = prefix + node.name, node.meta.get("val")
        if isinstance(example, torch.Tensor):
            program.types[name] = _type_name(example.dtype)
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        items = {x.args[1]: prefix + x.name for x in node.users if x.target is operator.getitem}
        results = [items.get(i, "") for i in range(max(items) + 1)] if items else [name]
        namespace = getattr(node.target, "namespace", "python")
        op = f"{namespace}.{node.target.__name__.partition('.')[0]}"
        if op in WRAPPERS:
            at = next(i for i, x in enumerate(node.args) if isinstance(x, torch.fx.Node))
            body = getattr(module, node.args[at].target)
            parameters = [f"{name}/{x.name}" for x in body.graph.find_nodes(op="placeholder")]
            program.alias(parameters, plain(node.args[at + 1 :]))
            returned = _add_calls(program, body, f"{name}/")
            program.alias(results[: len(returned)], returned[: len(results)])
            continue
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        kwargs = {key: plain(value) for key, value in node.kwargs.items()}
        program.add(Call(name, op, plain(node.args), kwargs, results, paths))
    return list(plain(module.graph.output_node().args[0]))

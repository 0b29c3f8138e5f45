"""How far weights moved between a model and the user's checkpoints of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

import qir
from qir import Context, Search
from qir.errors import DataError, QirError, ToolError
from qir.ir import Array, Graph, Node, constant_reals
from qir.ops import BatchNorm, Constant, Reshape
from qir.pipeline import protect

_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".th", ".tar")
_NORM_STATISTICS = ("running_var", "moving_variance")


def movement_in_checkpoints(
    search: Search, paths: Sequence[Path], measure: Callable[[Array, Array], float]
) -> dict[str, float]:
    """For each layer, the mean over checkpoints of `measure(movement, initial weights)`."""
    layers = [node for node in search.source.nodes if node.name in search.widest]
    initial = {layer.name: constant_reals(_parameter(layer), np.float32) for layer in layers}
    squares: dict[str, list[float]] = {}
    folded = False
    for number, path in enumerate(paths):
        tensors = _read(path, search.context)
        found = _matched(layers, tensors, path)
        if not number and (folded := _was_folded(search.source, tensors)):
            if len(paths) < 2:
                raise DataError(
                    f"{path} has batch norms that the model's exporter folded into its weights, so "
                    "the two cannot be compared; give two or more checkpoints, the earliest first"
                )
            initial = found
            continue
        for layer in layers:
            if layer.name in found and layer.name in initial:
                start, now = initial[layer.name], found[layer.name]
                forms = [now] if folded and now.shape == start.shape else _layouts(now, layer)
                distances = [measure(w - start, start) for w in forms if w.shape == start.shape]
                if not distances or not np.isfinite(distances).all():
                    raise DataError(
                        f"{path}: {_parameter(layer).name!r} must be finite and fit the weights of "
                        f"{layer.name!r}, {list(start.shape)}; its shape is {list(now.shape)}"
                    )
                squares.setdefault(layer.name, []).append(min(distances))
    if missing := [layer.name for layer in layers if layer.name not in squares]:
        search.context.reporter.note(
            f"the checkpoints have no weights for {len(missing)} layers, such as {missing[0]!r}, "
            "so those are not lowered"
        )
    return {name: float(np.mean(values)) for name, values in squares.items()}


def _parameter(layer: Node) -> Node:
    """The constant that the layer's weights come from, behind any quantizer."""
    node = layer.inputs[1]
    while node.inputs and node.inputs[0].shape == node.shape:
        node = node.inputs[0]
    return node


def _matched(layers: Sequence[Node], tensors: Mapping[str, Array], path: Path) -> dict[str, Array]:
    """Each layer's tensor. Wrappers such as DataParallel put a prefix on names, on either side."""
    by_tail: dict[str, list[str]] = {}
    for key in tensors:
        for tail in _tails(key):
            by_tail.setdefault(tail, []).append(key)
    found = {}
    for layer in layers:
        name = _parameter(layer).name
        keys = [tail for tail in _tails(name) if tail in tensors][:1] or by_tail.get(name, [])
        if keys:  # of `module.conv1.weight` and `module.block.conv1.weight`, the first is meant
            found[layer.name] = tensors[min(keys, key=lambda key: key.count("."))]
    if not found:
        raise DataError(
            f"{path} has none of the model's weights: it has names such as "
            f"{next(iter(tensors), None)!r}, and the model such as {_parameter(layers[0]).name!r}"
        )
    return found


def _tails(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[i:]) for i in range(len(parts))]


def _was_folded(model: Graph, tensors: Mapping[str, Array]) -> bool:
    has_norms = any(word in key for key in tensors for word in _NORM_STATISTICS)
    return has_norms and not any(isinstance(node.op, BatchNorm) for node in model.nodes)


def _layouts(tensor: Array, layer: Node) -> Iterator[Array]:
    """The ways in which a frontend can have rearranged `tensor`. The nearest one is right."""
    shape, x = layer.inputs[1].shape, layer.inputs[0]
    tensor, lengths = tensor.squeeze(), tuple(n for n in shape if n > 1)
    for order in permutations(range(tensor.ndim)) if tensor.ndim == len(lengths) else ():
        if (moved := tensor.transpose(order)).shape != lengths:
            continue
        yield (moved := moved.reshape(shape))
        if len(shape) == 4:  # a transposed convolution
            yield moved[:, ::-1, ::-1]
        elif isinstance(x.op, Reshape) and not shape[1] % (channels := x.inputs[0].type.channels):
            yield moved.reshape(shape[0], channels, -1).swapaxes(1, 2).reshape(shape)


def _read(path: Path, context: Context) -> dict[str, Array]:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise DataError(f"checkpoint {path}: there is no such file")
    protect(path, "a checkpoint")
    try:
        if suffix == ".npz":
            with np.load(path, allow_pickle=False) as archive:
                return {key: archive[key].astype(np.float32) for key in archive}
        if suffix == ".safetensors":
            from safetensors.numpy import load_file

            return {key: array.astype(np.float32) for key, array in load_file(path).items()}
        if suffix in _TORCH_SUFFIXES:
            return _read_torch(path)
    except QirError:
        raise
    except Exception as error:  # each format's library has errors of its own
        raise DataError(
            f"cannot read checkpoint {path}, which is damaged or holds more than tensors "
            f"({type(error).__name__}); save its state dict as a .safetensors or .npz file"
        ) from error
    model = qir.load(path, plugins=context.registry)
    return {
        x.name: constant_reals(x, np.float32) for x in model.nodes if isinstance(x.op, Constant)
    }


def _read_torch(path: Path) -> dict[str, Array]:
    try:
        import torch
    except ImportError:
        raise ToolError(f"reading {path} needs the extra qir[torch]: pip install torch") from None

    # This loader builds tensors and plain containers only, and runs no code from the file.
    pending: list[tuple[str, Any]] = [("", torch.load(path, "cpu", weights_only=True))]
    tensors, seen = {}, set()
    while pending:
        name, item = pending.pop()
        if isinstance(item, torch.Tensor):
            tensors[name] = item.detach().float().numpy()
        elif isinstance(item, Mapping) and id(item) not in seen:
            seen.add(id(item))
            pending += [(f"{name}.{key}".lstrip("."), value) for key, value in item.items()]
    return tensors

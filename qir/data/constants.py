"""Inputs that the user fixes at one value, such as a sampling rate."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from qir.errors import ModelError, unknown
from qir.ir import Array, Graph, TensorType
from qir.ops import Constant
from qir.source import brief

_WORDS = {"true": "1", "false": "0"}


def named_constants(given: Any) -> dict[str, Array]:
    """The value of each input, from a mapping, or from text such as `sr=16000,size=480:640`."""
    if given is None or isinstance(given, Mapping):
        pairs = list((given or {}).items())
    else:
        texts = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
        parts = (part for text in texts for part in str(text).split(",") if part.strip())
        pairs = [part.rpartition("=")[::2] for part in parts]
    found = {}
    for name, value in pairs:
        if isinstance(value, str):
            value = [_WORDS.get(word.strip().lower(), word) for word in value.split(":")]
        try:
            found[str(name).strip()] = array = np.asarray(value, np.float64)
        except (TypeError, ValueError):
            array = np.array(np.nan)
        if not name or not np.isfinite(array).all():
            raise ModelError(
                f"constants: expected inputs and finite numbers, as in sr=16000, not {brief(given)}"
            )
    return found


def constant_for(name: str, value: Array, kind: TensorType) -> Array:
    """`value` as input `name` stores it. One number stands for every element."""
    if value.size not in (1, kind.size):
        raise ModelError(f"constants: input {name!r} has {kind.size} elements, not {value.size}")
    array = np.broadcast_to(value.ravel(), kind.size).reshape(kind.shape)
    if not kind.is_float:
        whole = np.rint(array / kind.step) + kind.zero
        rounded = (kind.step == 1).all() and (array % 1).any()
        if rounded or not kind.dtype.holds(int(whole.min()), int(whole.max())):
            raise ModelError(f"constants: input {name!r} is {kind.dtype}, and cannot hold {value}")
        array = whole
    return np.asarray(array, kind.dtype.storage)


def check_inputs(constants: Iterable[str], inputs: Collection[str]) -> None:
    names, free = list(inputs), set(inputs)
    for name in constants:
        if name not in names:
            raise ModelError(f"constants: {unknown('input', name, names)}")
        free.discard(name)
    if names and not free:
        raise ModelError(
            "constants: every input would be fixed, but a model needs one for its data"
        )


def note_constants(graph: Graph, constants: Mapping[str, Array]) -> None:
    """Record them, so that the source can be read in the same way again, to compare with."""
    if texts := [_spelled(name, value) for name, value in constants.items()]:
        graph.meta["constants"] = (*graph.meta.get("constants", ()), *texts)


def fix_inputs(graph: Graph, constants: Mapping[str, Array]) -> None:
    """Make constants of the named inputs of `graph`, but for those that are fixed so already."""
    done = graph.meta.get("constants", ())
    constants = {k: value for k, value in constants.items() if _spelled(k, value) not in done}
    inputs = {node.name: node for node in graph.data_inputs}
    check_inputs(constants, inputs)
    for name, value in constants.items():
        graph.update(inputs[name], Constant(constant_for(name, value, inputs[name].type)))
    note_constants(graph, constants)


def _spelled(name: str, value: Array) -> str:
    return f"{name}=" + ":".join(repr(x).removesuffix(".0") for x in value.ravel().tolist())

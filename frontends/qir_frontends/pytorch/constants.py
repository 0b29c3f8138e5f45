"""Evaluate an op that has no rule on constants, with PyTorch's own kernel.

A program names an op and gives it numbers; it supplies no code. Only pure `aten` functions are
called, and first on tensors with no data, which checks their arguments and their results' size.
"""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from qir.errors import ToolError, UnsupportedError
from qir_frontends.builder import Const
from qir_frontends.builder.values import checked_size
from qir_frontends.pytorch.program import TYPES

# They touch files, or memory that is not their operands' elements.
_IMPURE = ("from_file", "save", "set", "resize", "as_strided", "empty", "new_empty", "sparse")
# The size of their results depends on the data, but is at most a few times that of the operands.
_FILTERS = {"_unique2", "argwhere", "index", "masked_select", "nonzero", "nonzero_numpy", "where"}
# Other private ops trust their callers to have checked the arguments.
_CHECKED = {
    *("_unique2", "_softmax", "_log_softmax", "_to_copy"),
    *(f"__{name}__" for name in ("and", "or", "xor", "lshift", "rshift")),
}
_PLACEMENT = ("device", "layout", "memory_format", "pin_memory")


def can_evaluate(op: str) -> bool:
    namespace, _, name = op.partition(".")
    return namespace == "aten" and (name in _CHECKED or not name.startswith(("_", *_IMPURE)))


def evaluate(op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    if not find_spec("torch"):
        raise ToolError("evaluating it on constants needs PyTorch: pip install 'qir[torch]'")
    import torch

    name = op.partition(".")[2]
    function: Any = getattr(torch.ops.aten, name, None)
    if not hasattr(function, "overloads"):
        raise UnsupportedError("no such op is covered")
    overloads = [getattr(function, overload) for overload in function.overloads()]
    if any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads):
        raise UnsupportedError("it draws random numbers, which differ from call to call")
    is_factory = any(a.name == "device" for x in overloads for a in x._schema.arguments)

    def call(device: str) -> list[Any]:
        def operand(value: Any) -> Any:
            if isinstance(value, list):
                return [operand(item) for item in value]
            if isinstance(value, Const):
                return torch.tensor(np.array(value.array), device=device)
            if isinstance(value, str) and value in TYPES:
                return torch.float32 if TYPES[value].is_float else getattr(torch, value)
            return value

        named = {key: operand(value) for key, value in kwargs.items() if key not in _PLACEMENT}
        result = function(
            *map(operand, args), **named, **({"device": device} if is_factory else {})
        )
        return list(result) if isinstance(result, list | tuple) else [result]

    try:
        for result in call("meta") if name not in _FILTERS else ():
            checked_size(getattr(result, "shape", ()))
        return [Const(x.numpy()) if isinstance(x, torch.Tensor) else x for x in call("cpu")]
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UnsupportedError(f"it cannot be evaluated on its constants ({reason})") from None

"""Branches on a module's own tensors, such as Brevitas's checks that two scales agree.

`torch.export` traces without data, so it cannot take them. A real run notes each answer that owes
nothing to the inputs, and the trace is then given the same answers.
"""

import functools
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_QUESTIONS = {
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "item",
    "tolist",
    "allclose",
    "equal",
}


def _memories(values: Any) -> dict[int, torch.Tensor]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor))
    return {x.untyped_storage().data_ptr(): x for x in tensors}


class _Answers(TorchFunctionMode):
    def __init__(self, inputs: Any) -> None:
        super().__init__()
        self.replaying = False
        self._variable = _memories(inputs)  # the tensors are kept, so that no address is reused
        self._answers: defaultdict[object, deque[Any]] = defaultdict(deque)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if wrappers := [kind for kind in types if not issubclass(kind, torch.Tensor)]:
            with self:  # a wrapper of tensors runs code of its own, which must be watched too
                return wrappers[0].__torch_function__(func, types, args, kwargs)
        name, caller = getattr(func, "__name__", ""), sys._getframe(1)
        answers = self._answers[caller.f_code, caller.f_lasti] if name in _QUESTIONS else None
        if self.replaying:
            answer = answers.popleft() if answers else None
            return func(*args, **kwargs or {}) if answer is None else answer
        result = func(*args, **kwargs or {})
        # `type_as` and its like take nothing but the type from their second operand.
        operands = args[:1] if name in ("type_as", "to") else (args, kwargs)
        variable = not self._variable.keys().isdisjoint(_memories(operands))
        if variable:
            self._variable |= _memories(args[0] if name == "__setitem__" else result)
        if answers is not None:
            answers.append(None if variable else result)
        return result


def settle_branches(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
    """Run `module` once, and make its next call take the same branches on constants."""
    answers, forward = _Answers((args, kwargs)), module.forward

    @functools.wraps(forward)
    def answered(*args: Any, **kwargs: Any) -> Any:
        with answers:
            return forward(*args, **kwargs)

    module.forward = answered
    with torch.no_grad():
        module(*args, **kwargs)
    answers.replaying = True

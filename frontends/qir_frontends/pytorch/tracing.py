"""What `torch.export` cannot trace by itself, but quantized models do.

`x.data` hides an op from the trace, so it is read as `detach` and written as `copy_`. A branch on
the module's own tensors, such as Brevitas's check that two scales agree, needs data: a real run
notes each answer that owes nothing to the inputs, and the trace is then given the same answers.
"""

import contextlib
import functools
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_DATA = vars(torch._C.TensorBase)["data"]
_BOOKKEEPING = set(vars(torch.nn.Module()))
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


def _attributes(module: torch.nn.Module) -> dict[str, list[Any]]:
    """What each plain attribute holds: a trace notes no change to these."""
    return {
        f"{path}.{name}".lstrip("."): tree_leaves(value)
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if name not in _BOOKKEEPING
    }


def _buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, part in module.named_modules()
        for name, value in part._buffers.items()
    }


def _assign(module: torch.nn.Module, name: str, value: torch.Tensor) -> None:
    path, _, own = name.rpartition(".")
    setattr(module.get_submodule(path), own, value)


@contextlib.contextmanager
def buffers_restored(module: torch.nn.Module, but: Collection[str]) -> Iterator[None]:
    saved = {name: x.clone() for name, x in module.named_buffers()}
    yield
    for name in saved.keys() - but:
        _assign(module, name, saved[name])


class Assistant(TorchFunctionMode):
    """Watches every call of `module`, which must be a copy that nobody else holds."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        # While it rehearses, what depends on the inputs: kept, so that no address is reused.
        self._variable: dict[int, torch.Tensor] | None = None
        self._answers: defaultdict[object, deque[Any]] = defaultdict(deque)
        self._module, forward = module, module.forward
        self.assigned: set[str] = set()  # the plain attributes that a call changed

        @functools.wraps(forward)
        def assisted(*args: Any, **kwargs: Any) -> Any:
            before, buffers = _attributes(module), _buffers(module)
            with self:
                result = self._written_back(buffers, forward(*args, **kwargs))
            for name, leaves in _attributes(module).items():
                if list(map(id, leaves)) != list(map(id, before.get(name, ()))):
                    self.assigned.add(name)
            return result

        module.forward = assisted

    def _written_back(self, before: dict[str, Any], result: Any) -> Any:
        """Turn each assignment to a buffer into a write in place, which every trace records."""
        updates = {}
        for name, new in _buffers(self._module).items():
            old = before.get(name)
            if new is not old and old is not None and new is not None and old.shape == new.shape:
                updates[name] = new.clone()
            elif new is not old:
                self.assigned.add(name)
        if updates:  # a result may be a buffer's old value
            result = tree_map_only(torch.Tensor, torch.clone, result)
        for name, new in updates.items():
            _assign(self._module, name, before[name].copy_(new))
        return result

    def rehearse(self, args: Any, kwargs: Any) -> None:
        """Run the module on real data, and record each branch that the inputs play no part in."""
        self._variable = _memories((args, kwargs))
        with torch.no_grad(), buffers_restored(self._module, self.assigned):
            self._module(*args, **kwargs)
        self._variable = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if wrappers := [kind for kind in types if not issubclass(kind, torch.Tensor)]:
            with self:  # a wrapper of tensors runs code of its own, which must be watched too
                return wrappers[0].__torch_function__(func, types, args, kwargs)
        name, caller = getattr(func, "__name__", ""), sys._getframe(1)
        if name in ("__get__", "__set__") and getattr(func, "__self__", None) is _DATA:
            func = _overwrite if name == "__set__" else torch.Tensor.detach
        answers = self._answers[caller.f_code, caller.f_lasti] if name in _QUESTIONS else None
        if self._variable is None:
            answer = answers.popleft() if answers else None
            return func(*args, **kwargs or {}) if answer is None else answer
        result = func(*args, **kwargs or {})
        # `type_as` and its like take nothing but the type from their second operand.
        operands = args[:1] if name in ("type_as", "to") else (args, kwargs)
        variable = not self._variable.keys().isdisjoint(_memories(operands))
        if variable:
            self._variable |= _memories(args[0] if name.startswith("__set") else result)
        if answers is not None:
            answers.append(None if variable else result)
        return result


def _overwrite(tensor: torch.Tensor, data: torch.Tensor) -> None:
    tensor.detach().copy_(data)

"""Puts `(x * scale - mean) / std` in front of a model, as part of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from qir.errors import DataError
from qir.ir import BIPOLAR, F32, Graph, Node, Stage, Trait
from qir.ops import Div, Input, Mul, Quantize, Sub


@dataclass(frozen=True)
class Preprocessing:
    """Each part is one number, one for each channel, or none."""

    scale: tuple[float, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    @staticmethod
    def of(scale: Any = None, mean: Any = None, std: Any = None) -> Preprocessing:
        steps = Preprocessing(numbers(scale, "scale"), numbers(mean, "mean"), numbers(std, "std"))
        if 0 in (*steps.scale, *steps.std):
            raise DataError("scale and std cannot be 0")
        return steps

    @staticmethod
    def recorded(graph: Graph) -> Preprocessing:
        """What has been put in front of `graph`."""
        return Preprocessing.of(*(graph.meta.get(key) for key in ("scale", "mean", "std")))

    @staticmethod
    def from_properties(properties: Mapping[str, str]) -> Preprocessing:
        """The inverse of `properties`; other keys are ignored."""
        return Preprocessing.of(*(properties.get(f"qir.{key}") for key in ("scale", "mean", "std")))

    def properties(self) -> dict[str, str]:
        """As text, for the metadata of another format."""
        return {f"qir.{k}": ",".join(map(repr, v)) for k, v in asdict(self).items() if v}

    def record(self, graph: Graph) -> None:
        graph.meta |= {key: values for key, values in asdict(self).items() if values}

    def __bool__(self) -> bool:
        return bool(self.scale or self.mean or self.std)

    def __str__(self) -> str:
        parts = (f"{k} {','.join(f'{x:g}' for x in v)}" for k, v in asdict(self).items() if v)
        return ", ".join(parts)

    def apply(self, graph: Graph) -> None:
        """Edit `graph`, unless it has this preprocessing already."""
        if not self or (recorded := Preprocessing.recorded(graph)).matches(self):
            return
        if recorded:
            raise DataError(
                f"the model already starts with {recorded}, so it cannot take {self} too; "
                "leave those options out, or start from the source model"
            )
        for node in graph.data_inputs:
            if not node.is_float and graph.stage is not Stage.FLOAT:
                _quantize_inside(graph, node)
            self._insert(graph, node)
        self.record(graph)

    def matches(self, other: Preprocessing) -> bool:
        """Whether the two are equal, but for the digits that people leave off."""
        pairs = zip(asdict(self).values(), asdict(other).values(), strict=True)
        return all(len(a) == len(b) and np.allclose(a, b, 1e-5, 0) for a, b in pairs)

    def _insert(self, graph: Graph, source: Node) -> None:
        counts = {len(values) for values in asdict(self).values()} - {0, 1}
        if len(counts) > 1:
            raise DataError(f"{self} must each have one number, or one for each channel")
        site, shape = _site(graph, source, max(counts, default=1))
        readers, last = graph.readers(site), site
        for op, (key, values) in zip((Mul(), Sub(), Div()), asdict(self).items(), strict=True):
            if values:
                array = np.reshape(values, shape if len(values) > 1 else ())
                operand = graph.constant(array, f"{source.name}.{key}")
                last = graph.add(op, last, operand, name=f"{source.name}.{op.name}")
        graph.replace(site, last, readers)
        if isinstance(source.op, Input) and source.op.range:
            graph.update(source, replace(source.op, range=self._raw(source.op.range)))

    def _raw(self, span: tuple[float, float]) -> tuple[float, float]:
        """The raw values that end up within `span`, on one channel or another."""
        ends = (np.reshape(span, (2, 1)) * (self.std or 1) + (self.mean or 0)) / (self.scale or 1)
        # A float32 step of 1/255 puts the last byte a hair beyond 255.
        ends = np.where(np.isclose(ends, np.rint(ends), 1e-6, 0), np.rint(ends), ends)
        return float(ends.min()), float(ends.max())


def set_input_range(graph: Graph, span: Any) -> None:
    ends = numbers(span, "the input range", ":")
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise DataError(f"the input range must be LO:HI, rising, such as 0:255; not {span!r}")
    for node in graph.data_inputs:
        if isinstance(node.op, Input):
            graph.update(node, replace(node.op, range=(ends[0], ends[1])))


def numbers(given: Any, what: str, separator: str = ",") -> tuple[float, ...]:
    """From a number, a sequence of them, or text such as `1/255` or `0.5,0.4,0.4`."""
    if given is None:
        return ()
    try:
        if isinstance(given, str):
            fractions = (part.partition("/") for part in given.split(separator))
            values = [float(above) / float(below or 1) for above, _, below in fractions]
        else:
            values = np.asarray(given, np.float64).ravel().tolist()
        if values and np.abs(values).max() <= np.finfo(np.float32).max:
            return tuple(values)
    except (ValueError, TypeError, ZeroDivisionError):
        pass
    raise DataError(f"{what} must be finite numbers separated by {separator!r}, not {given!r}")


def _site(graph: Graph, source: Node, channels: int) -> tuple[Node, tuple[int, ...]]:
    """The value to preprocess, and the shape that numbers per channel have there.

    That is after the input's changes of layout, where channels are the last axis and passes can
    fold the numbers into the first layer.
    """
    layouts = [source]
    while (reader := graph.sole_reader(layouts[-1])) and reader.has(Trait.LAYOUT):
        layouts.append(reader)
    for node in reversed(layouts):
        if channels in (1, node.type.channels):
            return node, (channels,)
    if source.shape[:1] == (channels,):
        return source, (channels,) + (1,) * (len(source.shape) - 1)
    raise DataError(
        f"input {source.name!r} is {source.type}, which does not have {channels} channels; "
        "give scale, mean and std as one number, or one for each channel"
    )


def _quantize_inside(graph: Graph, node: Node) -> None:
    """Make an integer input a float one, followed by the quantizer that its callers applied."""
    old, readers = node.type, graph.readers(node)
    if old.dtype == BIPOLAR or not isinstance(node.op, Input):
        raise DataError(f"input {node.name!r} is bipolar, so it takes no scale, mean or std")
    op, name = Quantize(node.op.rounding), f"{node.name}.quantize"
    quantizer = graph.add(op, node, name=name, dtype=old.dtype, step=old.step, zero=old.zero)
    graph.replace(node, quantizer, readers)
    graph.update(node, dtype=F32)
    reach = (
        np.reshape([old.dtype.lo, old.dtype.hi], (2,) + (1,) * len(old.shape)) - old.zero
    ) * old.step
    graph.update(node, replace(node.op, range=(float(reach.min()), float(reach.max()))))

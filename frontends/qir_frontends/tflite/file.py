"""Reads the flatbuffer into the objects of `model`."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from qir import tflite_schema as schema
from qir.errors import ModelError, UnsupportedError
from qir.ir import MAX_RANK, Array
from qir_frontends.tflite.flatbuffer import Table, reading
from qir_frontends.tflite.model import Blocks, Operator, Subgraph, TensorInfo
from qir_frontends.tflite.storage import Level, Sparsity


class ModelFile:
    def __init__(self, path: Path) -> None:
        try:
            self._content = path.read_bytes()
        except OSError as error:
            raise ModelError(f"it cannot be read: {error.strerror}") from None
        if self._content[4:8] != b"TFL3":
            raise ModelError("it is no TFLite model: it does not start with the mark TFL3")
        with reading():
            model = Table(self._content, 0, schema.MODEL)
            self._buffers = model.tables("buffers", schema.BUFFER)
            self._codes = model.tables("operator_codes", schema.OPERATOR_CODE)
            self._subgraphs = model.tables("subgraphs", schema.SUBGRAPH)
            notes = [entry["name"] for entry in model.tables("metadata", schema.METADATA)]
        if "COMPRESSION_METADATA" in notes:
            raise UnsupportedError("TFLite-Micro's compressed weights are not covered")

    def subgraph(self, index: int) -> Subgraph:
        """A runtime starts the first."""
        with reading():
            graph = self._subgraphs[index]
            tables = graph.tables("tensors", schema.TENSOR)
            names = {i: table["name"] or f"tensor_{i}" for i, table in enumerate(tables)}
            # Where names clash, inputs and outputs keep theirs.
            order = dict.fromkeys([*graph["inputs"], *graph["outputs"], *names])
            pairs = zip(order, distinct(names[i] for i in order), strict=True)
            plain = {int(i): self._tensor(tables[i], name) for i, name in pairs}
            tensors = {i: _with_blocks(x, tables[i], plain) for i, x in plain.items()}
            return Subgraph(
                [tensors[i] for i in graph["inputs"]],
                [tensors[i] for i in graph["outputs"]],
                [self._operator(x, tensors) for x in graph.tables("operators", schema.OPERATOR)],
            )

    def _tensor(self, tensor: Table, name: str) -> TensorInfo:
        buffer = self._buffers[tensor["buffer"]]
        data, shape = buffer["data"], tensor["shape"]
        if buffer["offset"] > 1:  # the data follows the flatbuffer
            data = np.frombuffer(self._content, np.uint8, buffer["size"], buffer["offset"])
        if len(shape) > MAX_RANK or (shape < 0).any():
            raise ValueError(shape)
        scaling = tensor.table("quantization", schema.QUANTIZATION)
        sparsity = tensor.table("sparsity", schema.SPARSITY)
        levels = sparsity.tables("dim_metadata", schema.DIMENSION) if sparsity else []
        unread = _unknown(Tensor=[tensor], Buffer=[buffer], QuantizationParameters=[scaling])
        unread += _unknown(SparsityParameters=[sparsity], DimensionMetadata=levels)
        if tensor["external_buffer"]:
            unread += ("their data in another file",)
        return TensorInfo(
            name,
            tuple(shape.tolist()),
            tuple(np.flatnonzero(tensor["shape_signature"][: len(shape)] < 0).tolist()),
            schema.TENSOR_TYPES.get(tensor["type"], f"number {tensor['type']}"),
            data,
            scaling["scale"] if scaling else np.empty(0),
            scaling["zero_point"] if scaling else np.empty(0),
            scaling["quantized_dimension"] if scaling else 0,
            tensor["is_variable"],
            _sparsity(sparsity, levels) if sparsity and levels else None,
            unread,
        )

    def _operator(self, operator: Table, tensors: dict[int, TensorInfo]) -> Operator:
        code = self._codes[operator["opcode_index"]]
        # A writer may fill either field. The older one stops at 127.
        number = max(code["builtin_code"], code["deprecated_builtin_code"])
        kind = schema.OPERATORS.get(number, f"operator number {number}")
        if kind == "CUSTOM":
            kind = f"custom operator {code['custom_code']}"
        member, declaration = schema.OPTIONS.get(kind, (0, ""))
        if member != operator["builtin_options_type"]:  # a runtime would not read them
            declaration = ""
        options = operator.table("builtin_options", declaration)
        return Operator(
            kind,
            [None if i == -1 else tensors[i] for i in operator["inputs"]],
            [tensors[i] for i in operator["outputs"]],
            {name: options[name] for name in schema.fields(declaration)} if options else {},
            operator["custom_options"].tobytes(),
            _unknown(Operator=[operator], OperatorCode=[code], BuiltinOptions=[options]),
        )


def distinct(names: Iterable[str]) -> list[str]:
    """`names`, with a suffix on each that came before."""
    given = list(names)
    taken, suffixes, result = set(given), dict[str, int](), []
    for name in given:
        fresh = name
        while name in suffixes and fresh in taken:
            suffixes[name] += 1
            fresh = f"{name}_{suffixes[name]}"
        suffixes.setdefault(name, 0)
        taken.add(fresh)
        result.append(fresh)
    return result


def _unknown(**tables: Iterable[Table | None]) -> tuple[str, ...]:
    return tuple(
        f"an unknown field (number {slot} of {name})"
        for name, group in tables.items()
        for table in filter(None, group)
        for slot in table.unknown_slots()
    )


def _sparsity(sparsity: Table, levels: list[Table]) -> Sparsity:
    def vector(level: Table, name: str) -> Array | None:
        if level["format"] == 0:  # dense
            return None
        table = level.table(name, schema.INDEX_VECTORS[level[f"{name}_type"]])
        if table is None or level["format"] != 1:
            raise ValueError(name)
        return np.asarray(table["values"], np.int64)

    return Sparsity(
        sparsity["traversal_order"].tolist(),
        sparsity["block_map"].tolist(),
        [
            Level(x["dense_size"], vector(x, "array_segments"), vector(x, "array_indices"))
            for x in levels
        ],
    )


def _with_blocks(x: TensorInfo, tensor: Table, tensors: dict[int, TensorInfo]) -> TensorInfo:
    """`x` with the details of its quantization, which refer to other tensors."""
    scaling = tensor.table("quantization", schema.QUANTIZATION)
    if not (scaling and (number := scaling["details_type"])):
        return x
    kind = schema.QUANTIZATION_DETAILS.get(number, f"kind {number} of")
    details = scaling.table("details", schema.BLOCKWISE) if kind == "blockwise" else None
    if details is None:
        return replace(x, unread=(*x.unread, f"{kind} quantization"))
    shape = details["block_shape"].tolist() or [*[1] * (len(x.shape) - 1), details["block_size"]]
    if min(shape) < 1:
        raise ValueError(shape)
    # "None" is -1, but some writers leave the field at its default of 0.
    scales, index = tensors[details["scales"]], details["zero_points"]
    has_zeros = index > 0 or (index == 0 != details["scales"] and tensors[0].shape == scales.shape)
    zeros = tensors[index] if has_zeros and (index or tensors[0].is_constant) else None
    blocks = Blocks(tuple(shape), scales, zeros)
    return replace(x, blocks=blocks, unread=x.unread + _unknown(BlockwiseQuantization=[details]))

"""Read a `.pt2` file as data: its graph is JSON and its tensors are raw bytes.

`torch.export.load` would unpickle parts of it and evaluate its size expressions. This does
neither, and needs no torch.
"""

import json
import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from qir.errors import ModelError, UnsupportedError
from qir.ir import Array
from qir_frontends.builder import Const, SourceInput
from qir_frontends.builder.values import MAX_CONSTANT_ELEMENTS, checked_size
from qir_frontends.pytorch.program import WRAPPERS, Call, Program, Ref, element_type

_REMEDY = (
    "load it in your own code and pass the module to qir.load(module, example_inputs), or save "
    "it with torch.export.save(torch.export.export(module.eval(), example_inputs), 'model.pt2')"
)
_SCHEMA = 8  # PyTorch raises this major version when a field changes its meaning
_STRIDED = 7  # the layout of an ordinary tensor
_MAX_JSON_BYTES = 2**28
_TYPE_NAMES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32"), 1)),
    **{8: "float64", 12: "bool", 13: "bfloat16", 28: "uint16", 34: "uint32"},
}
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OverflowError)
_MALFORMED = (AttributeError, LookupError, StopIteration, TypeError, ValueError)


def read_archive(path: Path) -> Program:
    try:
        if path.suffix.lower() != ".pt2" and not zipfile.is_zipfile(path) and path.exists():
            raise ModelError(f"it may be a pickle, which can run code when it is read; {_REMEDY}")
        with zipfile.ZipFile(path) as archive:
            return _Reader(archive).read()
    except OSError as error:
        raise ModelError(f"cannot read it: {error.strerror}") from None
    except (*_DAMAGE, *_MALFORMED) as error:
        raise ModelError("it is truncated, damaged or no .pt2 file; export it again") from error


def _only(union: dict[str, Any]) -> tuple[str, Any]:
    return next(iter(union.items()))


def _type_name(number: int) -> str:
    return _TYPE_NAMES.get(number, f"number {number}")


def _argument(union: dict[str, Any], prefix: str) -> Any:
    kind, value = _only(union)
    match kind:
        case "as_none":
            return None
        case "as_tensor":
            return Ref(prefix + value["name"])
        case "as_name":
            return Ref(prefix + value)
        case "as_tensors":
            return [Ref(prefix + item["name"]) for item in value]
        case "as_float":
            return float(value)  # infinities are spelled as text
        case "as_floats":
            return list(map(float, value))
        case "as_scalar_type":
            return _type_name(value)
        case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
            return _argument(value, prefix)
        case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors":
            return [_argument(item, prefix) for item in value]
    return value


def _names(unions: list[dict[str, Any]], prefix: str) -> list[str]:
    values = [_argument(union, prefix) for union in unions]
    flat = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [item.name if isinstance(item, Ref) else "" for item in flat]


class _Reader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._program = archive, Program()
        # Everything lies in one folder, named after the file as it was first saved.
        self._members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def _bytes(self, name: str, most: int) -> bytes:
        if self._members[name].file_size > most:
            raise ModelError(f"its member {name!r} is past the limit of {most} bytes")
        return self._archive.read(self._members[name])

    def _json(self, name: str) -> Any:
        return json.loads(self._bytes(name, _MAX_JSON_BYTES))

    def read(self) -> Program:
        if "data/weights/model_weights_config.json" not in self._members:
            raise ModelError(
                "it holds pickles, as checkpoints and .pt2 files from before torch 2.9 do, and "
                f"those can run code when they are read; {_REMEDY}"
            )
        model = self._json("models/model.json")
        if (version := model["schema_version"]["major"]) != _SCHEMA:
            raise UnsupportedError(f"its schema has version {version}, not {_SCHEMA}; {_REMEDY}")
        if "byteorder" in self._members and self._bytes("byteorder", 8) != b"little":
            raise UnsupportedError(f"it was written on a big-endian machine; {_REMEDY}")
        module = model["graph_module"]
        graph, signature = module["graph"], module["signature"]
        results = self._add_calls(graph, "")
        values, updates = [], {}
        for spec, result in zip(signature["output_specs"], results, strict=True):
            kind, details = _only(spec)
            if kind in ("buffer_mutation", "parameter_mutation"):
                key = kind.replace("mutation", "name")
                given = (x for _, x in map(_only, signature["input_specs"]) if key in x)
                stored = next(x["arg"]["name"] for x in given if x[key] == details[key])
                updates[stored] = result
            if kind == "user_output":
                values.append(result.name if isinstance(result, Ref) else None)
        _, structure = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])
        keys = structure["context"] if str(structure["type"]).lower().endswith("dict") else []
        self._program.name_outputs(values, json.loads(keys) if isinstance(keys, str) else keys)
        self._program.end_with(updates)
        self._add_sources(signature["input_specs"], graph["tensor_values"])
        return self._program

    def _add_sources(self, specs: list[Any], tensors: dict[str, Any]) -> None:
        program = self._program
        stored = {
            name: (f"data/{folder}", entry)
            for folder in ("weights", "constants")
            for name, entry in self._json(f"data/{folder}/model_{folder}_config.json")[
                "config"
            ].items()
        }
        read = {name for call in program.calls for name in call.reads} | {*program.outputs.values()}
        for kind, spec in map(_only, specs):
            if kind == "user_input" and isinstance(ref := _argument(spec["arg"], ""), Ref):
                self._add_input(ref.name, tensors[ref.name])
            elif kind in ("parameter", "buffer", "tensor_constant") and spec["arg"]["name"] in read:
                name = str(spec[f"{kind}_name"])
                program.constants[spec["arg"]["name"]] = Const(
                    self._tensor(name, *stored[name]), name
                )

    def _add_input(self, name: str, meta: Any) -> None:
        shape: list[int | None] = []
        for axis, (kind, length) in enumerate(map(_only, meta["sizes"])):
            if kind == "as_int":
                shape.append(int(length))
            else:
                self._program.dynamic.add(f"{name}.{axis}")
                shape.append(int(length["hint"]["as_int"]) if axis else None)
        dtype = element_type(_type_name(meta["dtype"]))
        self._program.inputs.append(SourceInput(name, tuple(shape), dtype))

    def _tensor(self, name: str, folder: str, entry: Any) -> Array:
        if entry["use_pickle"]:
            raise ModelError(f"{name!r} is a pickle, which can run code when it is read; {_REMEDY}")
        meta = entry["tensor_meta"]
        if meta["layout"] != _STRIDED:
            raise UnsupportedError(f"{name!r} is not a dense tensor; export it after to_dense()")
        kind = _type_name(meta["dtype"])
        is_float = element_type(kind).is_float
        shape = checked_size([int(length["as_int"]) for length in meta["sizes"]])
        strides = [int(stride["as_int"]) for stride in meta["strides"]]
        dtype = np.dtype("uint16" if kind == "bfloat16" else kind)
        data = self._bytes(f"{folder}/{entry['path_name']}", MAX_CONSTANT_ELEMENTS * dtype.itemsize)
        offset = int(meta["storage_offset"]["as_int"])
        last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        if math.prod(shape) and (
            min([offset, *strides]) < 0 or last >= len(data) // dtype.itemsize
        ):
            raise ModelError(f"the data of {name!r} is truncated; export the model again")
        byte_strides = [stride * dtype.itemsize for stride in strides]
        array: Array = np.ndarray(shape, dtype, data, offset * dtype.itemsize, byte_strides)
        if kind == "bfloat16":
            array = np.asarray(array.astype(np.uint32) << 16).view(np.float32)
        return array.astype(np.float32, copy=False) if is_float else array

    def _add_calls(self, graph: Any, prefix: str) -> list[Any]:
        """Add the calls of a graph, whose names all get `prefix`, and return its results."""
        program = self._program
        for name, meta in graph["tensor_values"].items():
            program.types[prefix + name] = _type_name(meta["dtype"])
        for node in graph["nodes"]:
            target = node["target"].split(".")
            op = ".".join(target[2:4]) if target[1] == "ops" else f"python.{target[-1]}"
            results = _names(node["outputs"], prefix)
            name = prefix + node["name"] if node.get("name") else next(iter(results), op)
            given = [
                (x["name"], x["kind"] == 2, _argument(x["arg"], prefix)) for x in node["inputs"]
            ]
            args = [value for _, named, value in given if not named]
            if op in WRAPPERS:
                at = next(i for i, value in enumerate(args) if isinstance(value, dict))
                body = args[at]["graph"]
                program.alias(_names(body["inputs"], f"{name}/"), args[at + 1 :])
                program.alias(results, self._add_calls(body, f"{name}/"))
                continue
            stack = node["metadata"].get("nn_module_stack", "")
            paths = [entry.split(",")[1] for entry in stack.split(";") if "," in entry]
            kwargs = {str(key): value for key, named, value in given if named}
            program.add(Call(name, op, args, kwargs, results, paths))
        return [_argument(output, prefix) for output in graph["outputs"]]

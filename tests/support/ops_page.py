"""Write docs/ops.md from the code: `python -m tests.support.ops_page`."""

import inspect
import textwrap
from collections import Counter
from dataclasses import fields
from pathlib import Path

import onnx

from qir.ops import BUILT_IN, Binary
from qir_frontends.onnx.ops import RULES as ONNX_RULES
from qir_frontends.onnx.table import CHANNELS_LAST, MICROSOFT, QONNX, STANDARD
from qir_frontends.pytorch.ops import RULES as TORCH_RULES
from tests.support.onnx_node_cases import node_outcomes

PAGE = Path(__file__).resolve().parents[2] / "docs" / "ops.md"
NODE_TESTS = "### Node tests"

# Text in a refusal -> the ops that may be refused so (None for any), and the page's words for it.
REFUSALS = {
    "elements of type": (None, "8-bit and smaller floats, and strings"),
    "no tensor": ({"Identity"}, "sequences and optionals"),
    "3-D": (None, "3-D windows"),
    "training": (None, "training mode"),
    "is empty": (None, "an input or output with no elements"),
    "a cast to": ({"Cast", "CastLike"}, "casts of a variable to 2 or 4 bits"),
    "a product over": ({"ReduceProd"}, "`ReduceProd` of a variable"),
    "its divisor": ({"Mod"}, "`Mod` by zero or infinity"),
    "one constant number": ({"Pow"}, "`Pow` with several exponents"),
    "a cache of": ({"Attention"}, "`Attention` with a cache"),
    "qk_matmul_output": ({"Attention"}, "`Attention` that also gives its scores"),
    "a diagonal": ({"Einsum"}, "`Einsum` of a variable's diagonal"),
    "softmax's result": ({"IsNaN"}, "`IsNaN` of a variable"),
    "covered": ({"GatherND", "ScatterND"}, "`GatherND` and `ScatterND` beyond plain indexing"),
}


def reason(op, refusal):
    """The page's words for a refusal, or None if it is not a known one."""
    known = (w for text, (ops, w) in REFUSALS.items() if text in refusal and op in (ops or [op]))
    return next(known, None)


def _wrapped(text):
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def _listed(label, names):
    return _wrapped(f"{label}: " + ", ".join(f"`{name}`" for name in sorted(names)) + ".")


def _row(op):
    meaning = " ".join(inspect.getdoc(op).split("\n\n")[0].split())
    attributes = ", ".join(f"`{field.name}`" for field in fields(op) if field.init)
    letter = op.letter
    if issubclass(op, Binary):
        letter = "E, or A" if op.name in ("maximum", "minimum") else "E, or S"
    call = f"{op.name}({op.operands})"
    return f"| `{call}` | {letter} | {op.form.name.lower()} | {attributes} | {meaning} |"


def _onnx_ops(domain):
    return [name for where, name in ONNX_RULES if where == domain]


def _torch_ops(namespace):
    return [name for where, name in (op.split(".") for op in TORCH_RULES) if where == namespace]


def lists():
    header = ["| Op | Letter | Form | Attributes | Meaning |", "|---|---|---|---|---|"]
    return [
        "# Ops",
        "`python -m tests.support.ops_page` writes this page from the code.",
        "## The IR",
        _wrapped(
            "[The IR](ir.md) explains letters and forms. Arithmetic has its second letter when an "
            "operand is constant."
        ),
        "\n".join([*header, *map(_row, sorted(BUILT_IN, key=lambda op: op.name))]),
        "## Source ops",
        _wrapped(
            "3-D convolution and "
            "pooling are not covered. Weights, shapes and scales must be constant. Any standard "
            "ONNX or `aten` op that is not random is covered where all its operands are constant. "
            "[Importing](importing.md) says what each op becomes."
        ),
        "### PyTorch",
        _listed("`aten`, with each op's in-place form", _torch_ops("aten")),
        _listed("`quantized_decomposed`", _torch_ops("quantized_decomposed")),
        _listed("`torchao`", _torch_ops("torchao")),
        "### ONNX",
        _listed("Standard, from opset 11 on", _onnx_ops(STANDARD)),
        _listed("Steered by constants or shapes", ["If", "Loop"]),
        _listed("`com.microsoft`", _onnx_ops(MICROSOFT)),
        _listed("QONNX", _onnx_ops(QONNX)),
        _listed("QONNX, with channels last", _onnx_ops(CHANNELS_LAST)),
    ]


def node_tests():
    outcomes = node_outcomes().values()
    refused = Counter(reason(op, refusal) for op, refusal in outcomes if refusal)
    rows = [f"| {words} | {count} |" for words, count in refused.most_common()]
    return [
        NODE_TESTS,
        _wrapped(
            f"onnx {onnx.__version__} has {len(outcomes)} node tests for these ops, and "
            f"{len(outcomes) - refused.total()} pass, with inputs that hold weights or shapes made "
            "constant. The rest are refused by name; none gives a wrong result."
        ),
        "\n".join(["| Refused | Tests |", "|---|---|", *rows]),
    ]


if __name__ == "__main__":
    PAGE.write_text("\n\n".join([*lists(), *node_tests()]) + "\n")

"""ONNX's own node tests: each passes, or is refused for a reason that the docs state."""

from tests.support.onnx_node_cases import node_outcomes

# What each refusal's message must hold -> the ops that may be refused so.
REFUSALS = {
    "3-D": None,
    "training": None,
    "elements of type": None,
    "no tensor": {"Identity"},
    "is empty": None,
    "its output 'z'": {"MaxPool"},
    "for constants only": {"Cast", "CastLike", "ReduceProd"},
    "one constant number": {"Pow"},
}


def test_node_tests_pass_or_are_refused_by_name():
    outcomes = node_outcomes()
    for name, (op, refusal) in outcomes.items():
        allowed = [text for text, ops in REFUSALS.items() if not ops or op in ops]
        assert refusal is None or any(text in refusal for text in allowed), (name, refusal)
    assert sum(refusal is None for _, refusal in outcomes.values()) > 500

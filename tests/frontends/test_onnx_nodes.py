"""ONNX's own node tests, and the page that lists the ops and counts those tests."""

import onnx
import pytest

from tests.support import ops_page
from tests.support.onnx_node_cases import node_outcomes

STALE = "run `python -m tests.support.ops_page`"


def test_node_tests_pass_or_are_refused_for_a_stated_reason():
    outcomes = node_outcomes()
    for name, (op, refusal) in outcomes.items():
        assert refusal is None or ops_page.reason(op, refusal), (name, refusal)
    assert sum(refusal is None for _, refusal in outcomes.values()) > 500


def test_the_page_lists_the_ops():
    assert ops_page.PAGE.read_text().startswith("\n\n".join(ops_page.lists())), STALE


def test_the_page_counts_the_node_tests():
    page = ops_page.PAGE.read_text()
    if f"onnx {onnx.__version__} has" not in page:
        pytest.skip("the page counts the tests of another version of onnx")
    assert "\n\n".join(ops_page.node_tests()) in page, STALE

"""A message gives advice that its reader can follow."""

import ast
import re
from pathlib import Path

import pytest

import qir
from qir.cli import main
from qir.errors import UnsupportedError
from qir.wording import for_reader
from tests.support.onnx_models import Model, letters

ROOT = Path(__file__).resolve().parents[2]
NO_KEYWORD = {"baud", "block-plugin", "timeout"}  # only the command line has these


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("give --calib, or a narrower --input-range", "give calib=, or a narrower input_range="),
        ("fix them with --dims h=SIZE,x.3=SIZE", 'fix them with dims={"h": SIZE, "x.3": SIZE}'),
        ("give --state h=hn,c:0=cn", 'give state={"h": "hn", "c:0": "cn"}'),
        ("with `-p fold,fixpoint` or --goal 0", 'with `pipeline="fold,fixpoint"` or goal=0'),
        ("--report shows it; try `--target portable`", 'report= shows it; try `target="portable"`'),
        ("a--calib, '--eval' and --scale.npy stay", "a--calib, '--eval' and --scale.npy stay"),
    ],
)
def test_flags_become_keywords(message, expected):
    assert str(qir.QirError(message)) == expected


def test_every_flag_in_a_message_is_a_keyword_too():
    for folder in ("qir", "passes", "frontends", "backends"):
        for path in set((ROOT / folder).rglob("*.py")) - set(ROOT.glob("qir/cli/*")):
            for node in ast.walk(ast.parse(path.read_text())):
                for part in ast.walk(node) if isinstance(node, ast.Raise) else ():
                    text = str(part.value) if isinstance(part, ast.Constant) else ""
                    assert set(re.findall(r"--([a-z][a-z-]+)", for_reader(text))) <= NO_KEYWORD, (
                        path
                    )


def detector(folder, layer_after):
    m = Model()
    x = m.input("n", 2, 4, 4)
    boxes = m.Conv(x, m.random(4, 2, 1, 1), name="boxes")
    scores = m.Sigmoid(m.Conv(x, m.random(1, 2, 1, 1)), name="head/scores")
    y = m.NonMaxSuppression(m.Reshape(boxes, [0, -1, 4]), scores)
    return m.save(folder, m.MatMul(y, m.random(3, 2)) if layer_after else y)


def test_a_refusal_names_the_cut_that_helps_in_its_readers_words(tmp_path, capsys):
    path = detector(tmp_path, layer_after=False)
    with pytest.raises(UnsupportedError) as caught:
        qir.load(path)
    cuts = ast.literal_eval(str(caught.value).rpartition("outputs=")[2])
    assert sorted(letters(qir.load(path, outputs=cuts))) == ["A", "C", "C"]
    assert main(["show", str(path)]) == 2
    assert "--outputs 'boxes,head/scores'" in capsys.readouterr().err


def test_a_refusal_advises_no_cut_that_would_lose_weights(tmp_path):
    with pytest.raises(UnsupportedError) as caught:
        qir.load(detector(tmp_path, layer_after=True))
    assert "outputs" not in str(caught.value).replace(str(tmp_path), "")

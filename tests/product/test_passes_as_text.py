"""The built-in passes, checked as a plugin's author would check one."""

import numpy as np

import qir
from qir.testing import check_pass


def test_fold_turns_the_comparison_round_for_a_negative_scale():
    # With s = x / 4, `-2 s + 1 > 0` means `x < 2`, which is `-x >= -1`.
    start = "x = input() : i4[1] {step=0.5}  w = const([[1]]) : bipolar {step=0.5}"
    check_pass(
        "fold",
        f"""{start}
        s = dense(x, w)
        n = batch_norm(s, [-2], [1], [0], [1], epsilon=0)
        y = threshold(n, at=[0], strict=true) : bipolar
        output y""",
        f"""{start}
        s = dense(x, w) : i32 {{step=0.25}}
        y = int_threshold(s, sign=-1, at=[-1]) : bipolar
        output y""",
        tolerance=0,
    )


def test_foldbn_moves_a_batch_norm_into_the_weights():
    check_pass(
        "foldbn",
        """x = input() : f32[2]
        d = dense(x, [[1, 2]], [3])
        y = batch_norm(d, [4], [0.5], [1], [4], epsilon=0)
        output y""",
        "x = input() : f32[2]  d = dense(x, [[2, 4]], [4.5])  output y = d",
    )


def test_prune_removes_dead_and_neutral_layers():
    check_pass(
        "prune",
        "x = input() : f32[2]  dead = tanh(x)  same = mul(x, 1)  y = relu(same)  output y",
        "x = input() : f32[2]  y = relu(x)  output y",
        tolerance=0,
    )


def test_compact_keeps_every_level():
    at = (np.arange(15) * np.arange(3, 19)[:, None] - 40).tolist()
    before = f"x = input() : i8[16]  y = int_threshold(x, at={at}) : u4  output y"
    assert "int_threshold" not in qir.to_text(check_pass("compact", before, tolerance=0))


def test_lower_makes_one_rescale_of_a_residual_add():
    start = "a = input() : u4[3] {step=0.5}  b = input() : i4[3] {step=1.5}"
    before = f"{start}  s = add(a, b)  r = relu(s)  y = quantize(r) : u6 {{step=0.5}}  output y"
    assert [node.op.name for node in check_pass("lower", before, tolerance=0).nodes[2:]] == [
        "rescale"
    ]


def test_fixpoint_and_quantize_stay_close():
    before = "x = input(range=[-1, 1]) : f32[2]  d = dense(x, [[1, 0.3]])  y = tanh(d)  output y"
    calib = np.random.default_rng(0).uniform(-1, 1, (500, 2))
    for pipeline, tolerance in (("fixpoint", 1e-3), ("quantize", 0.02)):
        assert check_pass(pipeline, before, tolerance=tolerance, calib=calib).stage == "integer"

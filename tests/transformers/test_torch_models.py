"""From PyTorch modules to native code, against PyTorch itself."""

import numpy as np
import pytest

import qir
from benchmarks.metrics import sqnr

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


class RotaryBlock(nn.Module):
    """Causal attention with rotary positions and shared keys, RMS norms and a gated layer."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(300, 32), nn.RMSNorm(32)
        self.qkv, self.out = nn.Linear(32, 64), nn.Linear(32, 32)
        self.up, self.down = nn.Linear(32, 96), nn.Linear(48, 32)
        self.register_buffer("angles", torch.arange(10)[:, None] * 0.3 ** (torch.arange(8) % 4))

    def rotated(self, x):
        turned = torch.cat([-x[..., 4:], x[..., :4]], -1)
        return x * self.angles.cos() + turned * self.angles.sin()

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        y = functional.scaled_dot_product_attention(
            self.rotated(q), self.rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(y.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return self.norm(x + self.down(functional.silu(gate) * value))


def encoder():
    return nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), torch.randn(80, 10, 32)


def decoder():
    return RotaryBlock(), torch.randint(300, (80, 10))


@pytest.mark.parametrize("make", [encoder, decoder])
def test_a_block_compiles_to_one_attention(make):
    torch.manual_seed(0)
    module, x = make()
    program = qir.compile(qir.load(module.eval(), x[:2]), calib=x[:64], goal=0)
    assert [node.letter for node in program.nodes].count("H") == 1
    y = qir.build(program, "native")(x[64:])
    np.testing.assert_array_equal(y, qir.build(program, "numpy")(x[64:]))
    assert sqnr(module(x[64:]).detach().numpy(), y) > 38

"""Attention, norms, masks and tokens as people write them: as modules, and exported to ONNX."""

from collections import Counter

import numpy as np
import pytest

import qir
from qir.errors import UnsupportedError
from tests.support.onnx_models import layer_ops

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

pytestmark = pytest.mark.filterwarnings("ignore")

LENGTH, WIDTH = 6, 8
LEAST = torch.finfo(torch.float32).min
CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()


class Net(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)
        for parameter in self.parameters():  # so that no norm is left with a gain of 1
            parameter.data += 0.1 * torch.randn_like(parameter)

    def forward(self, *inputs):
        return self.function(*inputs, *self.parts)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["module", "onnx"])
def imported(request, tmp_path):
    """Imports a module from one sample, checks it on all, and counts the ops of its graph."""

    def check(module, *inputs, opset=14):
        module, examples = module.eval(), tuple(x[:1] for x in inputs)
        if request.param == "onnx":
            path = tmp_path / "model.onnx"
            torch.onnx.export(module, examples, path, dynamo=False, opset_version=opset)
        graph = qir.load(path) if request.param == "onnx" else qir.load(module, examples)
        assert graph.stage is qir.Stage.FLOAT
        feeds = {node.name: x.numpy() for node, x in zip(graph.inputs, inputs, strict=True)}
        expected = module(*inputs)
        expected = expected if isinstance(expected, tuple) else [expected]
        for result, wanted in zip(qir.build(graph).run(feeds).values(), expected, strict=True):
            np.testing.assert_allclose(result, wanted.detach(), 1e-4, 1e-4)
        return Counter(layer_ops(graph))

    return check


def features(*shape):
    return torch.randn(3, *shape or (LENGTH, WIDTH))


def padding_mask():
    return (torch.arange(LENGTH) < torch.tensor([[4], [LENGTH], [1]])).long()


def flax_norm(x):
    mean = x.mean(-1, keepdim=True)
    variance = ((x * x).mean(-1, keepdim=True) - mean * mean).clamp(min=0).expand_as(x)
    return (x - mean) * (torch.rsqrt(variance + 1e-2) * torch.arange(1.0, 9)) + 1


def keras_norm(x):
    mean = x.mean(-1, keepdim=True)
    gain = torch.rsqrt((x - mean).square().mean(-1, keepdim=True) + 1e-3) * torch.arange(1.0, 9)
    return x * gain + (torch.arange(8.0) - mean * gain)


def channels_first_norm(x):
    mean = x.mean(1, keepdim=True)
    return (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)


NORMS = {
    "layer": lambda x: F.layer_norm(x, [WIDTH], eps=1e-2),
    "two axes": lambda x: F.layer_norm(x, [LENGTH, WIDTH]),
    "group": lambda x: F.group_norm(x, 2),
    "instance": F.instance_norm,
    "flax": flax_norm,
    "keras": keras_norm,
    "channels first": channels_first_norm,
    "unbiased": lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6),
    "rms": lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2),
    "l2": lambda x: F.normalize(x, dim=1, eps=0.3),
    "l2 by hand": lambda x: x / x.norm(dim=-1, keepdim=True),
    "l2 transposed": lambda x: F.normalize(x.transpose(1, 2).flatten(1)),
}


@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_is_one_op_however_it_is_spelled(imported, norm):
    found = imported(Net(NORMS[norm]), features() * torch.tensor([1, 0.1, 30]).view(3, 1, 1))
    assert found["normalize"] == 1
    assert set(found) <= {"normalize", "mul", "add", "reshape", "transpose"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / (x.norm(dim=-1, keepdim=True) + 0.1),
        lambda x: x.clamp(max=1e4) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True)),
        lambda x: x / x.pow(2).sum(-1, keepdim=True).clamp(max=1e9).sqrt(),
        lambda x: x[:, :, :LENGTH] / x[:, :, :LENGTH].norm(dim=-1)[:, None],
    ],
)
def test_what_only_resembles_a_norm_is_kept(imported, function):
    assert "normalize" not in imported(Net(function), features())


def test_a_softmax_by_hand(imported):
    def function(x):
        powers = (x - x.amax(-1, keepdim=True)).exp()
        return powers / powers.sum(-1, keepdim=True).expand_as(x)

    assert imported(Net(function), features()) == {"softmax": 1}


def inverted_fill(s, m):
    inverted = 1.0 - m[:, None, :].expand(-1, LENGTH, -1).float()
    return s + inverted.masked_fill(inverted.bool(), LEAST)


def causal_and_padding(s, m):
    penalty = torch.full((LENGTH, LENGTH), LEAST).triu(1)[None].expand_as(s)
    return s + penalty.masked_fill(penalty + m[:, None, :] == 0, LEAST)


MASKINGS = {
    "bert": lambda s, m: s + (1.0 - m[:, None, :].float()) * -10000.0,
    "subtracted": lambda s, m: s - 1e9 * (1 - m[:, None, :].float()),
    "filled": lambda s, m: s.masked_fill(m[:, None, :] == 0, -torch.inf),
    "selected": lambda s, m: torch.where(m[:, None, :].bool(), s, LEAST),
    "scaled after": lambda s, m: (s.masked_fill(m[:, None] == 0, -1e9) + torch.arange(6.0)) / 3,
    "inverted fill": inverted_fill,
    "causal and padding": causal_and_padding,
    "two fills": lambda s, m: s.masked_fill(~CAUSAL, -1e9).masked_fill(m[:, None] < 1, -1e9),
    "causal with a bias": lambda s, m: (
        s + m[:, None] + torch.arange(6.0).expand(6, 6).masked_fill(~CAUSAL, -torch.inf)
    ),
    "constant, subtracted": lambda s, m: (s + m[:, None]) * CAUSAL - 1e4 * (1 - CAUSAL.float()),
    "bias selected": lambda s, m: s + torch.where(m[:, None] > 0, torch.arange(6.0), LEAST),
    "moved after": lambda s, m: s.masked_fill(m[..., None] == 0, -1e9).transpose(1, 2).flatten(1),
    "by a token": lambda s, m: s.masked_fill((m * torch.arange(2, 8) + 1)[:, None] == 1, -1e9),
    "by the data": lambda s, m: s.masked_fill(s + m[:, None] > 2, -1e9),
}


@pytest.mark.parametrize("masking", MASKINGS)
def test_a_huge_penalty_becomes_a_mask(imported, masking):
    module = Net(lambda s, m: MASKINGS[masking](s, m).softmax(-1))
    found = imported(module, features(LENGTH, LENGTH), padding_mask())
    assert (found["masked_softmax"], found["softmax"]) == (1, 0)


def test_a_large_bias_or_scale_is_no_mask(imported):
    def function(x, y):
        return (x + 2e4 + torch.tensor([-2e4, 0, 5])).softmax(1), (x - 2e4 * y).softmax(1)

    x = torch.tensor([[2e4, 0.5, 0], [0, 0, 1], [3e4, 1, 2]])
    assert imported(Net(function), x, torch.rand(3, 3) * 1e-4)["softmax"] == 2


def exported_at_batch(tmp_path, module, *inputs):
    torch.onnx.export(module.eval(), inputs, tmp_path / "m.onnx", dynamo=False, opset_version=14)
    return qir.load(tmp_path / "m.onnx")


def test_attention_that_was_exported_at_a_fixed_batch_runs_at_any(tmp_path):
    def function(images, mask, patches, encode):
        x = patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([torch.ones(len(x), 1, WIDTH), x], 1)
        return encode(x, src_key_padding_mask=mask == 0)[:, 0]

    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
    module, images = Net(function, nn.Conv2d(2, WIDTH, 2, 2), layer), features(2, 2, 10)
    graph = exported_at_batch(tmp_path, module, images[:2], padding_mask()[:2])
    assert [x.shape for x in graph.inputs] == [(2, 2, 10), (LENGTH,)]
    expected = module(images, padding_mask()).detach()
    np.testing.assert_allclose(qir.build(graph)(images, padding_mask()), expected, atol=1e-5)
    assert Counter(layer_ops(graph))["conv"] == Counter(layer_ops(graph))["masked_softmax"] == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.softmax(1),
        lambda x: x.flip(1),
        lambda x: x + x[:, :1],
        lambda x: x * torch.arange(3.0)[:, None],
        lambda x: x @ x.transpose(1, 2) @ x,
        lambda x: torch.ones(3, 3).tril() @ x,
        lambda x: x.reshape(3, LENGTH, WIDTH).transpose(0, 1),
    ],
)
def test_a_moved_batch_whose_samples_meet_stays_one_sample(tmp_path, function):
    module, x = Net(lambda x: function(x.transpose(0, 1)).transpose(0, 1)), features()
    graph = exported_at_batch(tmp_path, module, x)
    assert graph.inputs[0].shape == x.shape
    np.testing.assert_allclose(qir.build(graph)(x), module(x), atol=1e-4)


def compiled_with_bias_input(biases, scale=1.0):
    """The program of attention that adds an input to its scores, and its error on new samples."""
    attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)

    def function(x, bias, attend):
        causal = torch.zeros(LENGTH, LENGTH).masked_fill(~CAUSAL, -torch.inf)
        return attend(x, x, x, bias * scale, need_weights=False, attn_mask=causal)[0]

    module, x = Net(function, attention).eval(), torch.randn(len(biases), LENGTH, WIDTH)
    graph = qir.load(module, (x[:1], biases[:1]))
    calib = {node.name: v[8:].numpy() for node, v in zip(graph.inputs, (x, biases), strict=True)}
    program = qir.compile(graph, calib=calib)
    expected = module(x[:8], biases[:8]).detach().numpy()
    return program, np.abs(qir.build(program)(x[:8], biases[:8]) - expected).max()


def padding_penalties(penalty):
    hidden = torch.arange(LENGTH) >= torch.randint(1, LENGTH + 1, (48, 1))
    return torch.zeros(hidden.shape).masked_fill(hidden, penalty)


@pytest.mark.parametrize("penalty", [-1e4, LEAST, -torch.inf])
def test_an_additive_mask_that_is_an_input_takes_one_bit(penalty):
    program, error = compiled_with_bias_input(padding_penalties(penalty))
    assert str(program.inputs[1].type.dtype) == "u1"
    assert "int_attention" in layer_ops(program)
    assert error < 0.05


@pytest.mark.parametrize(("penalty", "scale"), [(-3.0, 1.0), (-1e4, 1e-4)])
def test_an_input_that_is_a_bias_stays_a_number(penalty, scale):
    program, error = compiled_with_bias_input(padding_penalties(penalty), scale)
    assert program.inputs[1].type.dtype.bits > 1
    assert error < 0.05


def test_an_example_batch_does_not_fix_the_batch_size():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True).eval()
    x = features()
    np.testing.assert_allclose(qir.build(qir.load(layer, x[:2]))(x), layer(x).detach(), atol=1e-5)
    tokens_first = nn.TransformerEncoderLayer(WIDTH, 2, 16)
    assert qir.load(tokens_first, torch.zeros(4, 1, WIDTH)).inputs[0].shape == (4, 1, WIDTH)


@pytest.mark.parametrize("pad", [0, 1])
def test_tokens_that_mask_themselves(imported, pad):
    def function(tokens, table):
        seen = tokens != pad
        x = table(tokens) + table(seen.long().cumsum(1) * seen + pad)
        return F.scaled_dot_product_attention(x, x, x, seen[:, None, :])

    tokens = torch.tensor([[2, 0, 1, 300, 1, 0], [999, 3, 2, 2, 1, 1], [5, 0, 0, 0, 0, 0]])
    found = imported(Net(function, nn.Embedding(1000, WIDTH)), tokens)
    assert (found["embedding"], found["masked_softmax"], found["ceil"]) == (2, 1, 0)


def test_a_query_that_sees_no_key_gives_zeros():
    module = Net(lambda x, m: F.scaled_dot_product_attention(x, x, x, CAUSAL & m[:, None].bool()))
    x, left_padded = features(), padding_mask().flip(1)
    result = qir.build(qir.load(module, (x[:1], left_padded[:1])))(x, left_padded)
    np.testing.assert_allclose(result, module(x, left_padded), atol=1e-5)


@pytest.mark.parametrize("fill", [-1e9, -torch.inf])
def test_a_maximum_over_the_tokens_that_are_seen(fill):
    module = Net(lambda x, mask: x.masked_fill(mask[..., None] == 0, fill).amax(1))
    x, mask = features(), padding_mask()
    graph = qir.load(module, (x[:1], mask[:1]))
    data = {node.name: value.numpy() for node, value in zip(graph.inputs, (x, mask), strict=True)}
    np.testing.assert_allclose(qir.build(graph)(x, mask), module(x, mask), atol=1e-5)
    program = qir.compile(graph, calib=data)
    np.testing.assert_allclose(qir.build(program)(x, mask), module(x, mask), atol=0.1)


def test_an_infinity_that_hides_nothing_is_refused():
    module = Net(lambda x: x.masked_fill(x > 1, -torch.inf).sum(1))
    with pytest.raises(UnsupportedError, match="infinite"):
        qir.load(module, features())


def test_multihead_attention(imported):
    def function(x, mask, cross, causal):
        y, weights = cross(x[:, :2], x, x, key_padding_mask=mask == 0)
        x = x.transpose(0, 1)
        return y, weights, causal(x, x, x, attn_mask=~CAUSAL, need_weights=False)[0].transpose(0, 1)

    parts = nn.MultiheadAttention(WIDTH, 2, batch_first=True), nn.MultiheadAttention(WIDTH, 4)
    found = imported(Net(function, *parts), features(), padding_mask())
    assert (found["matmul"], found["masked_softmax"]) == (4, 2)


@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_encoder(imported, norm_first):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True, norm_first=norm_first)
    encoder = nn.TransformerEncoder(layer, 2)
    module = Net(lambda x, mask, encode: encode(x, src_key_padding_mask=mask == 0), encoder)
    found = imported(module, features(), padding_mask())
    assert (found["matmul"], found["masked_softmax"], found["normalize"]) == (4, 2, 4)


def test_rotary_positions_and_shared_keys(imported):
    def rotated(x):
        angles = torch.arange(6.0)[:, None] * 100 ** -torch.arange(0, 1, 0.5).repeat(2)
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    def function(q, k):
        shares = not torch.onnx.is_in_onnx_export()  # this exporter cannot
        k = k if shares else k.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(
            rotated(q), rotated(k), k, is_causal=True, scale=0.3, enable_gqa=shares
        )

    found = imported(Net(function), features(4, LENGTH, 4), features(2, LENGTH, 4))
    assert (found["matmul"], found["masked_softmax"]) == (2, 1)


def test_einsum(imported):
    weights = torch.randn(4, 2, 5)

    def function(x, y):
        return (
            torch.einsum("bqhd,bkhd->bhqk", x, y),
            torch.einsum("...hd,dhe->...e", x, weights),
            torch.einsum("dhe,bqhd->beq", weights, x),
            torch.einsum("bqhd,dhe,bkhd->bhe", x, weights, y),
            torch.einsum("bqhd,bkhd->bqkh", x[..., :1], y),
            torch.einsum("bi,bj->bij", x[:, 0, 0], y[:, 0, 0]),
            torch.einsum("adcb", x),
        )

    assert imported(Net(function), features(LENGTH, 2, 4), features(3, 2, 4))["dense"] == 2


def test_argmax_and_top_k(imported):
    def function(x):
        return x.argmax(-1), x.argmin(1, True), *x.topk(3), *x.topk(2, 1, False), *x.max(1)

    assert imported(Net(function), features())["arg_top_k"] == 5


def test_a_one_hot_code_before_a_layer_is_an_embedding(imported):
    module = Net(lambda x, dense: dense((x[..., None] == torch.arange(9)).float()), nn.Linear(9, 4))
    found = imported(module, torch.randint(-2, 12, (3, LENGTH)))
    assert (found["embedding"], found["dense"]) == (1, 0)


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta"])
def test_hugging_face_encoders(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 1}
    sizes |= {"intermediate_size": 16, "hidden_dim": 16, "vocab_size": 50, "initializer_range": 0.5}
    config = getattr(transformers, f"{family}Config")(**sizes)
    module = getattr(transformers, f"{family}Model")(config).eval()
    inputs = {"input_ids": torch.randint(0, 50, (3, LENGTH)), "attention_mask": padding_mask()}
    graph = qir.load(module, {name: x[:1] for name, x in inputs.items()})
    result = qir.build(graph).run({name: x.numpy() for name, x in inputs.items()})
    expected = module(**inputs).last_hidden_state.detach()
    np.testing.assert_allclose(result["last_hidden_state"], expected, atol=1e-4)
    assert layer_ops(graph).count("masked_softmax") == 1

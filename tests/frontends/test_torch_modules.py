"""PyTorch modules, directly and through .pt2 files, against PyTorch itself."""

import copy

import numpy as np
import pytest

import qir
from qir.errors import ModelError, UnsupportedError
from qir.ir import Stage
from tests.support.onnx_models import inner_transposes, layer_ops, letters

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from tests.support.torch_modules import Function, checked  # noqa: E402


def trained(module):
    """With statistics that are not the initial ones."""
    for part in module.modules():
        if getattr(part, "running_mean", None) is not None:
            part.running_mean.normal_()
            part.running_var.uniform_(0.5, 2)
    return module


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def image_layers():
    return [
        nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), groups=2),
        nn.Conv2d(4, 4, 2, padding="same", dilation=3, bias=False),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"),
        nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 1)),
        *(nn.BatchNorm2d(4), nn.BatchNorm2d(4, affine=False), nn.InstanceNorm2d(4, affine=True)),
        *(nn.GroupNorm(2, 4), nn.LayerNorm([6, 8]), nn.RMSNorm(8), nn.Linear(8, 3)),
        *(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
        *(nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.AvgPool2d(2, divisor_override=3)),
        *(nn.AdaptiveAvgPool2d(size) for size in (1, (3, 4), (4, 3))),
        *(nn.AdaptiveMaxPool2d(size) for size in (1, (4, 3))),
        *(nn.ReLU6(), nn.LeakyReLU(0.2), nn.PReLU(4), nn.ELU(0.5), nn.SELU(), nn.CELU(2.0)),
        *(nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid()),
        *(nn.Hardtanh(), nn.Softplus(2), nn.LogSigmoid(), nn.Softsign(), nn.GLU(1), nn.Tanh()),
        *(nn.Softmax(1), nn.LogSoftmax(-1), nn.Dropout2d(), nn.Threshold(0.1, -2.0)),
        *(nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.ChannelShuffle(2), nn.Flatten(1, 2)),
        *(nn.ZeroPad2d((1, -1, 0, 2)), nn.ReplicationPad2d(1), nn.ConstantPad2d(1, 0.5)),
        *(nn.Upsample(scale_factor=1.7, mode=m) for m in ("nearest", "bilinear", "bicubic")),
        *(nn.Upsample((5, 11), mode=m) for m in ("nearest", "nearest-exact", "bilinear", "area")),
        nn.UpsamplingBilinear2d(scale_factor=2),
    ]


def tensor_ops(x):
    a, b = x.chunk(2, 1)
    return (
        torch.cat([b, 1 - a], 1).permute(0, 2, 3, 1),
        torch.stack(x.unbind(1)[::2], -1),
        x[:, 1:, ::2, -1].flip(2).roll(1, 1),
        x[:, [3, 0]].repeat(1, 1, 2, 1).repeat_interleave(2, 3),
        x.view(x.size(0), 2, 2, -1).transpose(1, 2).reshape(x.shape),
        x.mean((2, 3), keepdim=True).expand_as(x)
        * x.amax(1, True)
        / (x.var((1, 2), keepdim=True) + 1),
        x.max(1).values + x.sum(1) - x.min(1)[0],
        F.normalize(x.flatten(1)),
        F.interpolate(x, (4, 3), mode="bilinear", antialias=True),
        torch.maximum(a, b).clamp(min=-0.5) ** 2 + torch.sub(a, b, alpha=2).abs().sqrt(),
        x @ x.transpose(2, 3),
        x.masked_fill((x > 1) | (x < -1), 0.5) + torch.arange(8) + torch.ones_like(x),
        (x * 3).long().float() + torch.div(x, 0.3, rounding_mode="floor"),
    )


def in_place_ops(x):
    y = x * 2
    kept, view = y + 0, y.flatten(1)
    y[:, 1] = 1.5
    y[:, :, :2] += x[:, :, 2:4]
    left, right = y.chunk(2, 3)
    left.relu_()
    y[y > 2] = -1
    with torch.no_grad():
        y.mul_(3)
    return y, kept, view, right


@pytest.mark.parametrize("batch", [1, 2])
def test_image_layers(batch):
    module = trained(Function(lambda x, *parts: [f(x) for f in parts], *image_layers()))
    checked(module, torch.randn(3, 4, 6, 8), batch=batch)


@pytest.mark.parametrize("function", [tensor_ops, in_place_ops])
def test_tensor_ops_directly_and_through_a_file(tmp_path, function):
    module, x = Function(function), torch.randn(3, 4, 6, 8)
    checked(module, x)
    program = torch.export.export(module, (x[:2],), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(program, tmp_path / "model.pt2")
    checked(module, x, tmp_path / "model.pt2")


def test_a_decomposed_program():
    layers = [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.SiLU(True), nn.MaxPool2d(2)]
    layers += [nn.Hardswish(), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(24, 3), nn.Softmax(1)]
    module, x = trained(nn.Sequential(*layers)).eval(), torch.randn(2, 4, 6, 8)
    checked(module, x, torch.export.export(module, (x,)).run_decompositions())


def test_one_dimensional_layers():
    layers = [nn.Conv1d(2, 4, 3, dilation=2), nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.AvgPool1d(2)]
    layers += [nn.ConvTranspose1d(4, 3, 4, 2), nn.Upsample(scale_factor=2, mode="linear")]
    module = trained(nn.Sequential(*layers, nn.AdaptiveAvgPool1d(2), nn.Flatten(), nn.Linear(6, 2)))
    assert not inner_transposes(checked(module, torch.randn(2, 2, 20)))


def small_cnn():
    features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    return trained(nn.Sequential(features, nn.Dropout(), nn.Flatten(), nn.Linear(36, 2)))


def test_the_module_is_left_as_it_was_and_its_names_are_kept():
    module = small_cnn()
    module[0][0].eval()
    before = copy.deepcopy(module.state_dict())
    graph = checked(module, torch.randn(2, 3, 5, 5))
    assert [part.training for part in module[0]] == [False, True, True]
    assert all(torch.equal(value, before[key]) for key, value in module.state_dict().items())
    assert [x.name for x in graph["0.0"].inputs[1:]] == ["0.0.weight", "0.0.bias"]
    assert (letters(graph), list(graph.outputs)) == ("CBAF", ["output"])


def test_a_cut_takes_a_modules_result_before_anything_changes_it():
    module, x = small_cnn().eval(), torch.randn(2, 3, 5, 5)
    results = qir.build(qir.load(module, x, outputs=["0.1", "0"]))(x)
    with torch.no_grad():
        np.testing.assert_allclose(results, [module[0][:2](x), module[0](x)], atol=1e-5)


def test_several_named_inputs_and_outputs():
    class Pair(nn.Module):
        def forward(self, image, offset, gain=2):
            return {"sum": image * gain + offset, "same": image}

    image, offset = torch.randint(0, 255, (2, 3), dtype=torch.uint8), torch.randn(2, 1)
    graph = qir.load(Pair(), {"image": image // 4, "offset": offset})
    assert [(x.name, str(x.type)) for x in graph.inputs] == [
        ("image", "u8[3]"),
        ("offset", "f32[1]"),
    ]
    assert list(graph.outputs) == ["sum", "same"]


def test_unsupported_ops_are_named_with_their_modules_all_at_once():
    module = nn.Sequential(nn.Conv3d(1, 1, 1), nn.Flatten(2), nn.Sequential(nn.Softshrink()))
    with pytest.raises(UnsupportedError, match=r"conv3d.*'0'.*\n.*softshrink.*'2\.0'"):
        qir.load(module, torch.randn(1, 1, 2, 2, 2))


def test_modules_that_cannot_be_traced():
    with pytest.raises(ModelError, match="example inputs"):
        qir.load(nn.ReLU())
    with pytest.raises(ModelError, match="control flow"):
        qir.load(Function(lambda x: x if x.sum() > 0 else -x), torch.randn(1, 2))


def test_a_change_in_place_that_cannot_be_followed_is_refused():
    def function(x):
        y = x + 1
        y[:, ::2].relu_()
        return y

    with pytest.raises(UnsupportedError, match="in place"):
        qir.load(Function(function), torch.randn(1, 6))


def overwritten(x):
    y = x.clone()
    y[y >= 0] = 1
    y[y < 0] = -1
    return y


def sign_without_zero(x):
    y = x.sign()
    y[y == 0] = 1
    return y


def approximated_sign(x):
    """As in Bi-Real Net: the gradient is that of a polynomial."""
    mask = (x < 0).float()
    soft = (x * x + 2 * x) * mask + (2 * x - x * x) * (1 - mask)
    return x.sign().detach() - soft.detach() + soft


class Binarize(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return torch.where(x >= 0, 1.0, -1.0)


@pytest.mark.parametrize(
    ("function", "op", "dtype"),
    [
        (Binarize.apply, "threshold", "bipolar"),
        (overwritten, "threshold", "bipolar"),
        (sign_without_zero, "threshold", "bipolar"),
        (approximated_sign, "threshold", "i2"),
        (lambda x: x.masked_fill(x > 0.5, 1).masked_fill(x <= 0.5, 0), "threshold", "u1"),
        (lambda x: x.sign().detach() + (x - x.detach()), "threshold", "i2"),
        (lambda x: x.sign().detach() + x - x.detach(), "threshold", "i2"),
        (lambda x: (x.data > 1).add(x > 0).float(), "threshold", "u1"),
        (lambda x: ((x.sign() + 1) / 2).round() * 2 - 1, "threshold", "bipolar"),
        (lambda x: x.add(1).div_(2).clamp_(0, 1).round().mul_(2).add_(-1), "threshold", "bipolar"),
        (lambda x: x + (x.sign() - x).detach(), "threshold", "i2"),
        (lambda x: (x > 0).float() * 2 - 1, "threshold", "bipolar"),
        (lambda x: 0.5 * sum((x > t).float() for t in (0, 0.75, 1.25)), "threshold", "u2"),
        (lambda x: (x / 0.25).round().clamp(-8, 7) * 0.25, "quantize", "i4"),
        (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 3, 0, 15), "quantize", "u4"),
    ],
)
def test_hand_written_quantizers(function, op, dtype):
    graph = checked(Function(function), torch.arange(-40, 40).reshape(-1, 2) / 8, tolerance=1e-6)
    assert (layer_ops(graph), str(graph.nodes[-1].type.dtype)) == ([op], dtype)


def test_layers_that_binarize_through_the_data_attribute():
    class BinaryLinear(nn.Linear):
        def forward(self, x):
            x.data = x.data.sign()
            if not hasattr(self.weight, "latent"):
                self.weight.latent = self.weight.data.clone()
            self.weight.data = self.weight.latent.sign()
            return F.linear(x, self.weight, self.bias)

    module = nn.Sequential(nn.Linear(3, 8), nn.Hardtanh(), BinaryLinear(8, 4))
    graph = checked(module, torch.randn(5, 3))
    assert (letters(graph), weight_bits(graph)) == ("FQF", [32, 1])
    assert module[2].weight.abs().max() < 1


def weight_bits(graph):
    return [x.inputs[1].type.dtype.bits for x in graph.nodes if x.letter in ("C", "F")]


@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training():
    from torch.ao import quantization

    layers = [
        quantization.QuantStub(),
        nn.Conv2d(3, 4, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(36, 2),
    ]
    module, x = nn.Sequential(*layers), torch.randn(8, 3, 5, 5)
    module.qconfig = quantization.get_default_qat_qconfig("x86")
    module = quantization.prepare_qat(module)
    module(x)
    graph = qir.load(module, x[:1])
    module.apply(quantization.disable_observer)
    np.testing.assert_allclose(qir.build(graph)(x), module(x).detach(), atol=1e-5)
    assert (letters(graph), weight_bits(graph)) == ("QCQAFQ", [8, 8])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_brevitas_layers(bits):
    q, quant = pytest.importorskip("brevitas.nn"), pytest.importorskip("brevitas.quant")
    weights = {"weight_bit_width": bits, "weight_scaling_per_output_channel": True}
    activation = q.QuantReLU(bit_width=bits, return_quant_tensor=True)
    if bits == 1:
        weights = {"weight_quant": quant.SignedBinaryWeightPerTensorConst}
        activation = q.QuantIdentity(act_quant=quant.SignedBinaryActPerTensorConst)
    module = nn.Sequential(
        q.QuantIdentity(return_quant_tensor=True),
        q.QuantConv2d(3, 4, 3, bias_quant=quant.Int32Bias, **weights),
        trained(nn.BatchNorm2d(4)),
        activation,
        nn.MaxPool2d(2),
        nn.Flatten(),
        q.QuantLinear(16, 3, **weights),
    )
    x = torch.randn(8, 3, 6, 6)
    with torch.no_grad():
        module(x)
    graph = checked(module, x)
    assert (letters(graph).replace("A", ""), weight_bits(graph)) == ("QCBQPF", [bits, bits])
    assert qir.compile(graph).stage is Stage.INTEGER

"""Quantization-aware models from torchao, against its own results."""

import copy

import numpy as np
import pytest

import qir

torch = pytest.importorskip("torch")
ao = pytest.importorskip("torchao.quantization")
qat = pytest.importorskip("torchao.quantization.qat")
nn, Config = torch.nn, qat.IntxFakeQuantizeConfig

pytestmark = pytest.mark.filterwarnings("ignore")


def prepared(weights, activations=None):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    ao.quantize_(module, qat.QATConfig(None, activation_config=activations, weight_config=weights))
    return module, torch.randn(40, 32)


def weight_types(graph):
    return [str(x.inputs[1].type.dtype) for x in graph.nodes if x.has(qir.Trait.WEIGHTED)]


def sqnr(result, expected):
    expected = expected.detach().numpy()
    return 10 * np.log10(np.square(expected).sum() / (np.square(result - expected).sum() + 1e-20))


@pytest.mark.parametrize(
    ("weights", "dtype"),
    [
        (Config(torch.int4, "per_channel"), "i4"),
        (Config(torch.int2, "per_channel", is_dynamic=False), "i2"),
        (Config(torch.int4, group_size=16), "f32"),
    ],
)
def test_weights_keep_their_integers(tmp_path, weights, dtype):
    module, x = prepared(weights)
    expected = module(x)
    torch.export.save(torch.export.export(module, (x[:1],)), tmp_path / "model.pt2")
    for graph in (qir.load(module, x[:1]), qir.load(tmp_path / "model.pt2")):
        assert weight_types(graph) == [dtype] * 2
        assert sqnr(qir.build(graph)(x), expected) > 100


def test_dynamic_activations_are_calibrated_before_and_after_conversion():
    tokens = Config(torch.int8, "per_token", is_symmetric=False)
    module, x = prepared(Config(torch.int4, "per_channel"), tokens)
    converted = copy.deepcopy(module)
    config = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerAxis(0))
    ao.quantize_(converted, qat.QATConfig(config, step="convert"))
    for source in (module, converted):
        program = qir.compile(qir.load(source, x[:1]), calib=x)
        assert weight_types(program) == ["i4"] * 2
        assert sqnr(qir.build(program)(x), source(x)) > 35


def test_a_pt2e_model_before_and_after_conversion():
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(8, 4)
    traced = torch.export.export(module, (x,)).module()
    config = x86.get_default_x86_inductor_quantization_config(is_qat=True)
    module = prepare_qat_pt2e(traced, x86.X86InductorQuantizer().set_global(config))
    module(x)
    module.apply(pt2e.disable_observer)
    for source in (copy.deepcopy(module), convert_pt2e(module)):
        graph = qir.load(source, x)
        assert weight_types(graph) == ["i8"] * 2
        assert sqnr(qir.build(graph)(x), source(x)) > 100

"""The ops of edge models, each as a small piece of an ONNX model, and places to put them."""

import numpy as np

from tests.support.onnx_models import Model

C, H, W = 6, 7, 8
SHAPES = {"vector": (C,), "signal": (C, W), "image": (C, H, W)}


def conv(m, x, shape, kernel=(3, 3), filters=4, channels=C, **attributes):
    inputs = channels // attributes.get("group", 1)
    weights = m.random(filters, inputs, *kernel) / np.sqrt(inputs * np.prod(kernel))
    return m.Conv(x, weights, m.random(filters) / 4, **attributes)


def transposed(m, x, kernel, group=1, **attributes):
    weights = m.random(C, 2, *kernel) / 3
    return m.ConvTranspose(x, weights, m.random(2 * group), group=group, **attributes)


def mix(m, x, shape):
    """A layer with weights that keeps the shape."""
    channels, rank = shape[0], len(shape) - 1
    if not rank:
        return m.Gemm(x, m.random(channels, channels) / np.sqrt(channels), m.random(channels) / 4)
    return conv(m, x, shape, (3,) * rank, channels, channels, pads=[1] * 2 * rank)


def per_channel(m, shape):
    return m.random(C, *[1] * (len(shape) - 1))


def pads(shape, before, after):
    return [0] * len(shape) + [before] + [0] * len(shape) + [after]


def spatial_mean(m, x, shape):
    return m.ReduceMean(x, [len(shape), *range(2, len(shape))])


def resize(factors, **attributes):
    return lambda m, x, s: m.Resize(x, "", np.float32([1, 1, *factors[: len(s) - 1]]), **attributes)


def pool(op, size, stride=1, pad=0, **attributes):
    def block(m, x, shape):
        n = len(shape) - 1
        window = {"kernel_shape": [size] * n, "strides": [stride] * n, "pads": [pad] * 2 * n}
        return getattr(m, op)(x, **window, **attributes)

    return block


def function(op, *operands, **attributes):
    return lambda m, x, s: getattr(m, op)(x, *operands, **attributes)


FUNCTIONS = ["Relu", "LeakyRelu", "Elu", "Selu", "HardSwish", "HardSigmoid", "Sigmoid", "Tanh"]
FUNCTIONS += ["Gelu", "Softplus", "Softsign", "Mish", "Abs", "Neg", "Erf", "Sin", "Identity"]

ANY_RANK = {
    **{op.lower(): function(op) for op in FUNCTIONS},
    "relu6": function("Clip", 0.0, 6.0),
    "clip_above_zero": function("Clip", 0.25, 1.5),
    "prelu": lambda m, x, s: m.PRelu(x, per_channel(m, s)),
    "silu": lambda m, x, s: m.Mul(x, m.Sigmoid(x)),
    "gelu_tanh": function("Gelu", approximate="tanh"),
    "exp": lambda m, x, s: m.Exp(m.Mul(x, 0.5)),
    "root": lambda m, x, s: m.Sqrt(m.Add(m.Abs(x), 0.1)),
    "log": lambda m, x, s: m.Log(m.Add(m.Relu(x), 0.5)),
    "two_functions": lambda m, x, s: m.Tanh(m.Elu(x)),
    "dense": lambda m, x, s: m.MatMul(x, m.random(s[-1], 5)),
    "flatten_dense": lambda m, x, s: m.Gemm(m.Flatten(x), m.random(int(np.prod(s)), 3) / 9),
    "batch_norm": lambda m, x, s: m.BatchNormalization(x, *m.random(3, C), m.random(C) ** 2 + 0.1),
    "add_scalar": function("Add", 2.5),
    "add_channels": lambda m, x, s: m.Add(per_channel(m, s), x),
    "add_elements": lambda m, x, s: m.Add(x, m.random(*s)),
    "subtract_from": lambda m, x, s: m.Sub(per_channel(m, s), x),
    "scale_channels": lambda m, x, s: m.Mul(x, per_channel(m, s)),
    "scale_elements": lambda m, x, s: m.Mul(x, m.random(*s)),
    "scale_last_axis": lambda m, x, s: m.Mul(x, m.random(s[-1])),
    "divide": function("Div", -3.0),
    "add_itself": lambda m, x, s: m.Add(x, x),
    "square": lambda m, x, s: m.Mul(x, x),
    "residual": lambda m, x, s: m.Relu(m.Add(mix(m, x, s), x)),
    "subtract": lambda m, x, s: m.Sub(x, mix(m, x, s)),
    "sum_of_six": lambda m, x, s: m.Sum(x, *(mix(m, x, s) for _ in range(5))),
    "multiply": lambda m, x, s: m.Mul(mix(m, x, s), mix(m, x, s)),
    "quotient": lambda m, x, s: m.Div(x, m.Add(m.Abs(mix(m, x, s)), 1.0)),
    "maximum": lambda m, x, s: m.Max(x, mix(m, x, s)),
    "gate_by_position": lambda m, x, s: m.Mul(x, m.Sigmoid(m.ReduceMean(x, [1]))),
    "subtract_channel_mean": lambda m, x, s: m.Sub(x, m.ReduceMean(x, [1])),
    "concat": lambda m, x, s: m.Concat(m.Relu(mix(m, x, s)), x, axis=1),
    "concat_last_axis": lambda m, x, s: m.Concat(mix(m, x, s), x, x, axis=-1),
    "split": lambda m, x, s: m.Mul(*m.Split(x, outputs=2, axis=1, num_outputs=2)),
    "swap_halves": lambda m, x, s: m.Concat(*m.Split(x, [2, 4], outputs=2, axis=1)[::-1], axis=1),
    "slice": function("Slice", [1], [5], [1]),
    "slice_backwards": function("Slice", [-1], [-99], [-1], [-2]),
    "gather": function("Gather", [3, 0, 3], axis=1),
    "pad": lambda m, x, s: m.Pad(x, pads(s, 1, 2)),
    "pad_with_value": lambda m, x, s: m.Pad(x, pads(s, 2, 1), -7.3),
    "pad_channels": lambda m, x, s: m.Pad(x, [2, 1], "", [1]),
    "pad_reflecting": lambda m, x, s: m.Pad(x, pads(s, 2, 1), mode="reflect"),
    "reshape": function("Reshape", [0, 2, -1]),
    "flatten": function("Flatten"),
    "shuffle": lambda m, x, s: m.Reshape(
        m.Transpose(m.Reshape(x, [0, 2, 3, -1]), perm=[0, 2, 1, 3]), [-1, *s]
    ),
    "mean_of_channels": function("ReduceMean", [1]),
    "sum_of_last_axis": function("ReduceSum", [-1]),
    "max_of_channels": function("ReduceMax", [1]),
    "softmax": function("Softmax", axis=1),
    "softmax_last_axis": function("Softmax", axis=-1),
    "log_softmax": function("LogSoftmax", axis=1),
    "normalize": function("LpNormalization", axis=1),
    "layer_norm": lambda m, x, s: m.LayerNormalization(x, m.random(s[-1]), m.random(s[-1])),
}

SPATIAL = {
    "transpose": lambda m, x, s: m.Transpose(x, perm=[0, *range(len(s), 0, -1)]),
    "max_pool": pool("MaxPool", 2, 2),
    "max_pool_padded": pool("MaxPool", 3, 2, 1, ceil_mode=1),
    "average_pool": pool("AveragePool", 2, 2, ceil_mode=1),
    "average_pool_padded": pool("AveragePool", 3, 1, 1),
    "average_pool_counting_pads": pool("AveragePool", 3, 2, 1, count_include_pad=1),
    "global_average": function("GlobalAveragePool"),
    "global_max": function("GlobalMaxPool"),
    "mean_of_last_axis": function("ReduceMean", [-1], keepdims=0),
    "add_pooled": lambda m, x, s: m.Add(spatial_mean(m, x, s), x),
    "excite": lambda m, x, s: m.Mul(x, m.HardSigmoid(mix(m, spatial_mean(m, x, s), s))),
    "instance_norm": lambda m, x, s: m.InstanceNormalization(x, *m.random(2, C)),
    "nearest": resize([2, 2]),
    "linear": resize([2, 1.5], mode="linear"),
    "linear_down": resize([0.5, 0.5], mode="linear", coordinate_transformation_mode="asymmetric"),
}

BLOCKS = {
    "vector": ANY_RANK,
    "signal": {
        **ANY_RANK,
        **SPATIAL,
        "conv": lambda m, x, s: conv(m, x, s, (3,), strides=[2], pads=[2, 0]),
        "causal": lambda m, x, s: conv(m, x, s, (3,), C, group=C, dilations=[2], pads=[4, 0]),
        "transposed": lambda m, x, s: transposed(m, x, (4,), strides=[2], pads=[1, 1]),
    },
    "image": {
        **ANY_RANK,
        **SPATIAL,
        "conv": conv,
        "pointwise": lambda m, x, s: conv(m, x, s, (1, 1), 1, strides=[2, 2]),
        "grouped": lambda m, x, s: conv(m, x, s, group=2, auto_pad="SAME_LOWER", strides=[2, 2]),
        "depthwise": lambda m, x, s: conv(m, x, s, (5, 5), C, group=C, pads=[2] * 4),
        "depth_multiplier": lambda m, x, s: conv(m, x, s, (3, 3), 2 * C, group=C, strides=[1, 2]),
        "dilated": lambda m, x, s: conv(m, x, s, (3, 2), dilations=[2, 3], pads=[0, 3, 2, 1]),
        "padded_past_kernel": lambda m, x, s: conv(m, x, s, (1, 3), pads=[2, 4, 1, 0]),
        "transposed": lambda m, x, s: transposed(m, x, (2, 2), strides=[2, 2]),
        "transposed_grouped": lambda m, x, s: transposed(
            m, x, (3, 3), 3, strides=[2, 3], pads=[1] * 4, output_padding=[1, 0]
        ),
        "cubic": resize([2, 2], mode="cubic"),
        "space_to_depth": lambda m, x, s: m.SpaceToDepth(m.Slice(x, [1], [H], [2]), blocksize=2),
        "depth_to_space": lambda m, x, s: m.DepthToSpace(m.Slice(x, [0], [4], [1]), blocksize=2),
    },
}

PLACES = ("alone", "first", "last", "between", "after_relu", "read_again")


def model_with(kind, block, place, seed=0):
    """A model and its outputs' names: a block of `BLOCKS[kind]`, at one of `PLACES`."""
    import onnx

    m, shape = Model(opset=20, seed=seed), SHAPES[kind]
    x = m.input("batch", *shape)
    before = x if place in ("alone", "first") else mix(m, x, shape)
    y = BLOCKS[kind][block](m, m.Relu(before) if place == "after_relu" else before, shape)
    if place in ("alone", "last"):
        return m, [y]
    (result,) = onnx.shape_inference.infer_shapes(m.proto(y), data_prop=True).graph.output
    after = mix(m, y, [axis.dim_value for axis in result.type.tensor_type.shape.dim[1:]])
    return m, [after, y, before, x] if place == "read_again" else [after]

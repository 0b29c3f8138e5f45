"""TFLite's variables and recurrent operators, against the runtimes."""

import numpy as np
import pytest

import qir
from qir.errors import UnsupportedError
from qir.ir import Stage
from tests.support.tflite_models import TfliteModel, litert_outputs, micro_outputs

TANH, RELU = 4, 1


def variable(m, shape, dtype=None, *grid):
    index = m.tensor(shape, dtype or m.dtype, *grid)
    m.graph.tensors[index].isVariable = True
    return index


def matrix(m, x, rows, columns, gain=3):
    weights, bias = m.parameters(x, (rows, columns), per_channel=False)
    if not m.is_float:
        m.graph.tensors[weights].quantization.scale *= gain
    return weights, bias


def lstm_operands(m, x, h, size=6, outputs=6, coupled=False, peepholes=False):
    by_input, biases = map(list, zip(*(matrix(m, x, size, 4) for _ in range(4)), strict=True))
    by_state = [matrix(m, h, size, outputs)[0] for _ in range(4)]
    by_cell = [m.random((size,)) if peepholes else -1 for _ in range(3)]
    if coupled:
        by_input[0] = by_state[0] = by_cell[0] = biases[0] = -1
    projection = m.parameters(x, (outputs, size)) if outputs != size else (-1, -1)
    return [*by_input, *by_state, *by_cell, *biases, *projection]


def lstm(m, shape, cell_step=2**-11, outputs=6, form=None, **options):
    x, batch = m.input(shape), shape[1 if options.get("timeMajor") else 0]
    grid = (1 / 120, 3) if m.dtype == np.int8 else (2**-15, 0)
    h = variable(m, (batch, outputs), None, *grid)
    c = variable(m, (batch, 6), None if m.is_float else np.int16, cell_step)
    operands = [x, *lstm_operands(m, x, h, outputs=outputs, **form or {}), h, c, *[-1] * 4]
    kind = ("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM")
    kind = kind if len(shape) == 3 else ("LSTM", "LSTM")
    options.setdefault("fusedActivationFunction", TANH)
    m.op(kind[0], operands, (*shape[:-1], outputs), kind[1], grid, **options)


def svdf(m, rank=1, memory=4, state="int16"):
    x, filters = m.input((1, 4)), 3 * rank
    step = 3 / np.iinfo(state).max
    line = variable(
        m, (1, memory * filters), None if m.is_float else state, step, 5 * (state == "int8")
    )
    if m.is_float:
        taps, bias = m.random((filters, memory)), m.random((3,))
    else:
        taps = m.constant(m.rng.integers(-127, 127, (filters, memory)).astype(state), 0.005)
        bias = m.constant(np.int32(m.rng.uniform(-1, 1, 3) / step / 0.005), step * 0.005)
    operands = [x, matrix(m, x, filters, 4, 0.5)[0], taps, bias, line]
    m.op("SVDF", operands, (1, 3), "SVDF", rank=rank, fusedActivationFunction=RELU)


def delay_line(m):
    """A variable that starts from a constant, and that is read again after it is assigned."""
    s, x = m.schema, m.input((1, 1, 4))
    main, grid = m.graph, m.grid_of(x)

    def handle():
        index = m.op("VAR_HANDLE", [], (), "VarHandle", (None,), np.int32, sharedName="line")
        m.graph.tensors[index].type = s.TensorType.RESOURCE
        return index

    m.graph = s.SubGraphT()
    m.graph.tensors, m.graph.operators, m.graph.inputs = [], [], []
    first = m.constant(np.arange(12).reshape(1, 3, 4).astype(m.dtype), *grid)
    m.graph.operators.append(assignment(m, handle(), first))
    m.graph.outputs = []
    m.model.subgraphs.append(m.graph)
    m.graph = main
    m.op("CALL_ONCE", [], (), "CallOnce", initSubgraphIndex=1)
    m.graph.operators[-1].outputs = []
    line = handle()
    past = m.op("READ_VARIABLE", [line], (1, 3, 4), grid=grid)
    window = m.move("CONCATENATION", [past, x], (1, 4, 4), "Concatenation", axis=1)
    rest = m.move("SLICE", [window, m.ints([0, 1, 0]), m.ints([1, 3, 4])], (1, 3, 4), "Slice")
    m.graph.operators.append(assignment(m, line, rest))
    m.op("SUB", [m.op("READ_VARIABLE", [line], (1, 3, 4), grid=grid), past], (1, 3, 4), "Sub")


def assignment(m, handle, value):
    m.op("ASSIGN_VARIABLE", [handle, value], ())
    operator = m.graph.operators.pop()
    operator.outputs = []
    return operator


def stored_steps(graph, count):
    """Random steps of the input as it is stored, and as reals."""
    (x,), rng = graph.data_inputs, np.random.default_rng(0)
    kind, size = x.type, (count, *x.shape)
    if x.is_float:
        return (np.float32(rng.normal(size=size)),) * 2
    stored = rng.integers(kind.dtype.lo, kind.dtype.hi, size).astype(kind.dtype.storage)
    return stored, kind.real(stored - kind.zero)


def assert_equals_micro(path, steps, stored=None):
    graph = qir.load(path)
    (result,), (x,) = graph.data_outputs.values(), graph.data_inputs
    if stored is None:
        stored, _ = stored_steps(graph, steps)
    ours = qir.build(graph)(x.type.real(stored - x.type.zero))
    theirs = micro_outputs(path, [stored])[0].reshape(ours.shape)
    assert len(np.unique(theirs)) > 4
    if result.is_float:
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)
    else:
        assert graph.stage is Stage.INTEGER
        np.testing.assert_array_equal(np.rint(ours / result.type.step) + result.type.zero, theirs)


@pytest.mark.parametrize(
    ("dtype", "build", "options"),
    [
        ("int8", lstm, {"shape": (1, 1, 4), "cellClip": 1.5}),
        ("int8", lstm, {"shape": (1, 7, 4), "cell_step": 2**-15}),
        ("int8", lstm, {"shape": (3, 2, 4), "cell_step": 2**-12, "timeMajor": True}),
        ("int16", lstm, {"shape": (1, 3, 4), "cell_step": 2**-13}),
        ("float32", lstm, {"shape": (2, 3, 4), "cellClip": 0.5}),
        ("int8", svdf, {}),
        ("int8", svdf, {"rank": 2, "state": "int8"}),
        ("int8", svdf, {"memory": 1}),
        ("float32", svdf, {"rank": 2}),
        ("int8", delay_line, {}),
        ("float32", delay_line, {}),
    ],
)
def test_state_follows_tflite_micro(dtype, build, options, tmp_path):
    m = TfliteModel(dtype)
    build(m, **options)
    assert_equals_micro(m.save(tmp_path / "m.tflite"), 30)


def rnn(m, shape, kind, options):
    x, size = m.input(shape), (1, 5)
    both = range(1 + ("BI" in kind))
    sets = [[m.random((5, 4)), m.random((5, 5)), m.random((5,)), variable(m, size)] for _ in both]
    operands = [x, *sets[0], *([*sets[1], -1, -1, -1] if sets[1:] else ())]
    m.op(kind, operands, [(*shape[:-1], 5) for _ in both], options, fusedActivationFunction=RELU)


def bidirectional_lstm(m):
    x = m.input((3, 1, 4))
    states = [variable(m, (1, 6)) for _ in range(4)]
    operands = [x, *lstm_operands(m, x, None), *lstm_operands(m, x, None), *states, *[-1] * 9]
    kind = "BIDIRECTIONAL_SEQUENCE_LSTM", "BidirectionalSequenceLSTM"
    m.op(kind[0], operands, (3, 1, 12), kind[1], fusedActivationFunction=TANH, mergeOutputs=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda m: lstm(m, (1, 3, 4), outputs=2, form={"peepholes": True}, projClip=0.6),
        lambda m: lstm(m, (1, 4), form={"coupled": True}, fusedActivationFunction=RELU),
        lambda m: rnn(m, (1, 4), "RNN", "RNN"),
        lambda m: rnn(m, (1, 3, 4), "UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNN"),
        lambda m: rnn(m, (1, 3, 4), "BIDIRECTIONAL_SEQUENCE_RNN", "BidirectionalSequenceRNN"),
        bidirectional_lstm,
    ],
)
def test_float_layers_follow_litert(build, tmp_path):
    build(m := TfliteModel("float32"))
    graph = qir.load(path := m.save(tmp_path / "m.tflite"))
    x, _ = stored_steps(graph, 4)
    shape = m.graph.tensors[m.graph.inputs[0]].shape
    wanted = litert_outputs(path, *([step.reshape(shape)] for step in x))
    run = qir.build(graph)
    *_, got = (run.stream({graph.inputs[0].name: step[None]}) for step in x)
    for ours, theirs in zip(got.values(), wanted, strict=True):
        np.testing.assert_allclose(ours.reshape(theirs.shape), theirs, 1e-4, 1e-5)


def keras_loop(m, keeps_all, until_positive=False, backwards=False):
    """A gated layer over five steps, with the counters and the list that Keras gives its WHILE."""
    main, whole = m.graph, {"grid": (None,), "dtype": np.int32}
    shapes = [(), (5 if keeps_all else 1, 1, 3), (1, 3), (5, 1, 4)]

    def subgraph():
        m.graph = m.schema.SubGraphT()
        m.graph.tensors, m.graph.operators, m.graph.inputs = [], [], []
        m.model.subgraphs.append(m.graph)
        return [m.input(shape, np.float32 if shape else np.int32) for shape in shapes]

    time, _, h, _ = subgraph()
    m.graph.tensors[time].quantization = None
    tested = [m.op("SUM", [h, m.ints([0, 1])], (), "Reducer"), m.random(())]
    m.op("LESS", tested if until_positive else [time, m.ints(5)], (), dtype=np.int32, grid=(None,))
    m.graph.tensors[-1].type = m.schema.TensorType.BOOL

    time, listed, h, sequence = subgraph()
    m.graph.tensors[time].quantization = None
    later = m.op("ADD", [time, m.ints(1)], (), "Add", **whole)
    index = m.op("SUB", [m.ints(4), time], (), "Sub", **whole) if backwards else time
    x = m.op("GATHER", [sequence, index], (1, 4), "Gather")
    sums = [
        m.op(
            "FULLY_CONNECTED", [source, *m.parameters(source, (6, size))], (1, 6), "FullyConnected"
        )
        for source, size in ((x, 4), (h, 3))
    ]
    both = m.op("ADD", sums, (1, 6), "Add")
    first = m.op("SPLIT", [m.ints(1), both], [(1, 3)] * 2, "Split", numSplits=2)
    gate, new = m.op("LOGISTIC", [first], (1, 3)), m.op("TANH", [first + 1], (1, 3))
    rest = m.op("SUB", [m.constant(np.float32(1).reshape(())), gate], (1, 3), "Sub")
    terms = [m.op("MUL", pair, (1, 3), "Mul") for pair in ([gate, h], [rest, new])]
    h = m.op("ADD", terms, (1, 3), "Add")
    row = m.op("RESHAPE", [h, m.ints([1, 1, 3])], (1, 1, 3))
    if keeps_all:
        size, start = (
            m.op("PACK", [i, m.ints(k), m.ints(k)], (3,), "Pack", valuesCount=3, **whole)
            for i, k in ((time, -1), (later, 0))
        )
        before = m.op("SLICE", [listed, m.ints([0, 0, 0]), size], (1, 1, 3), "Slice")
        after = m.op("SLICE", [listed, start, m.ints([-1] * 3)], (1, 1, 3), "Slice")
        for part in (before, after):
            m.graph.tensors[part].shapeSignature = [-1, -1, -1]
        row = m.op("CONCATENATION", [before, row, after], shapes[1], "Concatenation")
    m.graph.outputs = [later, row, h, sequence]

    m.graph = main
    zeros = [m.constant(np.zeros(shape, np.float32)) for shape in shapes[1:3]]
    sequence = m.op("RESHAPE", [m.input((1, 5, 4)), m.ints(shapes[3])], shapes[3])
    options = {"condSubgraphIndex": 1, "bodySubgraphIndex": 2}
    count = m.op("WHILE", [m.ints(0), *zeros, sequence], shapes, "While", **options)
    m.graph.tensors[count].type = m.schema.TensorType.INT32
    m.op("RESHAPE", [count + 1, m.ints([1, -1])], (1, 15 if keeps_all else 3))


@pytest.mark.parametrize("keeps_all", [False, True])
def test_a_while_loop_from_keras_is_one_scan(keeps_all, tmp_path):
    keras_loop(m := TfliteModel("float32"), keeps_all)
    graph = qir.load(path := m.save(tmp_path / "m.tflite"))
    x, _ = stored_steps(graph, 64)
    y = qir.build(graph)(x)
    assert [node.op.name for node in graph.nodes].count("scan") == 1 and not graph.state
    np.testing.assert_allclose(y[:1], litert_outputs(path, [x[:1]])[0], 1e-4, 1e-5)
    if keeps_all:
        error = qir.build(qir.compile(graph, calib=x, goal=0))(x) - y
        assert np.std(error) < 0.02 * np.std(y)


@pytest.mark.parametrize(
    ("oddity", "message"), [("until_positive", "depends on the data"), ("backwards", "only a loop")]
)
def test_other_while_loops_are_refused(oddity, message, tmp_path):
    keras_loop(m := TfliteModel("float32"), True, **{oddity: True})
    with pytest.raises(UnsupportedError, match=message):
        qir.load(m.save(tmp_path / "m.tflite"))


def test_layer_normalization_in_the_gates_is_refused(tmp_path):
    lstm(m := TfliteModel("float32"), (1, 3, 4))
    m.graph.operators[0].inputs[20:] = [m.random((6,))] * 4
    with pytest.raises(UnsupportedError, match="layer normalization"):
        qir.load(m.save(tmp_path / "m.tflite"))


@pytest.mark.parametrize("name", ["okay_nabu", "mnist_lstm_int8", "dtln_int8", "keyword_svdf"])
def test_published_models_give_the_integers_of_tflite_micro(name, zoo, tmp_path):
    path, stored = zoo / "models" / f"{name}.tflite", None
    if name == "okay_nabu":
        (x,) = qir.load(path).data_inputs
        reals = next(iter(np.load(zoo / "data" / "okay_nabu_test.npz").values()))
        stored = x.type.stored(x.op.admit(x, reals))
    elif name == "keyword_svdf":  # its scrambled weights give one answer, so look at its last SVDF
        m = TfliteModel("int8")
        m.model = m.schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
        graph = m.model.subgraphs[0]
        graph.operators, graph.outputs = graph.operators[:-3], graph.operators[-4].outputs
        path = m.save(tmp_path / "m.tflite")
    assert_equals_micro(path, 8 if "mnist" in name else 50, stored)

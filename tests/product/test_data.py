import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import qir
from qir.data import open_data
from qir.errors import DataError
from qir.testing import graph_of

X = np.random.default_rng(0).integers(0, 256, (10, 3, 4, 5)).astype(np.float32)
Y = np.arange(10) % 3
PAIR = "a = input() : f32[2]  b = input() : f32[1]  y = sub(a, b)  output y  output b"


def identity(*shape):
    return graph_of(f"image = input() : f32{list(shape)}  output y = image")


def everything(source, graph=None):
    data = open_data(source, graph or identity(3, 4, 5))
    return data.read(np.arange(len(data)))


def saved(path, *args, save=np.savez, **arrays):
    save(path, *args, **arrays)
    return path


SOURCES = {
    "tuple": lambda _: (X, Y),
    "float64, one-hot": lambda _: (X.astype(np.float64), np.eye(3)[Y]),
    "bytes, channels last": lambda _: (X.astype(np.uint8).transpose(0, 2, 3, 1), Y[:, None]),
    "lists": lambda _: (X.tolist(), Y.tolist()),
    "dict": lambda _: {"image": X, "y": Y},
    "generator": lambda _: ((X[i : i + 4], Y[i : i + 4]) for i in range(0, 10, 4)),
    "samples": lambda _: list(zip(X, Y, strict=True)),
    "npz": lambda folder: saved(folder / "d.npz", x=np.asfortranarray(X), y=Y.astype(float)),
    "compressed": lambda folder: str(
        saved(folder / "d.npz", save=np.savez_compressed, x=X.astype(">f8"), y=Y, note="text")
    ),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_each_kind_of_source_gives_the_same_batch(kind, tmp_path):
    batch = everything(SOURCES[kind](tmp_path))
    np.testing.assert_array_equal(batch.x["image"], X, strict=True)
    np.testing.assert_array_equal(batch.y, Y, strict=True)


def test_tensors_and_data_loaders():
    torch = pytest.importorskip("torch")
    tensors = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    for source in (torch.utils.data.DataLoader(tensors, 4), tensors):
        batch = everything(source)
        assert (batch.x["image"] == X).all() and (batch.y == Y).all()
    tensor = torch.tensor(X, requires_grad=True).bfloat16()
    assert (qir.build(identity(3, 4, 5))(tensor) == X).all()


def test_several_inputs(tmp_path):
    graph, a, b = graph_of(PAIR), X[:, 0, 0, :2], X[:, 1, 0, :1]
    for source in ((a, b), (a, b, Y), ({"b": b, "a": a}, Y), saved(tmp_path / "d.npz", b=b, a=a)):
        batch = everything(source, graph)
        assert (batch.x["a"] == a).all() and (batch.x["b"] == b).all()
    run = qir.build(graph)
    for results in (run(a, b), run(b=b, a=a), run({"a": a, "b": b}), run(a, b=b)):
        assert (results[0] == a - b).all() and (results[1] == b).all()
    for wrong in ((a,), (a, b[:3]), ({"a": a, "c": b},)):
        with pytest.raises(DataError):
            run(*wrong)


def test_a_sample_without_a_batch_axis(tmp_path):
    run = qir.build(identity(3, 4, 5))
    for sample in (X[0], X[0].transpose(1, 2, 0).astype(np.float64)):
        np.testing.assert_array_equal(run(sample), X[0], strict=True)
    assert run(X[:1]).shape == (1, 3, 4, 5)
    assert everything(saved(tmp_path / "x.npy", X[0], save=np.save)).x["image"].shape[0] == 1
    assert qir.build(identity(1, 4, 5))(X[:, 0]).shape == (10, 1, 4, 5)


def spoiled(value, dtype=np.float32):
    x = X.astype(dtype)
    x[7, 1, 2, 3] = value
    return x


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X[:, :2], r"shape \[10, 2, 4, 5\], but input 'image' expects \[N, 3, 4, 5\]"),
        (X[:0], r"is empty, but input 'image' expects \[N, 3, 4, 5\]"),
        (spoiled(np.nan), "sample 7 of .* holds NaN"),
        (spoiled(1e300, np.float64), "sample 7 of .* holds an infinity"),
        (X.astype(str), "real numbers"),
        (np.array([None]), "real numbers"),
    ],
)
def test_bad_data_says_what_was_expected(x, message, tmp_path):
    graph = identity(3, 4, 5)
    for source in (x, iter([x]), saved(tmp_path / "x.npy", x, save=np.save)):
        with pytest.raises(DataError, match=message):
            open_data(source, graph)
    with pytest.raises(DataError, match=message):
        qir.build(graph)(x)


@pytest.mark.filterwarnings("error")
def test_huge_but_finite_values_are_data():
    assert qir.build(identity(3, 4, 5))(spoiled(3e38)).max() == np.float32(3e38)


def test_wrong_names_and_counts(tmp_path):
    with pytest.raises(DataError, match=r"must have arrays named x .* but has a, b"):
        everything(saved(tmp_path / "d.npz", a=X, b=Y))
    with pytest.raises(DataError, match="10 samples but 9 labels"):
        everything((X, Y[1:]))
    with pytest.raises(DataError, match="is empty"):
        everything(iter([]))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_grow_with_a_file(tmp_path):
    script = (
        "import sys, qir; from qir.data import open_data\n"
        "graph = qir.parse('qir 1 x = input() : f32[4096] output x')\n"
        "for path in sys.argv[1:]:\n"
        "    assert sum(batch.x['x'].sum() for batch in open_data(path, graph).batches(8)) > 0\n"
        "    print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    x = np.ones((2500, 4096), np.float32)
    paths = [saved(tmp_path / "few.npz", x=x[:250]), saved(tmp_path / "many.npz", x=x)]
    paths.append(saved(tmp_path / "many.npy", x, save=np.save))
    peaks = subprocess.check_output([sys.executable, "-c", script, *paths]).split()
    assert int(peaks[-1]) < 1.2 * int(peaks[0])


def test_pictures_as_people_have_them(tmp_path):
    grey = np.arange(0, 240, 10, np.uint8).reshape(4, 6)
    clean = Image.fromarray(grey).convert("RGB")
    turned = Image.Exif()
    turned[0x0112] = 6  # to be shown turned a quarter clockwise
    clean.save(tmp_path / "clean.png")
    clean.save(tmp_path / "é upper.PNG")
    clean.convert("L").save(tmp_path / "grey.png")
    clean.convert("RGBA").save(tmp_path / "alpha.png")
    clean.convert("CMYK").save(tmp_path / "print.tif")
    clean.quantize(method=Image.Quantize.MEDIANCUT).save(tmp_path / "palette.gif")
    clean.rotate(90, expand=True).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for stray in (".DS_Store", "._clean.png", "Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_text("not a picture")
    batch = everything(tmp_path, identity(3, 4, 6))
    assert batch.y is None and batch.x["image"].shape == (8, 3, 4, 6)
    assert (batch.x["image"] == grey).all()
    assert (everything(tmp_path, identity(4, 6, 1)).x["image"][..., 0] == grey).all()


def test_pictures_are_resized_and_cropped_about_the_centre(tmp_path):
    wide = np.zeros((16, 64, 3), np.uint8)
    wide[:, 16:48] = (10, 20, 30)
    Image.fromarray(wide).save(tmp_path / "wide.png")
    assert (everything(tmp_path / "wide.png", identity(8, 8, 3)).x["image"] == (10, 20, 30)).all()


@pytest.mark.parametrize(
    ("folders", "labels"), [(["cat", "dog", ".cache"], [0, 1]), (["10", "2"], [10, 2])]
)
def test_subfolders_are_labels(folders, labels, tmp_path):
    for name in folders:
        (tmp_path / name).mkdir()
        Image.new("RGB", (5, 4)).save(tmp_path / name / "a.jpg")
    assert everything(tmp_path).y.tolist() == labels


def test_a_folder_without_good_pictures(tmp_path):
    with pytest.raises(DataError, match="has no pictures"):
        everything(tmp_path)
    (tmp_path / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(DataError, match=r"broken\.jpg"):
        everything(tmp_path)


@pytest.mark.parametrize(("dtype", "top"), [(np.float32, 1), (np.float32, 900), (np.int32, 255)])
def test_float_and_32_bit_pictures_keep_their_values(tmp_path, dtype, top):
    grey = np.linspace(0, top, 24).reshape(4, 6).astype(dtype)
    Image.fromarray(grey).save(tmp_path / "deep.tif")
    assert (everything(tmp_path, identity(3, 4, 6)).x["image"] == grey).all()

"""Tables and sound, as people record and save them."""

import io
import wave

import numpy as np
import pytest
import soundfile
from PIL import Image

import qir
from qir.data import Reading, open_data
from qir.errors import DataError
from qir.testing import graph_of

CLEAN = "time,ax,ay,température\n0,0.5,-1.25,21\n1,1.5,2e-3,22.5\n2,-3,1000.125,23\n"
VALUES = [[0.5, -1.25, 21], [1.5, 2e-3, 22.5], [-3, 1000.125, 23]]
COLUMNS = "ax,ay,température"


def model(*shape, **reading):
    graph = graph_of(f"x = input() : f32{list(shape)}  y = mul(x, 1)  output y")
    Reading().updated(reading).record(graph)
    return graph


def samples(source, *shape, **reading):
    data = open_data(source, model(*shape, **reading))
    batch = data.read(np.arange(len(data)))
    return batch.x["x"], batch.y


def table(folder, text, name="log.csv"):
    (path := folder / name).parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    return path


def european(text):
    return text.replace(",", ";").replace(".", ",")


def quoted(text, delimiter):
    rows = (line.split(delimiter) for line in text.splitlines())
    return "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.replace("-", "\u2212").replace("21", "21\0"),
        european(CLEAN),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "\t").replace(".", ","),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "   "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n"),
        quoted(CLEAN, ","),
        quoted(european(CLEAN), ";"),
        "Run 7, 3 March\n\n" + CLEAN + ",,,\n,,,\n",
        european("Bench test,,,\nrate,100,,\n,,,\n" + CLEAN.replace("\n1,", "\n,,,\n1,")),
        "sep=;\n" + european(CLEAN),
        CLEAN.replace("\n0,", "\ns,g,g,°C\n0,"),
        CLEAN.replace("ax", " AX").replace("é", "e\u0301"),
        CLEAN.replace("\n0,", "\n2027-01-02 10:00:00,").replace("\n1,", "\nn/a,"),
    ],
)
def test_a_spreadsheets_export_reads_as_the_clean_file(text, tmp_path):
    x, _ = samples(table(tmp_path, text, "LOG [1].CSV"), 3, columns=COLUMNS)
    np.testing.assert_array_equal(x, np.float32(VALUES))


@pytest.mark.parametrize("top", ["", "0,1,2\n", "# sensor 7\n"])
def test_a_table_needs_no_names(top, tmp_path):
    np.savetxt(text := io.StringIO(), VALUES, delimiter=",")
    np.testing.assert_array_equal(
        samples(table(tmp_path, top + text.getvalue()), 3)[0], np.float32(VALUES)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("2e-3", ""), "log.csv, line 3, column 'ay' is empty"),
        (CLEAN.replace("0.5,", ","), "line 2, column 'ax' is empty"),
        ("\n" + CLEAN.replace(",-3", ",error"), "line 5, column 'ax': 'error' is no number"),
        (CLEAN.replace("0.5,", "#N/A,"), "line 2, column 'ax': '#N/A' is no number"),
        (CLEAN.replace("22.5", "nan"), "line 3, column 'température': 'nan'"),
        (CLEAN.replace("1.5", "1,5"), "line 3 has 5 cells"),
        (CLEAN.replace(",23\n", "\n"), "line 4, column 'température' is empty"),
        (european(CLEAN).replace("1000,", "1.000,"), "line 4, column 'ay'.*decimal comma"),
        ("ax;ay;température\n1.250;17;2.500\n", "line 2: 1.250 could be about 1 or"),
        (CLEAN.replace("ay", "gy"), "unknown column 'ay'"),
        (CLEAN.replace("time", "ax"), "two columns named 'ax'"),
        (CLEAN + "Total,-1,998.877,66.5\n", "line 5 is a total"),
        (COLUMNS, "no row of numbers"),
        ("", "no row of numbers"),
    ],
)
def test_a_faulty_table_is_an_error_that_names_the_place(text, message, tmp_path):
    with pytest.raises(DataError, match=message):
        samples(table(tmp_path, text), 3, columns=COLUMNS)


def test_an_option_settles_a_doubtful_decimal_mark(tmp_path):
    x, _ = samples(table(tmp_path, "a;b\n1.250;17\n"), 2, decimal="point")
    assert x.tolist() == [[1.25, 17]]


def test_columns_that_do_not_fit_are_listed(tmp_path):
    with pytest.raises(DataError, match=r"4 columns, 'time, ax.*columns="):
        samples(table(tmp_path, CLEAN), 3)


def test_a_fault_far_into_a_large_file_has_its_line(tmp_path):
    with pytest.raises(DataError, match="line 150002, column 'b'"):
        samples(table(tmp_path, "a,b\n" + "0.125,0.375\n" * 150_000 + "1,\n"), 2)


@pytest.mark.parametrize("shape", [(4, 2), (2, 4), (1, 4, 2), (8,)])
def test_rows_are_time_and_no_window_spans_two_files(shape, tmp_path):
    walk, run = np.arange(18).reshape(9, 2), -np.arange(8).reshape(4, 2)
    table(tmp_path, "a,b\n" + "".join(f"{a},{b}\n" for a, b in walk), "Walk/1.csv")
    table(tmp_path, "b,a\n" + "".join(f"{b},{a}\n" for a, b in run), "run/1.csv")
    x, y = samples(tmp_path, *shape, hop=2, classes="idle,run,walk")
    windows = np.stack([walk[0:4], walk[2:6], walk[4:8], run])
    expected = windows.swapaxes(1, 2) if shape == (2, 4) else windows.reshape(4, *shape)
    np.testing.assert_array_equal(x, expected)
    assert y.tolist() == [2, 2, 2, 1]


def test_a_column_holds_labels_and_an_index_is_left_out(tmp_path):
    path = table(tmp_path, ",a,Label,b\n0,1.5,cat,2\n1,3,dog,4\n")
    x, y = samples(path, 2, classes=["dog", "cat"])
    assert (x.tolist(), y.tolist()) == ([[1.5, 2], [3, 4]], [1, 0])
    with pytest.raises(DataError, match="classes="):
        samples(path, 2)


SOUND = np.random.default_rng(0).integers(-32768, 32768, 25).astype(np.int16)


def write_wav(path, sound=SOUND, rate=8000):
    with wave.open(str(path), "wb") as file:
        file.setparams((sound.size // len(sound), 2, rate, 0, "NONE", ""))
        file.writeframes(sound.tobytes())
    return path


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "PCM_32", "FLOAT"])
def test_sound_of_any_depth_gives_windows_of_16_bit_samples(subtype, tmp_path):
    sound = SOUND / 32768 if subtype == "FLOAT" else SOUND
    soundfile.write(tmp_path / "É.WAV", np.stack([sound, sound], 1), 8000, subtype)
    x, _ = samples(tmp_path / "É.WAV", 1, 10, hop=7)
    np.testing.assert_array_equal(x[:, 0], [SOUND[0:10], SOUND[7:17], SOUND[14:24]])


def test_a_short_clip_ends_in_silence_and_channels_can_stay_apart(tmp_path):
    x, _ = samples(write_wav(tmp_path / "a.wav", SOUND[:6].reshape(3, 2)), 2, 4)
    np.testing.assert_array_equal(x[0].T, [*SOUND[:6].reshape(3, 2), [0, 0]])


def test_a_compiled_model_remembers_its_rate_and_hop(tmp_path, cli):
    qir.save(model(10), source := tmp_path / "float.qir")
    calib, program = write_wav(tmp_path / "calib.wav"), tmp_path / "integer.qir"
    assert cli("compile", source, "--calib", calib, "--hop", 5, "-o", program).code == 0
    assert str(qir.load(program).inputs[0].type) == "i16[10]"
    assert "[4, 10]" in cli("run", program, calib).out
    result = cli("run", program, write_wav(tmp_path / "phone.wav", rate=44100))
    assert "phone.wav has a sample rate of 44100 Hz, but the model takes 8000 Hz" in result.err


def test_each_file_is_a_recording_for_a_model_with_state(tmp_path):
    text = (
        "x = input() : f32[10]  s = state(next=n) : f32[10]  n = add(x, s)  output n  output y = n"
    )
    for name in "ab":
        write_wav(tmp_path / f"{name}.wav")
    assert (np.diff(open_data(tmp_path, graph_of(text)).steps) == 1).tolist() == [True, False, True]


def test_damaged_sound_is_named(tmp_path):
    with pytest.raises(DataError, match=r"cannot read the sound in .*a\.wav"):
        samples(table(tmp_path, "RIFF", "a.wav"), 10)


@pytest.mark.parametrize(("place", "rows"), [("corner", slice(0, 4)), ("center", slice(2, 6))])
def test_a_picture_is_letterboxed_with_blue_first(place, rows, tmp_path):
    Image.new("RGB", (32, 16), (10, 20, 30)).save(tmp_path / "a.png")
    expected = np.full((8, 8, 3), 114)
    expected[rows] = 30, 20, 10
    x, _ = samples(tmp_path, 3, 8, 8, letterbox=place, bgr=True)
    np.testing.assert_array_equal(x[0].transpose(1, 2, 0), expected)

"""Recordings, tables, pictures and folders, as people save them."""

import struct
import zlib

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from torch import nn

import tosac
from toolkit import INTEGER, Net
from tosac.cli import main
from tosac.data.reading import Reading
from tosac.data.samples import iter_samples
from tosac.ir.signature import InputSignature, InputTensor
from tosac.ir.structure import describe

SOUND = (np.arange(64 * 2).reshape(64, 2) - 60) / 128  # which eight bits hold exactly
TABLE = [[0.125, -1.5, 1013.25], [0.25, 3, 998], [-5e-4, 2.75, 1200.5], [1, 2, 3]]
CLEAN = "x,y,z\n0.125,-1.5,1013.25\n0.25,3,998\n-5e-4,2.75,1200.5\n1,2,3\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SIGNALS = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
BURSTS = np.cumsum([1, 0, 2, 45] * 5)  # of a clock


def read(data, *shape, dtype=torch.float32, streaming=False, **options):
    """The samples, stacked, and the remarks."""
    signature = InputSignature((InputTensor("x", shape, dtype),), describe(((torch.ones(1),), {})), ("x",))
    reading = Reading(streaming, warns=False, **{"mean": 0, "std": 1, "sample_rate": 8000, **options})
    samples = [x for (x,) in iter_samples(data, signature, reading=reading)]
    return torch.cat(samples).numpy(), " ".join(reading._remarks)


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 16))

    def forward(self, x):
        return self.total.mul_(0.5).add_(x) * 2


@pytest.mark.parametrize(
    "name, subtype", [("a.wav", "PCM_U8"), ("a.WAV", "PCM_24"), ("a.wav", "FLOAT"), ("é.flac", "PCM_16")]
)
def test_a_recording_is_cut_into_frames(tmp_path, name, subtype):
    soundfile.write(tmp_path / name, SOUND, 8000, subtype)
    assert np.array_equal(read(tmp_path, 1, 16, 2)[0], SOUND.reshape(4, 16, 2))
    assert np.array_equal(read(tmp_path, 1, 2, 16)[0], SOUND.reshape(4, 16, 2).swapaxes(1, 2))
    assert np.array_equal(read(tmp_path, 1, 64, 2, dtype=torch.int16)[0][0], SOUND * 32768)
    assert np.array_equal(read(tmp_path, 1, 50, 2)[0].reshape(-1, 2), np.pad(SOUND, ((0, 36), (0, 0))))


def test_channels_and_rates_that_do_not_fit(tmp_path):
    soundfile.write(tmp_path / "a.wav", SOUND[:, [0, 0]], 8000)
    assert np.array_equal(read(tmp_path, 1, 1, 32)[0].ravel(), SOUND[:, 0])
    for values, rate, shape, reason in [
        (SOUND[:, 0], 8000, (1, 2, 32), "b.wav has 1 channel,"),
        (SOUND[:0, 0], 8000, (1, 32), "has 0 samples"),
        (SOUND[:, 0], 8000, (1, 1, 8, 4), "MFCC"),
    ]:
        soundfile.write(tmp_path / "b.wav", values, rate)
        with pytest.raises(tosac.TosacError, match=reason):
            read(tmp_path, *shape)
    (tmp_path / "b.wav").write_bytes(b"RIFF")
    with pytest.raises(tosac.TosacError, match=r"b\.wav is damaged"):
        read(tmp_path, 1, 32)


def test_a_streaming_bundle_remembers_its_rate_and_reads_in_natural_order(tmp_path, capsys):
    data, sound = tmp_path / "data", SOUND[:, 0]
    data.mkdir()
    for number, part in zip((2, 10), np.split(sound, 2), strict=True):
        soundfile.write(data / f"take{number}.wav", part, 8000)
    (data / "labels.csv").write_text("take2,yes")
    options = {"target": INTEGER, "check": False, "sample_rate": 8000}
    with pytest.warns(tosac.TosacWarning, match=r"not read as samples: labels\.csv"):
        compiled = tosac.compile(Accumulator().eval(), torch.zeros(1, 16), calibration=data, **options)
    whole = tosac.compile(Accumulator().eval(), torch.zeros(1, 16), calibration=sound, **options)
    assert compiled.report.partitions == whole.report.partitions and "8000 Hz" in str(compiled.report)
    compiled.save(tmp_path / "b")
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(tmp_path / "b"), "--data", str(data), "-o", str(tmp_path / "y.npz")])
    assert "warning: In the data's folder" in capsys.readouterr().err
    expected = torch.stack([whole(frame) for frame in torch.tensor(sound).float().reshape(4, 1, 16)])
    assert np.array_equal(np.load(tmp_path / "y.npz")["output"], expected)
    soundfile.write(tmp_path / "fast.wav", np.repeat(sound, 2), 16000)
    assert tosac.load(tmp_path / "b").verify(tmp_path / "fast.wav", model=Accumulator().eval()).samples == 4


def test_a_recording_for_a_model_whose_caller_passes_the_state():
    model, state, sound = Net(lambda x, h: h * 0.5 + x), torch.zeros(1, 16), torch.tensor(SOUND[:, 0]).float()
    options = {"target": INTEGER, "check": False, "tie": {"inputs_1": "output"}}
    cut, given = (
        tosac.compile(model, (state, state), calibration=data, **options)
        for data in (sound, [(frame, state) for frame in sound.reshape(4, 1, 16)])
    )
    assert cut.report.partitions == given.report.partitions


def test_long_arrays():
    for array in (SOUND, SOUND.T, SOUND.T[None]):
        frames, remarks = read(array, 1, 2, 30, streaming=True)
        assert np.array_equal(frames, SOUND[:60].reshape(2, 30, 2).swapaxes(1, 2)) and "last 4 rows" in remarks
    for data, shape in ((SOUND.T, (1, 2, 16)), ([SOUND[:, 0]] * 3, (1, 16)), (SOUND[:20, 0], (1, 16))):
        with pytest.raises(tosac.TosacError, match="has the shape"):  # These are more likely mistakes.
            read(data, *shape)
    with pytest.raises(tosac.TosacError, match="a batch of them"):
        read(SOUND[:, 0], 2, 16, streaming=True)


@pytest.mark.parametrize(
    "text, encoding",
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.partition("\n")[2], "utf-8-sig"),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        (CLEAN.replace(",", "   ").replace("\n", "\r "), "ascii"),
        (EUROPEAN.replace("x", "x (°C)"), "cp1252"),
        (EUROPEAN.replace(";", " "), "ascii"),
        ("sep=;\nRun 3, by Ann\nRate;100\n;;\n" + EUROPEAN.replace("\n", ";\n\n"), "ascii"),
        ("# logger 2\n" + CLEAN.replace("z\n", "z\ng,-,hPa\n").replace("998\n", "998\n# paused\nx,y,z\n"), "ascii"),
        ('"' + EUROPEAN.strip().replace(";", '", "').replace("\n", '"\n"') + '"', "ascii"),
        (CLEAN.replace("x,y,z", "0,1,2"), "ascii"),
        ("".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())), "ascii"),
    ],
)
def test_a_table_reads_the_same_however_it_is_saved(tmp_path, text, encoding):
    (tmp_path / "log.csv").write_bytes(text.encode(encoding))
    samples, remarks = read(tmp_path, 1, 3)
    assert np.array_equal(samples, np.float32(TABLE)) and not remarks


@pytest.mark.parametrize(
    "text, reason",
    [
        ("", "no rows"),
        (CLEAN.replace("0.125", ""), "Line 2 .* '' in x"),
        (CLEAN.replace("0.125,-1.5,1013.25", "NaN,NaN,NaN"), "Line 2 .* 'NaN' in x"),
        (CLEAN.partition("\n")[2].replace("0.125", "#N/A"), "Line 1 .* '#N/A'"),
        (CLEAN.replace("998", "998 hPa"), "Line 3 .* '998 hPa' in z"),
        (CLEAN + "4,5", "Line 6 .* '' in z"),
        (CLEAN.replace("0.25", "0,25"), "Line 3 .* 4 cells"),
        (EUROPEAN.replace("998", "1.998"), "both 0,125 on line 2 and 1.998 on line 3"),
        ("1.200;5;7\n35;6;8", "1.200 on line 1 could have a decimal or a thousands mark"),
        ('"1,200",5,7\n35,6,8', "thousands mark"),
        ("a,1,2,3\nb,4,5,6\nTotal,5,7,9", "Line 3 .* sum up"),
        ("w,x,y,z\n0,1,2,3\n1,4,5,6", r"4 columns of numbers \(w, x, y, z\)"),
        ("x,y,z\n1,2,\n4,5,", "2 columns .* hold no numbers: z"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(tmp_path, text, reason):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(tosac.TosacError, match=reason):
        read(tmp_path, 1, 3)


def test_windows_labels_and_whole_numbers_in_a_table(tmp_path):
    (tmp_path / "log.txt").write_text("when,a,b,gait\n" + "".join(f"10:0{n},{n},{-n},walk\n" for n in range(7)))
    samples, remarks = read(tmp_path / "log.txt", 1, 2, 3, dtype=torch.int32)
    assert samples.tolist() == [[[0, 1, 2], [0, -1, -2]], [[3, 4, 5], [-3, -4, -5]]]
    assert "left out: when, gait" in remarks and "last 1 rows of log.txt" in remarks


def test_data_frames(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(TABLE, columns=list("xyz")).assign(label="walk")
    samples, remarks = read(frame, 1, 3)
    assert np.array_equal(samples, np.float32(TABLE)) and "label" in remarks
    assert np.array_equal(read(frame["y"], 1, 2)[0].ravel(), frame["y"])
    np.save(tmp_path / "a.npy", TABLE)
    assert np.array_equal(read(pandas.Series([str(tmp_path / "a.npy")]), 1, 3)[0], samples)
    with pytest.raises(tosac.TosacError, match=r"Row 1 .* in z"):
        read(frame.replace(998, np.nan), 1, 3)
    with pytest.raises(tosac.TosacError, match="has 0 rows"):
        read(frame[:0], 1, 3)
    assert np.array_equal(read(frame.reset_index(), 1, 3)[0], samples)
    compiled = tosac.compile(nn.Tanh().eval(), torch.zeros(1, 3), target=INTEGER, calibration=frame[list("xyz")])
    with pytest.raises(tosac.TosacError, match="order z, y, x"):
        compiled.verify(frame[list("zyx")])


@pytest.mark.parametrize("suffix", ["bmp", "webp", "tif", "gif", "ppm", "tga", "pcx", "jp2", "qoi", "ico", "sgi"])
def test_image_formats(tmp_path, suffix):
    try:
        Image.new("RGB", (16, 16), (255, 0, 51)).save(tmp_path / f"a.{suffix}", lossless=True)
    except (KeyError, ValueError, OSError):
        pytest.skip("this Pillow cannot write it")
    np.testing.assert_allclose(read(tmp_path, 1, 3, 2, 2)[0][:, :, 0, 0], [[1, 0, 0.2]], atol=1e-6)


def test_every_bit_of_a_deep_image_counts(tmp_path):
    levels = np.array([[1, 300], [4095, 65535]], np.uint16)
    for name in ("a.png", "b.tif", "c.pgm"):
        Image.fromarray(levels).save(tmp_path / name)
    Image.fromarray(np.float32(levels / 65535)).save(tmp_path / "d.tif")
    np.testing.assert_allclose(read(tmp_path, 1, 3, 2, 2)[0] * 65535, np.tile(levels, (4, 3, 1, 1)), rtol=1e-5)

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    colour = np.stack([levels, levels.T, levels // 3], -1)  # which Pillow cannot write
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in colour))
    parts = b"IHDR" + struct.pack(">IIB4B", 2, 2, 16, 2, 0, 0, 0), b"IDAT" + rows, b"IEND"
    (tmp_path / "e.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
    np.testing.assert_allclose(read(tmp_path / "e.png", 1, 2, 2, 3)[0][0] * 65535, colour, rtol=1e-5)
    for unscaled in (np.float32(levels), np.int32(levels)):
        Image.fromarray(unscaled).save(tmp_path / "d.tif")
        with pytest.raises(tosac.TosacError, match=r"d\.tif has .* scale is unknown"):
            read(tmp_path, 1, 1, 2, 2)


def test_every_page_is_read_and_a_damaged_exif_block_is_no_matter(tmp_path):
    black, white = (Image.new("L", (4, 4), level) for level in (0, 255))
    black.save(tmp_path / "a.tiff", save_all=True, append_images=[white, black])
    white.save(tmp_path / "b.jpg", exif=b"Exif\0\0XXXXXXXXXX")
    assert read(tmp_path, 1, 1, 2, 2)[0][:, 0, 0, 0].tolist() == [0, 1, 0, 1]


def test_a_folder_is_read_through_links_and_nothing_is_skipped_unsaid(tmp_path):
    data = tmp_path / "data"
    for name, value in {"data/a/10": 10, "data/a/2": 2, "other/1": 1, "data/.old/3": 3}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / name, np.float32([value]))
    for link, target in {"b": tmp_path / "other", "latest": data / "a", "up": tmp_path, "gone.npy": "absent"}.items():
        (data / link).symlink_to(target)
    for name in (".DS_Store", "Thumbs.db", "a/._2.npy", "plot.png"):
        (data / name).touch()
    samples, remarks = read(data, 1, 1)
    assert samples.ravel().tolist() == [2, 10, 1] and remarks.endswith(": .old, gone.npy, latest, plot.png, up.")


def test_a_recorders_file_is_mixed_down_and_resampled(tmp_path):
    def tone(hertz, rate):
        return np.sin(2 * np.pi * hertz * np.arange(rate // 10) / rate)

    # 7 kHz lies above half the model's rate, and would fold down onto the tone of 1 kHz.
    stereo = np.stack([0.8 * tone(1000, 44100), 0.4 * tone(7000, 44100)], 1)
    soundfile.write(tmp_path / "a.wav", stereo, 44100, "PCM_24")
    ((mono,),) = read(tmp_path, 1, 1, 800)[0]
    np.testing.assert_allclose(mono[100:-100], 0.4 * tone(1000, 8000)[100:-100], atol=1e-3)
    ((left, right),) = read(tmp_path, 1, 2, 800)[0]
    np.testing.assert_allclose(left[100:-100], 0.8 * tone(1000, 8000)[100:-100], atol=1e-3)
    assert abs(right[100:-100]).max() < 1e-3
    with pytest.raises(tosac.TosacError, match=r"44100 Hz.* Pass sample_rate= \(--sample-rate\)"):
        read(tmp_path, 1, 800, sample_rate=None)
    with pytest.raises(tosac.TosacError, match="in hertz"):
        read(tmp_path, 1, 800, sample_rate=16)


def test_a_stream_has_no_gap_between_its_files(tmp_path):
    for folder in ("sound", "logs"):
        (tmp_path / folder).mkdir()
    for number, part in enumerate(np.split(SOUND[::-1, 0] ** 3, [21, 26])):
        soundfile.write(tmp_path / f"sound/{number}.wav", part, 8000, "FLOAT")
        np.savetxt(tmp_path / f"logs/{number}.csv", part)
    for folder in ("sound", "logs"):
        frames, remarks = read(tmp_path / folder, 1, 16, streaming=True)
        assert np.array_equal(frames.ravel(), np.float32(SOUND[::-1, 0] ** 3)) and not remarks


def save_log(path, header, *columns, encoding="utf-8"):
    np.savetxt(path, np.column_stack(columns), "%.17g", ",", header=header, comments="", encoding=encoding)
    return path


@pytest.mark.parametrize(
    "name, times",
    [
        ("timestamp", BURSTS),
        ("Time (ms)", BURSTS % 100),
        ("t", BURSTS),
        ("millis", BURSTS),
        ("seconds_elapsed", BURSTS / 1000),
        ("SampleIndex", np.arange(20) % 3),
        ("Unnamed: 0", np.arange(20)),
        ("temps", np.cumsum([16, 17, 16, 33, *[16, 17] * 8])),
        ("logged", 1.7e9 + np.arange(20) // 8),
        ("", np.arange(20) / 50),
        ("", BURSTS),
    ],
)
def test_a_time_column_is_never_a_channel(tmp_path, name, times):
    log = save_log(tmp_path / "log.csv", name and f"{name},ax,ay,az", times, SIGNALS)
    samples, remarks = read(log, 1, 3)
    assert np.array_equal(samples, SIGNALS) and (name or "column 1") in remarks
    with pytest.raises(tosac.TosacError, match=r"3 columns of numbers.* times or labels"):
        read(log, 1, 4)


@pytest.mark.parametrize("header", ["T,RH,P", "rise_time,uv index,v (m/s)", "n,s,step"])
def test_a_signal_with_a_name_like_a_clocks_is_a_channel(tmp_path, header):
    samples, remarks = read(save_log(tmp_path / "log.csv", header, SIGNALS), 1, 3)
    assert np.array_equal(samples, SIGNALS) and not remarks


def test_a_known_channel_may_rise(tmp_path):
    log = save_log(tmp_path / "log.csv", "T,RH,P", np.arange(20), SIGNALS[:, :2])
    assert read(log, 1, 3, columns=("T", "RH", "P"))[0][:, 0].tolist() == list(range(20))


def test_labels_and_rows_that_run_backwards(tmp_path):
    log = save_log(tmp_path / "log.csv", "ax,ay,Class,time", SIGNALS[:, :2], BURSTS % 2, BURSTS)
    assert np.array_equal(read(log, 1, 2)[0], SIGNALS[:, :2])
    with pytest.raises(tosac.TosacError, match="do not count: Class, time"):
        read(log, 1, 3)
    with pytest.raises(tosac.TosacError, match="backwards"):
        read(save_log(log, "time,ax,ay,az", BURSTS[::-1], SIGNALS), 1, 3)


@pytest.mark.parametrize(
    "header, encoding, reason",
    [
        ("X(m/s\u00b2), Y (m/s^2),z_m/s2", "utf-16", None),
        ("x (m/s\u00b2),y (m/s\u00b2),z (m/s\u00b2)", "cp1252", None),
        ("Run 3,by Ann,today\nx (m/s\u00b2),y (m/s\u00b2),z (m/s\u00b2)", "utf-8", None),
        ("", "utf-8", None),
        ("Z (m/s\u00b2),Y (m/s\u00b2),X (m/s\u00b2)", "utf-8", "order Z"),
        ("z (m/s\u00b2),y (m/s\u00b2),x (m/s\u00b2)", "cp1252", "order z"),
        ("# y (m/s\u00b2),x (m/s\u00b2),z (m/s\u00b2)", "utf-8", "order y"),
        ("x (g),y (g),z (g)", "utf-8", "has the columns x"),
        ("gx,gy,gz", "utf-8", "has the columns gx"),
    ],
)
def test_columns_go_by_their_names(tmp_path, header, encoding, reason):
    log = save_log(tmp_path / "log.csv", header, SIGNALS, encoding=encoding)
    columns = tuple(f"{axis} (m/s\u00b2)" for axis in "xyz")
    if reason is None:
        assert np.array_equal(read(log, 1, 3, columns=columns)[0], SIGNALS)
    else:
        with pytest.raises(tosac.TosacError, match=reason):
            read(log, 1, 3, columns=columns)


def test_names_without_a_latin_letter_keep_their_order(tmp_path):
    log = save_log(tmp_path / "log.csv", "\u6e7f\u5ea6,\u6e29\u5ea6", SIGNALS[:, :2])
    with pytest.raises(tosac.TosacError, match="order"):
        read(log, 1, 2, columns=("\u6e29\u5ea6", "\u6e7f\u5ea6"))


def fill(folder, names):
    for name in names.split():
        path = folder / name
        if path.suffix == ".png":
            Image.new("L", (4, 4), 255).save(path)
        elif path.suffix == ".wav":
            soundfile.write(path, np.full(20, 0.5), 8000)
        elif path.suffix == ".npy":
            np.save(path, SIGNALS.T)
        elif path.stem == "list":
            path.write_text("file,class\na.png,1\nb.png,2")
        else:
            save_log(path, "", SIGNALS)


NO_MEAN = {"mean": None, "std": None}


@pytest.mark.parametrize(
    "names, shape, options, first",
    [
        ("a.csv chart.png", (1, 3, 20), NO_MEAN, SIGNALS[0, 0]),
        ("a.npy chart.png", (1, 3, 20), NO_MEAN, SIGNALS[0, 0]),
        ("a.csv b.csv beep.wav labels.npy", (1, 3, 20), {"sample_rate": None}, SIGNALS[0, 0]),
        ("a.wav chart.png labels.csv", (1, 1, 20), NO_MEAN, 0.5),
        ("a.png b.png list.csv a.txt b.txt classes.txt", (1, 1, 4, 4), {}, 1),
        ("a.png speeds.csv beep.wav", (1, 3, 4, 4), {}, 1),
    ],
)
def test_a_stray_file_does_not_replace_the_samples(tmp_path, names, shape, options, first):
    fill(tmp_path, names)
    samples, remarks = read(tmp_path, *shape, **options)
    assert (samples.reshape(len(samples), -1)[:, 0] == first).all() and "not read as samples" in remarks


@pytest.mark.parametrize(
    "names, shape, options, reason",
    [
        ("a.csv b.csv chart.png", (1, 3, 20), {}, r"images \(chart.png\) and tables \(a.csv, b.csv\)"),
        ("a.npy chart.png", (1, 3, 20), {}, "arrays .* and images"),
        ("a.csv example.npy", (1, 3, 20), {}, "arrays .* and tables"),
        ("a.wav b.wav levels.csv", (1, 20), {"sample_rate": None}, "recordings .* and tables"),
        ("a.txt a.png", (1, 3, 20), {}, r"could be its \.txt files"),
        ("a.heic b.heic chart.png", (1, 3, 4, 4), {}, r"could be its \.heic files"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, names, shape, options, reason):
    fill(tmp_path, names)
    with pytest.raises(tosac.TosacError, match=reason):
        read(tmp_path, *shape, **options)

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import tosac
from toolkit import INTEGER, Net
from tosac.data.reading import Reading
from tosac.data.samples import count_samples, iter_samples
from tosac.ir.signature import InputSignature, InputTensor
from tosac.ir.structure import describe
from tosac_schemas.errors import TosacError, TosacWarning

DATA = torch.arange(6 * 3 * 4 * 5.0).reshape(6, 3, 4, 5)
LABELS = torch.arange(6)


def taking(dtype=torch.float32, **shapes):
    tensors = tuple(InputTensor(name, shape, dtype) for name, shape in shapes.items())
    return InputSignature(tensors, describe(((DATA,) * len(shapes), {})), tuple(shapes))


IMAGE = taking(x=(1, 3, 4, 5))
FORMS = {
    "tensor": lambda: DATA.clone().requires_grad_(),
    "channels last": lambda: DATA.to(memory_format=torch.channels_last),
    "float64": lambda: DATA.double().numpy(),
    "stack": lambda: DATA[:, None],
    "rows": lambda: list(DATA),
    "uneven batches": lambda: DATA.split(5),
    "tuples": lambda: [(x[None],) for x in DATA],
    "generator": lambda: (x for x in DATA),
    "pairs": lambda: [(x, 3) for x in DATA],
    "all with labels": lambda: (DATA, LABELS),
    "dicts": lambda: [{"label": 1, "x": x} for x in DATA],
    "other names": lambda: {"labels": LABELS, "images": DATA},
    "dataset": lambda: TensorDataset(DATA, LABELS),
    "loader": lambda: DataLoader(TensorDataset(DATA, LABELS), batch_size=4),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(form, batch):
    samples = list(iter_samples(FORMS[form](), taking(x=(batch, 3, 4, 5))))
    torch.testing.assert_close(samples, [(x,) for x in DATA.split(batch)])
    assert all(x.is_contiguous() and not x.requires_grad for (x,) in samples)


def test_counts():
    counts = [count_samples(FORMS[form](), IMAGE) for form in ("tensor", "pairs", "dataset", "loader", "generator")]
    assert counts == [6, 6, 6, 6, None]


def test_a_short_last_batch_repeats_its_rows():
    *_, (last,) = iter_samples(DATA, taking(x=(4, 3, 4, 5)))
    assert last.equal(DATA[[4, 5, 4, 5]])


def test_inputs_with_different_first_axes():
    sample = (torch.ones(1, 4), torch.ones(2, 1, 8), torch.tensor(0.5))
    signature = taking(x=(1, 4), h=(2, 1, 8), t=())
    torch.testing.assert_close(list(iter_samples([sample] * 2, signature)), [sample] * 2)
    with pytest.raises(TosacError, match="different batch sizes"):
        list(iter_samples([(torch.ones(3, 4), *sample[1:])], signature))


def test_randomness_is_private_but_moves_on():
    state = torch.get_rng_state()
    assert len(list(iter_samples(DataLoader(DATA, shuffle=True), IMAGE))) == 6
    endless = (torch.randn(3, 4, 5) for _ in itertools.count())
    (first,), (second,) = itertools.islice(iter_samples(endless, IMAGE), 2)
    assert not first.equal(second) and torch.get_rng_state().equal(state)


def test_a_folder_of_array_files(tmp_path):
    (tmp_path / "données 2").mkdir()
    np.save(tmp_path / "a.npy", DATA[0].numpy().astype(">f8"))
    np.savez(tmp_path / "b.npz", x=DATA[1:3], y=LABELS[1:3])
    np.savez(tmp_path / "c.npz", DATA[3])
    torch.save(list(DATA[4:]), tmp_path / "données 2/d.PT")
    for stray in (".DS_Store", "._a.npy", "notes.txt"):
        (tmp_path / stray).write_text("stray")
    with pytest.warns(TosacWarning, match=r"samples: notes\.txt\.$"):
        assert torch.cat([x for (x,) in iter_samples(str(tmp_path), IMAGE)]).equal(DATA)


def test_pickles_and_damaged_files_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    torch.save(Path("object"), tmp_path / "object.pt")
    (tmp_path / "cut.png").write_bytes(b"\x89PNG")
    for file in tmp_path.iterdir():
        with pytest.raises(TosacError, match=f"{file.name} is damaged"):
            list(iter_samples(file, IMAGE))


def test_images(tmp_path):
    Image.new("RGBA", (9, 7), (255, 0, 51, 128)).save(tmp_path / "a.PNG")
    Image.new("L", (30, 30), 255).save(tmp_path / "b.JPeG")
    Image.fromarray(np.full((8, 8), 51 * 257, np.uint16)).save(tmp_path / "c.png")
    expected = (torch.tensor([[1, 0, 0.2], [1, 1, 1], [0.2, 0.2, 0.2]]) - 0.5) / torch.tensor([1, 2, 4])
    for signature in (IMAGE, taking(x=(1, 8, 8, 3))):
        samples = torch.cat([x for (x,) in iter_samples(tmp_path, signature, Reading(mean=0.5, std=(1, 2, 4)))])
        torch.testing.assert_close(samples[:, :, 0, 0] if signature is IMAGE else samples[:, 0, 0], expected)


def test_exif_rotation(tmp_path):
    pixels, exif = np.arange(20, dtype=np.uint8).reshape(5, 4), Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    Image.fromarray(pixels).save(tmp_path / "turned.png", exif=exif)
    ((sample,),) = iter_samples(tmp_path, taking(torch.uint8, x=(1, 1, 4, 5)))
    assert np.array_equal(sample[0, 0], np.rot90(pixels, -1))


@pytest.mark.parametrize(
    "data, reason",
    [
        ([], "empty"),
        (DATA[:0], "empty"),
        (DATA.movedim(1, -1), "looks like NHWC"),
        (DATA.byte(), "uint8.*255"),
        ([DATA[0], DATA[1, :, :2]], r"sample 1 of the data has the shape \[3, 2, 5\]"),
        ([DATA[0], DATA[1] * torch.nan], "NaN in sample 1"),
        (DATA.log(), "infinity in row 0"),
        ([{"a": DATA, "b": DATA}], r"keys \['a', 'b'\]"),
        ("absent folder", "no file or folder"),
        (7, "Cannot read"),
    ],
)
def test_mistakes(data, reason):
    with pytest.raises(TosacError, match=reason):
        list(iter_samples(data, IMAGE))


def test_an_attention_mask_may_hold_minus_infinity():
    mask = torch.full((4, 4), -torch.inf).triu(1)
    assert next(iter_samples([mask], taking(mask=(4, 4))))[0].equal(mask)


def test_a_mask_may_hold_a_bias_too():
    generator = torch.Generator().manual_seed(0)
    steps = torch.arange(8.0)
    mask = -0.5 * (steps[:, None] - steps).abs() + torch.full((8, 8), -torch.inf).triu(1)
    samples = [(torch.randn(1, 8, 8, generator=generator), mask[None]) for _ in range(8)]
    attention = Net(lambda x, mask: (x @ x.mT / 8 + mask).softmax(-1) @ x)
    compiled = tosac.compile(attention, samples[0], target=INTEGER, calibration=samples)
    assert (compiled(*samples[0]) - attention(*samples[0])).abs().max() < 0.1
    assert compiled.verify(samples).samples == 8
    with pytest.raises(TosacError, match="sample 0 holds minus infinity in input 1"):
        tosac.compile(Net(torch.matmul), samples[0], target=INTEGER, calibration=samples)


def test_a_bundle_refuses_minus_infinity_in_an_input_that_is_no_mask():
    samples = [(DATA[0, 0].float(), DATA[1, 0].float())]
    silent = [(samples[0][0], samples[0][1].index_fill(0, torch.tensor(0), -torch.inf))]
    with pytest.raises(TosacError, match="holds infinity in row 0 of sample 0"):
        tosac.compile(Net(torch.mul), samples[0], target=INTEGER, calibration=samples).verify(silent)
    floored = Net(lambda x, y: x * y.clamp(min=-1))
    assert tosac.compile(floored, samples[0], target=INTEGER, calibration=silent).verify(silent).samples == 1


@pytest.mark.parametrize("function", [lambda x: x.square().mean(1), lambda x, y: x * y], ids=["one", "two"])
def test_a_call_refuses_minus_infinity_in_an_input_that_is_no_mask(function):
    sample = (torch.linspace(-2, 2, 8)[None],) * function.__code__.co_argcount
    compiled = tosac.compile(Net(function), sample, target=INTEGER, calibration=[sample])
    with pytest.raises(TosacError, match="holds minus infinity, which the model does not use as a mask"):
        compiled(sample[0].index_fill(1, torch.tensor(3), -torch.inf), *sample[1:])


@pytest.mark.parametrize("function", [lambda x: (x.mT * 2).clamp(min=-1).mean(0), lambda x: x.amax(1), torch.sigmoid])
def test_a_call_takes_minus_infinity_that_the_model_drops(function):
    x = torch.linspace(-2, 2, 8)[None]
    compiled = tosac.compile(Net(function), (x,), target=INTEGER, calibration=[(x,)])
    silent = x.index_fill(1, torch.tensor(3), -torch.inf)
    torch.testing.assert_close(compiled(silent), function(silent), atol=0.03, rtol=0)


def test_integers_are_converted_only_without_loss():
    signature = taking(torch.int32, ids=(1, 6))
    assert next(iter_samples(LABELS, signature))[0].dtype == torch.int32
    for data in (LABELS << 40, LABELS / 2):
        with pytest.raises(TosacError, match="may not fit"):
            list(iter_samples(data, signature))

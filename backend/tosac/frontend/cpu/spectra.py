"""The FFT family and the short-time transforms, in terms of one forward FFT along the last axis."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tosac.frontend.cpu.plain import aten
from tosac.ir.compose import gather
from tosac.ir.expr import Expr, concat
from tosac.ir.held import Complex, Held
from tosac.ir.primitives import Kind
from tosac_schemas.errors import require
from tosac_schemas.graph import Array, DType

Signal = Complex | Expr
Sizes = Sequence[int] | None


def _parts(x: Signal) -> Complex:
    return x if isinstance(x, Complex) else Complex(x.real(), x.real().constant(np.zeros(x.shape)))


def _as_rows(x: Signal, dim: int, length: int) -> Complex:
    """With that axis last, cut or filled with zeros to the length."""
    return _parts(x).map(lambda part: part.move(dim, -1).pad({part.rank - 1: (0, length - part.shape[dim])}))


def _transform(x: Signal, size: int | None, dim: int, norm: str | None, inverse: bool, half: bool = False) -> Complex:
    size = _parts(x).real.shape[dim] if size in (None, -1) else size
    assert size
    rows, count = _as_rows(x, dim, size), size // 2 + 1 if half else size
    # The inverse is the forward transform with the two parts swapped, before and after.
    first, second = (rows.imaginary, rows.real) if inverse else (rows.real, rows.imaginary)
    bins = Complex.of_pairs(first.op(Kind.FFT, second, count=count))
    bins = Complex(bins.imaginary, bins.real) if inverse else bins
    divides = (norm == "forward") != inverse
    gain = size**-0.5 if norm == "ortho" else 1 / size if divides else 1
    return bins.map(lambda part: (part * gain).move(-1, dim))


def _irfft(x: Signal, size: int | None, dim: int, norm: str | None) -> Expr:
    size = 2 * (_parts(x).real.shape[dim] - 1) if size in (None, -1) else size
    assert size
    half = _as_rows(x, dim, size // 2 + 1)

    def mirrored(part: Expr, sign: int) -> Expr:
        inner = part.narrow(-1, 1, (size - 1) // 2)
        return concat([part, (inner * sign).op(Kind.REVERSE, axis=part.rank - 1)], -1) if size > 2 else part

    whole = Complex(mirrored(half.real, 1), mirrored(half.imaginary, -1))
    return _transform(whole, size, -1, norm, inverse=True).real.move(-1, dim)


_fft, _ifft = (functools.partial(_transform, inverse=inverse) for inverse in (False, True))
_rfft = functools.partial(_fft, half=True)


def _over_axes(last: Any, others: Any, is_2d: bool, x: Signal, sizes: Sizes, dims: Sizes, norm: str | None) -> Signal:
    """`last` transforms the last of the axes. A real result comes after the others, and a real operand before."""
    rank = 2 if is_2d else len(sizes or _parts(x).real.shape)
    axes = dims or range(-rank, 0)
    *rest, final = zip(sizes or [-1] * len(axes), axes, strict=True)
    steps = [(last, *final), *((others, *each) for each in rest)]
    for transform, size, dim in reversed(steps) if last is _irfft else steps:
        x = transform(x, size, dim, norm)
    return x


def _window(window: Expr | None, length: int | None, size: int, like: Expr) -> Expr:
    window = like.constant(np.ones(length or size)) if window is None else window
    require(isinstance(window, Expr), "its window is complex")
    spare = size - window.shape[0]
    return window.pad({0: (spare // 2, spare - spare // 2)})


def _frame_positions(count: int, size: int, hop: int) -> Array:
    return np.add.outer(np.arange(count) * hop, np.arange(size))


def _stft(x: Signal, size: int, hop: int | None, length: int | None, window: Expr | None, *options: Any) -> Held:
    centred, pad_mode = options[:2] if len(options) > 4 else (False, "")
    normalized, onesided, return_complex, align_to_window = options[-4:]
    require(not align_to_window, "it aligns its frames to the window")
    hop, weights = hop or size // 4, _window(window, length, size, _parts(x).real)

    def frames(part: Expr) -> Expr:
        if centred:
            padded = aten(torch.ops.aten.pad.default, part.with_rank(3), [size // 2] * 2, pad_mode)
            part = padded.reshape(*part.shape[:-1], -1)
        positions = _frame_positions((part.shape[-1] - size) // hop + 1, size, hop)
        return gather(part, part.rank - 1, part.builder.constant(positions, DType.INT32)) * weights

    framed, half = x.map(frames) if isinstance(x, Complex) else frames(x), onesided is not False and isinstance(x, Expr)
    bins = _fft(framed, size, -1, "ortho" if normalized else None, half=half).map(lambda part: part.move(-1, -2))
    return bins.as_real() if return_complex is False else bins


def _istft(x: Complex, size: int, hop: int | None, length: int | None, window: Expr | None, *options: Any) -> Expr:
    centred, normalized, _, wanted, return_complex = options
    require(not return_complex, "its result is complex")
    hop, weights = hop or size // 4, _window(window, length, size, x.real)
    frames = _irfft(x.map(lambda part: part.move(-2, -1)), size, -1, "ortho" if normalized else None) * weights
    positions = _frame_positions(frames.shape[-2], size, hop)
    total, start = int(positions.max()) + 1, size // 2 if centred else 0
    wanted = wanted or total - 2 * start

    def overlapped(pieces: Expr) -> Expr:
        rows = pieces.reshape(-1, positions.size, 1)
        places = rows.builder.constant(positions, DType.INT32).reshape(1, -1).broadcast(rows.shape[:2])
        summed = rows.constant(np.zeros((rows.shape[0], total, 1))).op(
            Kind.ACCUMULATE, places, rows, reduction=Kind.SUM
        )
        return summed.reshape(*pieces.shape[:-2], total).narrow(-1, start, min(wanted, total - start))

    signal = overlapped(frames) / overlapped((weights * weights).broadcast(positions.shape))
    return signal.pad({signal.rank - 1: (0, wanted - signal.shape[-1])})


TRANSFORMS: dict[str, Callable[..., Held]] = {"stft": _stft, "istft": _istft}
for _name, _last, _others in (
    ("fft", _fft, _fft),
    ("ifft", _ifft, _ifft),
    ("rfft", _rfft, _fft),
    ("irfft", _irfft, _ifft),
):
    TRANSFORMS[f"fft_{_name}"] = _last
    TRANSFORMS[f"fft_{_name}2"] = functools.partial(_over_axes, _last, _others, True)
    TRANSFORMS[f"fft_{_name}n"] = functools.partial(_over_axes, _last, _others, False)

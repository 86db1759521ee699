"""Stream calibration or test data, in whatever form it comes, as tuples of exactly the tensors that a model takes."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from tosac.data.data_frames import from_data_frame, is_data_frame
from tosac.data.files import read_file
from tosac.data.folders import find_files
from tosac.data.formats import DataKind, kind_of
from tosac.data.frames import Cutter
from tosac.data.images import could_be_image, image_to_array, takes_pixels
from tosac.data.items import batched_shape, fits, pick_inputs
from tosac.data.reading import Reading
from tosac.data.series import Series, long_array
from tosac.frontend.capture.isolation import with_private_randomness
from tosac.frontend.capture.normalization import FORMULA
from tosac.ir.arrays import dtype_name, is_array, layout_advice, to_tensor
from tosac.ir.model import Sample
from tosac.ir.signature import InputSignature, InputTensor
from tosac.quantize.shallow_masks import check_mask_input
from tosac.runtime.disk import as_path
from tosac.runtime.file_grids import as_reals
from tosac_schemas.errors import TosacError
from tosac_schemas.manifest import FileGrid


def iter_samples(data: Any, signature: InputSignature, reading: Reading | None = None) -> Iterator[Sample]:
    """Batches are split or joined to the model's size, and a short last one is filled by repeating its own rows.

    `reading` says how images and recordings are prepared. Arrays are taken to be ready for the model.
    """
    reading = reading or Reading()
    items = _in_frames(_items(data, signature, reading), signature, reading)
    rows = (row for place, item in items for row in _rows(item, place, signature, reading))
    size = _batch_size(signature)
    is_empty = True
    while batch := list(itertools.islice(rows, size)):
        is_empty = False
        columns = zip(*itertools.islice(itertools.cycle(batch), size), strict=True)
        yield tuple(torch.cat(c).reshape(wanted.shape) for c, wanted in zip(columns, signature.tensors, strict=True))
    if is_empty:
        raise TosacError("The data is empty. Give at least one sample; a generator can be read only once.")


def count_samples(data: Any, signature: InputSignature, reading: Reading | None = None) -> int | None:
    """A guess for a progress bar, which supposes that all items are as large as the first. It uses up no data."""
    try:
        if isinstance(data, DataLoader):
            rows = len(data.sampler) if data.batch_size else len(data)  # type: ignore[arg-type]
        elif isinstance(data, str | Path):
            files = _files(data, signature, reading or Reading(warns=False))
            if files[0].suffix.lower() == ".npy":
                rows = len(files) * _count_rows(read_file(files[0]), signature)
            elif kind_of(files[0]) is DataKind.IMAGES:
                rows = len(files)
            else:  # They would have to be read whole.
                return None
        elif is_data_frame(data):
            return None
        elif _is_one_item(data, signature):
            rows = _count_rows(data, signature)
        else:
            rows = len(data) * (_count_rows(data[0], signature) if isinstance(data, list | tuple) and data else 1)
    except (TypeError, TosacError):  # it has no length, or a fault that iter_samples will report
        return None
    return math.ceil(rows / _batch_size(signature))


def _batch_size(signature: InputSignature) -> int:
    """How many rows make a sample. Where the inputs' first axes differ, a row takes an equal share of each."""
    return math.gcd(*(batched_shape(tensor)[0] for tensor in signature.tensors)) or 1


def _row_shape(wanted: InputTensor, signature: InputSignature) -> tuple[int, ...]:
    first, *rest = batched_shape(wanted)
    return (first // _batch_size(signature), *rest)


def _count_rows(item: Any, signature: InputSignature) -> int:
    values = pick_inputs(item, signature)
    if not values or not is_array(values[0]):
        return 1
    return int(math.prod(values[0].shape)) // max(math.prod(_row_shape(signature.tensors[0], signature)), 1)


def _is_one_item(data: Any, signature: InputSignature) -> bool:
    """Whether `data` is an array, arrays by name, an array for each input or (inputs, labels), and not a series."""
    if not isinstance(data, tuple | list):
        return is_array(data) or isinstance(data, Mapping | Image.Image | Series)
    if not data or not is_array(data[0]):
        return False
    if len(signature.tensors) != 1:
        return True
    if len(data) != 2 or fits(data[1], signature.tensors[0]):
        return False
    # Labels have fewer axes than their inputs, and one entry for each. Anything else is a misshapen second sample.
    has_labels = is_array(data[1]) and data[1].ndim < data[0].ndim and data[1].shape[:1] in ((), data[0].shape[:1])
    return has_labels or isinstance(data[1], int)


def _files(path: str | Path, signature: InputSignature, reading: Reading) -> list[Path]:
    return find_files(as_path(path), _fed(signature, reading), reading)


def _items(
    data: Any, signature: InputSignature, reading: Reading, source: str = "the data", is_all: bool = True
) -> Iterator[tuple[str, Any]]:
    """Each item, with words that say where it is. `is_all` unless `data` is one of several files."""
    if isinstance(data, str | Path):
        files = _files(data, signature, reading)
        for file in files:
            contents = _without_paths(read_file(file), file)
            if isinstance(contents, Iterator):  # A decoder draws no random numbers, so it needs no lock.
                yield from ((f"frame {n} of {file}" if n else str(file), image) for n, image in enumerate(contents))
            else:
                yield from _items(contents, signature, reading, str(file), is_all and len(files) == 1)
    elif is_data_frame(data):
        yield "the data frame", from_data_frame(data)
    elif _is_one_item(data, signature):
        yield source, _as_series(data, signature, reading) if is_all or reading.is_streaming else data
    else:
        for index, item in enumerate(_iterate(data, source)):
            if isinstance(item, str | Path) or is_data_frame(item):
                yield from _items(item, signature, reading, is_all=False)
            else:
                yield (
                    f"sample {index} of {source}",
                    _as_series(item, signature, reading) if reading.is_streaming else item,
                )


def _fed(signature: InputSignature, reading: Reading) -> list[InputTensor]:
    """The inputs that are not states."""
    return [tensor for tensor in signature.tensors if tensor.name not in reading.tied]


def _as_series(item: Any, signature: InputSignature, reading: Reading) -> Any:
    """One long array as a recording. Anything else stays as it is."""
    fed = _fed(signature, reading)
    if not is_array(item) or len(fed) != 1 or fits(item, fed[0]):
        return item
    return long_array(item, _row_shape(fed[0], signature), reading.is_streaming) or item


def _in_frames(
    items: Iterable[tuple[str, Any]], signature: InputSignature, reading: Reading
) -> Iterator[tuple[str, Any]]:
    """Each series becomes its frames, and any other item stays as it is."""
    fed = _fed(signature, reading)
    for is_series, run in itertools.groupby(items, lambda each: isinstance(each[1], Series)):
        if not is_series:
            yield from run
            continue
        if len(fed) != 1 or not math.prod(fed[0].shape):
            raise TosacError(
                f"{next(run)[0]} can fill one input, but the model takes {', '.join(map(str, signature.tensors))}. "
                "Give arrays, with one for each input. A setting such as a sample rate is no input if its example "
                "is a plain number (--input-value)."
            )
        (wanted,) = fed
        shape = _row_shape(wanted, signature) if len(signature.tensors) == 1 else wanted.shape
        cutter = Cutter(wanted, shape, reading)
        for place, series in run:  # noqa: B031  No path reads it twice.
            for index, frame in enumerate(cutter.cut(series, place)):
                yield f"frame {index} of {place}", _beside_the_states(frame, signature, reading)
        for frame in cutter.finish():
            yield f"the last frame of {place}", _beside_the_states(frame, signature, reading)


def _beside_the_states(frame: Any, signature: InputSignature, reading: Reading) -> tuple[Any, ...]:
    return tuple(reading.tied.get(tensor.name, frame) for tensor in signature.tensors)


def _without_paths(contents: Any, file: Path) -> Any:
    """A file must not send us to read other files."""
    parts = contents if isinstance(contents, list | tuple | set) else [contents]
    if any(isinstance(part, str) for part in parts):
        raise TosacError(f"{file} holds text. Save it again with only tensors in it.")
    return contents


def _iterate(data: Any, source: str) -> Iterable[Any]:
    if isinstance(data, list | tuple):
        return data
    if not isinstance(data, Iterable) and isinstance(data, Sized) and hasattr(data, "__getitem__"):
        # A Dataset need not raise IndexError at its end.
        return with_private_randomness(map(data.__getitem__, range(len(data))))
    if not isinstance(data, Iterable):
        raise TosacError(f"Cannot read {source}, a {type(data).__name__}. Give tensors, an iterable of them or a path.")
    return with_private_randomness(data)


def _rows(item: Any, place: str, signature: InputSignature, reading: Reading) -> Iterator[Sample]:
    values = pick_inputs(item, signature)
    if values is None:
        found = f"the keys {list(item)}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
        found += f" of {len(item)}" if isinstance(item, tuple | list) else ""
        raise TosacError(
            f"Cannot find the model's inputs ({', '.join(map(str, signature.tensors))}) in {place}, which has {found}. "
            "Give a tensor for each input, in a tuple or in a dict by name."
        )
    columns = []
    for value, wanted in zip(values, signature.tensors, strict=True):
        array = value
        if isinstance(value, Image.Image):
            _check_image_input(wanted, signature, place, reading)
            grid = reading.byte_grids.get(wanted.name)
            array = image_to_array(value, wanted, reading.mean, reading.std, grid, reading.framing, place)
        array = array.to_dense() if isinstance(array, torch.Tensor) else np.asarray(array)
        row = _row_shape(wanted, signature)
        if not math.prod(row):
            raise TosacError(f"The input {wanted} is empty, so no data fits it. Remove that input from the model.")
        if not fits(array, wanted) or math.prod(array.shape) % math.prod(row):
            advice = layout_advice(array.shape, wanted.shape) or "Only the batch size may differ: reshape the data."
            raise TosacError(f"The model takes {wanted}, but {place} has the shape {list(array.shape)}. {advice}")
        columns.append(array.reshape(math.prod(array.shape) // math.prod(row), *row))
    counts = [len(column) for column in columns]
    if len(set(counts)) > 1:
        raise TosacError(f"The inputs in {place} have different batch sizes, {counts}. Give as many of each.")
    has_several_inputs = len(_fed(signature, reading)) > 1
    for index, parts in enumerate(zip(*columns, strict=True)):
        where = f"row {index} of {place}" if counts[0] > 1 else place
        tensors = []
        for part, wanted in zip(parts, signature.tensors, strict=True):
            tensor = _converted(part, wanted, reading.grid_of(wanted), where)
            _check_is_finite(tensor, wanted, where, reading, has_several_inputs)
            if wanted.name in reading.mask_inputs:
                check_mask_input(wanted.name, tensor, where)
            tensors.append(tensor)
        yield tuple(tensors)


def _check_image_input(wanted: InputTensor, signature: InputSignature, place: str, reading: Reading) -> None:
    """That it takes images, and that their normalization is known. Nothing in a model or a picture shows it."""
    if not could_be_image(wanted):
        raise TosacError(f"The data has images, but the input {wanted} does not look like one. Give arrays instead.")
    if (
        reading.mean is not None
        and not reading.is_for_a_bundle
        and not any(map(reading.can_normalize, signature.tensors))
    ):
        raise TosacError(f"The input {wanted} takes raw pixels, so mean and std cannot apply. Leave them out.")
    if reading.lacks_byte_grids and takes_pixels(wanted):
        raise TosacError(
            f"{place} is an image, and this bundle is too old to say whether its input {wanted.name} takes plain "
            "pixels. Compile the model again, or give uint8 arrays."
        )
    if not reading.knows_images_for(wanted):
        grid = reading.grids.get(wanted.name) or reading.byte_grids.get(wanted.name)
        raise TosacError(
            f"{place} is an image, and it is not known how images were normalized in training. "
            f"{reading.asking_for('mean', 'std')} {FORMULA}{_file_range(grid)}"
        )


def _file_range(grid: FileGrid | None) -> str:
    """A quantized file's integers are often the pixels, but a converter also gives that type to normalized images."""
    if grid is None or grid.dtype == "int16":
        return ""
    zero_point = grid.zero_point - np.iinfo(grid.dtype).min
    return (
        f" If the model file's {grid.dtype} input is the pixels from black to white, "
        f"mean is {zero_point / 255:.6g} and std {1 / (255 * grid.scale):.6g}."
    )


def _converted(array: Any, wanted: InputTensor, grid: FileGrid | None, place: str) -> torch.Tensor:
    given = to_tensor(as_reals(array, grid), wanted.dtype)
    mismatch = f"The model takes {wanted}, but {place} is {dtype_name(array.dtype)}"
    if given.is_complex() and not wanted.dtype.is_complex:
        raise TosacError(f"{mismatch}, and would lose its imaginary part. Convert the data.")
    if not wanted.dtype.is_floating_point and not wanted.dtype.is_complex:
        if given.is_floating_point() and wanted.dtype == torch.uint8:
            raise TosacError(f"{mismatch}. Give images, or uint8 arrays of pixels that are not normalized.")
        if given.is_floating_point() or not torch.equal(given.to(wanted.dtype).long(), given.long()):
            raise TosacError(f"{mismatch}, with values that may not fit. Convert the data.")
        return given.to(wanted.dtype)
    if not (given.is_floating_point() or given.is_complex()) and given.dtype != torch.bool:
        advice = "Convert it as in training, such as with x / 255."
        if grid:
            advice = f"Convert it to {grid.dtype} if it holds the model file's own integers, and else to reals."
        raise TosacError(f"{mismatch}, so its scale is unknown. {advice}")
    return given.to(wanted.dtype)


def _check_is_finite(
    tensor: torch.Tensor, wanted: InputTensor, place: str, reading: Reading, may_be_a_mask: bool
) -> None:
    """A mask holds minus infinity, and may add a bias elsewhere. Calibration checks that the model takes it so."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.sum().isfinite():
        return
    is_hidden = tensor == -math.inf
    if tensor.isfinite().all():
        return
    if (is_hidden | (tensor == 0)).all() or (may_be_a_mask and (is_hidden | tensor.isfinite()).all()):
        if not reading.is_for_a_bundle:
            reading.finite_inputs.discard(wanted.name)
        if wanted.name not in reading.finite_inputs:
            return
    fault = "NaN" if tensor.isnan().any() else "infinity"
    raise TosacError(f"The input {wanted.name} holds {fault} in {place}. Repair or remove that sample.")

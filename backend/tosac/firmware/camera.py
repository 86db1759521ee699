"""A header that writes a camera's frames to each of a model's image inputs."""

from collections.abc import Sequence

import numpy as np

from tosac.cpu.formulas import literal
from tosac.firmware import spelling
from tosac.firmware.units import Unit
from tosac.ir.signature import InputSignature
from tosac.ir.structure import unique
from tosac.runtime.file_grids import holds_pixels, normalization_to_bytes
from tosac_schemas.graph import DType
from tosac_schemas.manifest import FileGrid, Port, Program

_MeanAndStd = tuple[Sequence[float], Sequence[float]]
_CHANNELS = (1, 3)
_RAW_PIXELS = ((0.0,), (1 / 255,))


def camera_header(unit: Unit, program: Program) -> dict[str, str]:
    """Nothing, if no input is an image whose normalization is known."""
    name, ports = unit.name, unit.sides["input"]
    images = {index: image for index, port in enumerate(ports) if (image := _image(port, program))}
    if not images:
        return {}
    labels = unique(spelling.word(port.name) for port in ports)
    lines = [f"#ifndef {name.upper()}_CAMERA_H\n#define {name.upper()}_CAMERA_H\n"]
    lines += [f'#include "{name}_data.h"\n#include "tosac_camera.h"\n']
    for index, image in images.items():
        suffix = f"_{labels[index]}" * (len(images) > 1)
        lines.append(f"""/* Crops, resizes and normalizes a frame into `data`, the memory of input {index}.
 * Returns 0 or TOSAC_BAD_VALUE. */
static inline int {name}_write_frame{suffix}(const tosac_frame *frame, void *data)
{{
    static const tosac_image image = {image};
    return tosac_write_frame(&{name}_inputs[{index}], &image, frame, data);
}}
""")
    return {f"{name}_camera.h": "\n".join([*lines, "#endif"])}


def camera_notes(program: Program) -> list[str]:
    """How to get the function, for each input that could have one."""
    notes = []
    for wanted in InputSignature.from_json(program.signature).tensors:
        grid = program.byte_grids.get(wanted.name)
        needs_it = not holds_pixels(grid) if grid else wanted.dtype.is_floating_point
        axis = _channel_axis(wanted.shape, takes_pixels=bool(grid))
        if axis and needs_it and not _normalization(program, wanted.shape[axis]):
            notes.append(
                f"If {wanted.name} is an image, mean= and std= (--mean, --std), with one value or one for each "
                "channel, add a C function that writes a camera's frame to it."
            )
    return [] if program.pixel_input else notes


def _image(port: Port, program: Program) -> str | None:
    """The axes and the normalization that calibration uses for an image file, as a tosac_image."""
    shape = [port.shape[axis] for axis in np.argsort(port.dim_order)]
    holds_reals = port.is_quantized or port.dtype.is_float
    takes_pixels = port.dtype is DType.UINT8 and not holds_reals
    axis = _channel_axis(shape, takes_pixels)
    if port.state or not axis or not (takes_pixels or holds_reals):
        return None
    normalization = _normalization(program, shape[axis])
    if takes_pixels:
        normalization = _for_bytes(program.byte_grids.get(port.name), normalization)
    if normalization is None:
        return None
    lists = (", ".join(map(literal, np.resize(values, 3))) for values in normalization)
    return "{{{}, {{{}}}, {{{}}}}}".format("2, 3, 1" if axis == 1 else "1, 2, 3", *lists)


def _for_bytes(grid: FileGrid | None, normalization: _MeanAndStd | None) -> _MeanAndStd | None:
    """They are the pixels, unless a quantized model file has a scale and zero point for them."""
    if grid and normalization:
        mean, std = normalization_to_bytes(grid, *normalization)
        return mean.tolist(), std.tolist()
    if grid and not holds_pixels(grid):
        return None
    return _RAW_PIXELS


def _channel_axis(shape: Sequence[int], takes_pixels: bool) -> int | None:
    """None if the shape is not that of one image."""
    if len(shape) != 4 or shape[0] != 1:
        return None
    preferred = (3, 1) if takes_pixels else (1, 3)
    return next((axis for axis in preferred if shape[axis] in _CHANNELS), None)


def _normalization(program: Program, channels: int) -> _MeanAndStd | None:
    """Of an input of reals. With `pixel_input`, the program's are those of the input that takes the pixels."""
    if program.mean is None or program.std is None or program.pixel_input:
        return None
    if not {len(program.mean), len(program.std)} <= {1, channels}:
        return None
    return program.mean, program.std

"""A header that writes a camera's frames to each of a model's image inputs."""

import numpy as np

from tosac.cpu.formulas import literal
from tosac.firmware import spelling
from tosac.firmware.units import Unit
from tosac.ir.structure import unique
from tosac_schemas.graph import DType
from tosac_schemas.manifest import Port, Program

_CHANNELS = (1, 3)


def camera_header(unit: Unit, program: Program) -> dict[str, str]:
    """Nothing, if no input looks like an image."""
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


def _image(port: Port, program: Program) -> str | None:
    """The axes and the normalization that calibration uses for an image file, as a tosac_image."""
    shape, takes_pixels = [port.shape[axis] for axis in np.argsort(port.dim_order)], port.dtype is DType.UINT8
    holds_reals = port.is_quantized or port.dtype.is_float
    if port.state or len(shape) != 4 or shape[0] != 1 or not (takes_pixels or holds_reals):
        return None
    channels_first = shape[1] in _CHANNELS and not (takes_pixels and shape[3] in _CHANNELS)
    if not channels_first and shape[3] not in _CHANNELS:
        return None
    given = (None, None) if program.pixel_input else (program.mean, program.std)
    mean, std = (0, 1 / 255) if takes_pixels else (given[0] or 0, given[1] or 1)
    lists = (", ".join(map(literal, np.resize(values, 3))) for values in (mean, std))
    return "{{{}, {{{}}}, {{{}}}}}".format("2, 3, 1" if channels_first else "1, 2, 3", *lists)

"""How the pixels of an image become the floats that a model takes."""

from collections.abc import Sequence

import numpy as np

from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array

PerChannel = float | Sequence[float] | None
FORMULA = (
    "The model gets (pixels / 255 - mean) / std. ImageNet's mean is 0.485,0.456,0.406 and its std 0.229,0.224,0.225; "
    "0 and 1 give values from 0 to 1, and 0.5 and 0.5 from -1 to 1."
)


def normalization(mean: PerChannel, std: PerChannel, channels: int) -> tuple[Array, Array]:
    assert mean is not None and std is not None
    return _per_channel("mean", mean, channels), _per_channel("std", std, channels)


def _per_channel(name: str, given: PerChannel, channels: int) -> Array:
    values = np.asarray(given, np.float32).ravel()
    if values.size not in (1, channels):
        raise TosacError(f"{name} has {values.size} values for {channels} channels. Give one, or one for each channel.")
    return np.resize(values, channels)

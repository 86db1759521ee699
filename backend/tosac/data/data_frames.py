"""Tables from pandas or Polars, neither of which tosac needs."""

from typing import Any

import numpy as np

from tosac.data.series import Series
from tosac_schemas.errors import TosacError

_NUMERIC_KINDS = "biuf"  # NumPy's booleans, integers and floats


def is_data_frame(data: Any) -> bool:
    """One column counts if it holds numbers, and not paths."""
    if not hasattr(data, "to_numpy"):
        return False
    return hasattr(data, "columns") or data.to_numpy().dtype.kind in _NUMERIC_KINDS


def from_data_frame(frame: Any) -> Series:
    columns = _columns(frame)
    numeric = {name: each for name, each in columns.items() if each.dtype.kind in _NUMERIC_KINDS and each.ndim == 1}
    if not numeric:
        raise TosacError("The data frame has no column of numbers. Convert its columns, or pass a column of paths.")
    values = np.stack(list(numeric.values()), axis=1, dtype=np.float64)
    gaps = np.argwhere(~np.isfinite(values))
    if len(gaps):
        row, column = gaps[0]
        raise TosacError(
            f"Row {row} of the data frame has no finite number in {list(numeric)[column] or 'it'}. Repair or remove it."
        )
    left_out = tuple(name for name in columns if name not in numeric)
    return Series(values, "the data frame", tuple(filter(None, numeric)), left_out)


def _columns(frame: Any) -> dict[str, Any]:
    names = list(getattr(frame, "columns", ()))
    if not names:
        return {"": frame.to_numpy()}
    if len(set(names)) < len(names):
        raise TosacError("The data frame has two columns of one name. Rename one, or pass frame.to_numpy().")
    return {str(name): frame[name].to_numpy() for name in names}

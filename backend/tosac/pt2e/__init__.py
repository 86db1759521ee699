"""A quantizer for torchao's `prepare_pt2e` and `prepare_qat_pt2e`."""

import importlib.util

if importlib.util.find_spec("torchao") is None:
    raise ModuleNotFoundError('tosac.pt2e needs torchao: pip install "tosac[pt2e]"', name="torchao")

from tosac.pt2e.quantizer import Quantizer

__all__ = ["Quantizer"]

"""Models and data as people have them, turned into the one form that the compiler reads."""

from tosac.inputs.isolation import TRACING_LOCK
from tosac.inputs.models import LoadedModel, export_model, load_model
from tosac.inputs.pixels import with_pixel_input
from tosac.inputs.samples import count_samples, iter_samples
from tosac.inputs.signature import InputSignature, InputTensor
from tosac.inputs.structure import assemble, describe

__all__ = [
    "TRACING_LOCK",
    "InputSignature",
    "InputTensor",
    "LoadedModel",
    "assemble",
    "count_samples",
    "describe",
    "export_model",
    "iter_samples",
    "load_model",
    "with_pixel_input",
]

"""Importing the methods of a model, so that states which are one have one name."""

from dataclasses import replace

import torch
from torch import Tensor

from tosac.frontend.capture.methods import Originals
from tosac.frontend.importing.importer import import_program
from tosac.ir.model import Buffer, Model
from tosac_schemas.errors import TosacError, in_method


def import_methods(originals: Originals) -> dict[str, Model]:
    models: dict[str, Model] = {}
    initial: dict[str, Tensor] = {}
    for name, original in originals.each.items():
        state_names = originals.state_names[name]
        with in_method(name):
            model = import_program(original.program, varying=list(state_names))
        states = tuple(Buffer(state_names.get(state.name, state.name), state.initial) for state in model.states)
        for state in states:
            first = initial.setdefault(state.name, state.initial)
            if first is state.initial:
                continue
            if first.dtype != state.initial.dtype or not torch.equal(first, state.initial):
                raise TosacError(
                    f"The buffer {state.name} is one state, but {name} has another shape or first value for it "
                    "than an earlier method. Export each from the same module in the same state, or rename one."
                )
        models[name] = replace(model, states=states)
    return models

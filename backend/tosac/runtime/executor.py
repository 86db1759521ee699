"""Running a bundle's steps on the host."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tosac.ir.arrays import as_result
from tosac.ir.host import HostCall
from tosac.runtime.bundle import Bundle
from tosac.runtime.ports import decode, encode
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array
from tosac_schemas.manifest import Program, Step

Runner = Callable[[Sequence[Array]], list[Array]]  # runs one partition on the arrays at its ports
Action = Callable[[Sequence[Any]], list[Any]]
States = dict[str, torch.Tensor]  # by name, those that a call has written since the last reset


def run_steps(program: Program, actions: Iterable[Action], slots: dict[int, Any]) -> list[torch.Tensor]:
    for step, action in zip(program.steps, actions, strict=True):
        slots.update(zip(step.outputs, action([slots[slot] for slot in step.inputs]), strict=True))
    dtypes = (vars(torch)[name] for name in program.output_dtypes)
    return [as_result(slots[slot], dtype) for slot, dtype in zip(program.outputs, dtypes, strict=True)]


def _on_the_host(call: HostCall, operands: Sequence[Any]) -> list[Any]:
    """An index may be out of range in the data, or the call may have been edited in the manifest."""
    try:
        return call(operands)
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise TosacError(
            f"The CPU operator {call.name} failed: {reason}. Check the input, or compile the model again."
        ) from error


class Executor:
    """Runs a bundle's steps on flat tensors, and carries its state from one run to the next."""

    def __init__(self, bundle: Bundle, runner_for: Callable[[int], Runner], states: States | None = None) -> None:
        """Methods share their state by sharing `states`."""
        self._manifest, self._runner_for = bundle.manifest, runner_for
        self._program, self._constants = bundle.manifest.program, bundle.constants()
        self._states = {} if states is None else states
        if not all(state.initial in self._constants for state in self._program.states):
            raise TosacError("The bundle lacks a state's initial value. Compile the model again.")

    def reset(self) -> None:
        self._states.clear()

    @torch.no_grad()
    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        states = self._program.states
        entering = {state.input: self._states.get(state.name, self._constants[state.initial]) for state in states}
        outputs = run_steps(self._program, self._actions, dict(enumerate(inputs)) | entering)
        self._states.update({state.name: outputs[state.output].clone() for state in states})
        return outputs

    @functools.cached_property
    def _actions(self) -> list[Action]:
        if not all(isinstance(vars(torch).get(name), torch.dtype) for name in self._program.output_dtypes):
            raise TosacError("The bundle names an output dtype that PyTorch lacks. Compile the model again.")
        return [self._action(step) for step in self._program.steps]

    def _action(self, step: Step) -> Action:
        if step.partition is None:
            try:
                return functools.partial(_on_the_host, HostCall.from_json(step.call or {}, self._constants))
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise TosacError(f"A CPU operator is damaged: {error!r}. Compile the model again.") from None
        partition, run = self._manifest.partitions[step.partition], self._runner_for(step.partition)

        def action(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            arrays = run([encode(tensor, port) for tensor, port in zip(tensors, partition.inputs, strict=True)])
            if len(arrays) != len(partition.outputs):
                raise TosacError(f"Partition {step.partition} does not fit the manifest. Compile the model again.")
            return [decode(array, port) for array, port in zip(arrays, partition.outputs, strict=True)]

        return action

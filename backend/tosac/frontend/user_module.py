"""Running the module that the user passed, so that a fault of export shows too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils._pytree import TreeSpec, tree_unflatten

from tosac.frontend.copies import call, copy_of
from tosac.frontend.data.images import PerChannel
from tosac.frontend.interface import user_inputs
from tosac.frontend.isolation import quiet_tracing
from tosac.frontend.pixels import as_normalized_image
from tosac.frontend.program import writes_are_private


@dataclass(frozen=True)
class UserModule:
    snapshot: nn.Module  # Its state is as it was at the compile, and its parameters are still the user's own.
    examples: Sequence[Any]  # the flat inputs: fake tensors, and the constants that export baked in
    structure: TreeSpec
    mean: PerChannel
    std: PerChannel

    @classmethod
    def of(
        cls, model: object, program: ExportedProgram, mean: PerChannel = None, std: PerChannel = None
    ) -> "UserModule | None":
        """`program` is the plain export of `model`.

        None if the module cannot be copied, or if the user passed a program that will be interpreted just as it is.
        """
        if not isinstance(model, nn.Module):
            if writes_are_private(program):
                return None
            with quiet_tracing():
                model = program.module(check_guards=False)
        snapshot, examples = copy_of(model, share_parameters=True), [value for _, value in user_inputs(program)]
        return None if snapshot is None else cls(snapshot, examples, program.call_spec.in_spec, mean, std)

    def start(self) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """A function from each sample of a sequence to its outputs."""
        module = copy_of(self.snapshot)
        assert module is not None

        def step(sample: Sequence[Tensor]) -> list[Tensor]:
            tensors = iter(sample)
            leaves = [self._as_taken(next(tensors), x) if isinstance(x, Tensor) else x for x in self.examples]
            return call(module, *tree_unflatten(leaves, self.structure))

        return step

    def _as_taken(self, given: Tensor, example: Tensor) -> Tensor:
        """With `pixel_input`, the compiled model takes bytes where the module takes floats."""
        if example.is_floating_point() and not given.is_floating_point():
            return as_normalized_image(given, self.mean, self.std).to(example.dtype)
        return given.clone()

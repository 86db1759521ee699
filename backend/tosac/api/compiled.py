"""A compiled model: callable on the host, and ready to save."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tosac.ir.signature import InputSignature
from tosac.ir.structure import assemble
from tosac.runtime.bundle import Bundle
from tosac.runtime.executor import Executor, runners
from tosac.runtime.report import Report
from tosac.runtime.runners import RUNTIMES
from tosac_schemas.errors import TosacError

if TYPE_CHECKING:
    from tosac.verify.blueprint import Blueprint
    from tosac.verify.verification import Verification


class Compiled:
    """What `tosac.compile` and `tosac.load` return. Call it as you would call the model."""

    def __init__(self, bundle: Bundle, runtime: str = "default", blueprint: Blueprint | None = None) -> None:
        self._bundle, self._blueprint = bundle, blueprint
        self._signature = InputSignature.from_json(bundle.manifest.program.signature)
        self._executor = Executor(bundle, runners(bundle, runtime))

    @property
    def report(self) -> Report:
        return Report(self._bundle.manifest)

    def save(self, path: str | Path) -> None:
        """Writes the bundle to a folder, completely or not at all."""
        self._bundle.save(path)

    def verify(self, data: Any, *, min_sqnr_db: float | None = None, model: Any = None) -> Verification:
        """Runs the emitted files on an outside runtime and compares them with the model, by output and by layer.

        `data` takes the same forms as `calibration`. A loaded bundle needs `model`, and is compared by output only.
        """
        from tosac.verify.compare import verify

        return verify(self._bundle, self._blueprint, data, min_sqnr_db, model)

    def save_report(self, path: str | Path, data: Any = None) -> None:
        """Writes one HTML file. `data` is samples to verify on, or what `verify` has already returned."""
        from tosac.verify.page import save_page

        save_page(path, self._bundle, self._blueprint, data)

    def on(self, runtime: str) -> Compiled:
        """The same model, with fresh state, on another runtime.

        "reference" is the outside one, and "npu" runs an Ethos-U's command streams on tosac's functional model.
        """
        if runtime not in RUNTIMES:
            raise TosacError(f"There is no runtime {runtime!r}. Use one of: {', '.join(RUNTIMES)}.")
        return Compiled(self._bundle, runtime, self._blueprint)

    def reset(self) -> None:
        """Puts any streaming state back to the model's initial value."""
        self._executor.reset()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self._run(self._signature.flatten(args, kwargs))
        return assemble(self._bundle.manifest.program.output_structure, outputs)

    def _run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return self._executor.run(inputs)


def load(path: str | Path) -> Compiled:
    """Reads a bundle that `Compiled.save` or `tosac compile` wrote."""
    return Compiled(Bundle.load(path))

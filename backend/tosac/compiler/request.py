"""What a user asks for, checked before any model is loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tosac.compiler.options import Options
from tosac.targets import get_target

if TYPE_CHECKING:
    from tosac.compiler.record import CompileRecord
    from tosac.targets.base import Target


class Request(NamedTuple):
    options: Options
    targets: list[Target]
    record: CompileRecord | None  # of the compile that is to be repeated

    @classmethod
    def parse(cls, given: Mapping[str, Any], target_names: Sequence[str | None]) -> Request:
        """A name that is None stands for the board's target, or for the record's."""
        record = None
        if given.get("choices") is None:
            options = Options.parse(given)
        else:
            from tosac.compiler.record import (
                CompileRecord,  # It needs PyTorch, which a mistyped option need not wait for.
            )

            record = CompileRecord.read(given["choices"])
            options = record.completing(given)
            target_names = [name or record.manifest.target for name in target_names]
        return cls(options, [get_target(name, options.settings) for name in target_names], record)

    def targets_to_build(self) -> list[Target]:
        """Each once. Targets that were compiled together share their scales, so a record needs all of its own."""
        by_name = {target.name: target for target in self.targets}
        if self.record is None:
            return list(by_name.values())
        for name in by_name:
            self.record.check_has(name)
        return [by_name.get(name) or get_target(name, self.options.settings) for name in self.record.targets]

"""What is on the NPU, what is not and why, and what it costs."""

from collections.abc import Iterator
from typing import Any

from tosac_schemas.manifest import HostOp, Manifest, Partition, Port


def kib(count: int) -> str:
    return f"{count / 1024:,.1f} KiB"


def describe_host_op(op: HostOp) -> str:
    where = ", ".join(filter(None, (op.module, op.source)))
    return f"  {op.op}{f' ({where})' if where else ''}: {op.reason}" + (
        f"\n    To fix: {op.advice}" if op.advice else ""
    )


def describe_port(port: Port) -> str:
    grid = f", scale {port.scale:.6g}, zero point {port.zero_point}" if port.scale is not None else ""
    order = f", dim order {list(port.dim_order)}" if list(port.dim_order) != sorted(port.dim_order) else ""
    return f"{port.name}: {port.dtype}{list(port.shape)}{grid}{order}"


class Report:
    """Print it, read its properties, or take `to_json()`. Cycles and memory are None unless Vela has run."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._estimates = [partition.estimate for partition in manifest.partitions if partition.estimate]

    @property
    def target(self) -> str:
        return self._manifest.target

    @property
    def partitions(self) -> tuple[Partition, ...]:
        return self._manifest.partitions

    @property
    def host_ops(self) -> tuple[HostOp, ...]:
        return self._manifest.host_ops

    @property
    def warnings(self) -> tuple[str, ...]:
        return self._manifest.warnings

    @property
    def sqnr_db(self) -> dict[str, float]:
        return dict(self._manifest.sqnr_db)

    @property
    def cycles(self) -> int | None:
        return sum(estimate.cycles for estimate in self._estimates) if self._estimates else None

    @property
    def sram_bytes(self) -> int | None:
        return max((estimate.sram_bytes for estimate in self._estimates), default=None)

    @property
    def flash_bytes(self) -> int | None:
        return sum(estimate.flash_bytes for estimate in self._estimates) if self._estimates else None

    def to_json(self) -> dict[str, Any]:
        fields = self._manifest.model_dump(mode="json", exclude={"program"})
        return fields | {"cycles": self.cycles, "sram_bytes": self.sram_bytes, "flash_bytes": self.flash_bytes}

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        count, steps = len(self.partitions), self._manifest.program.steps
        on_host = sum(step.partition is None for step in steps)
        yield f"{self.target}: {count} partition{'s' * (count != 1)}, {on_host or 'no'} host operator{'s' * (on_host != 1)}"
        for partition in self.partitions:
            yield f"{next(iter(partition.files.values()), '')}: {sum(partition.operators.values())} operators"
            yield from (f"  in   {describe_port(port)}" for port in partition.inputs)
            yield from (f"  out  {describe_port(port)}" for port in partition.outputs)
        if self.host_ops:
            others = on_host - len(self.host_ops)
            yield f"On the host{f', with {others} more that follow from these' * (others > 0)}:"
            yield from map(describe_host_op, self.host_ops)
        if self._estimates:
            first, milliseconds = self._estimates[0], 1000 * sum(estimate.seconds for estimate in self._estimates)
            yield f"Cycles {self.cycles:,} ({milliseconds:.2f} ms), estimated by Vela for {first.system_config}, {first.memory_mode}"
            yield f"SRAM   {kib(self.sram_bytes or 0)}"
            yield f"Flash  {kib(self.flash_bytes or 0)}"
        if self.sqnr_db:
            yield "Signal to noise against float: " + ", ".join(
                f"{name} {db:.1f} dB" for name, db in self.sqnr_db.items()
            )
        yield from self._manifest.notes
        yield from (f"Warning: {warning}" for warning in self.warnings)

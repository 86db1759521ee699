"""What the rest of tosac asks of a target. Nothing else may go by a target's name."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from tosac.cpu.arena import Scratch
from tosac.ir.lowering import Limits
from tosac.quantize.rules import Precision, QuantRules
from tosac.runtime.bundle import Bundle
from tosac.runtime.executor import Runner
from tosac.targets import ADDED, DESCRIPTIONS, target_class
from tosac.targets.settings import Settings
from tosac_schemas.errors import TosacError, Unsupported
from tosac_schemas.graph import DType, Graph, Op, Value
from tosac_schemas.manifest import Estimate, Partition, Port

RUNTIMES = ("default", "reference", "npu")


class CompilerFault(TosacError):
    """The target's own compiler crashed or gave up, which some layer may have caused."""


class CompilerTimeout(TosacError):
    """The target's own compiler was stopped before it finished."""


class Lowered(NamedTuple):
    graph: Graph
    values: Mapping[Value, Value]  # for each mid tensor, the one that holds it


class Dialect(NamedTuple):
    """The file that holds a lowered graph."""

    kind: str
    read: Callable[[bytes], Graph]
    write: Callable[[Graph], bytes]


class Footprint(NamedTuple):
    arena_bytes: int
    flash_bytes: int
    peak_layer: str
    external_bytes: int = 0  # of RAM, where the SRAM is only the NPU's cache
    resident_bytes: int = 0  # That share of `arena_bytes` which holds the model, and so cannot be lent to others.
    scratch: Scratch | None = None  # if tosac may place it
    stand_in: str = ""  # what the figures were taken from, if the device's own compiler gave none


@dataclass(frozen=True)
class Built:
    """One partition's files by kind, such as "tosa", and what else the manifest should say about it."""

    files: Mapping[str, bytes]
    details: Mapping[str, Any] = field(default_factory=dict)
    footprint: Footprint | None = None
    notes: tuple[str, ...] = ()  # for the user to read


class Found(NamedTuple):
    graph: Graph
    lowered: Lowered
    built: Built


@dataclass(frozen=True)
class OneFile:
    """A split model as one .tflite file."""

    suffix: str
    data: bytes
    graph: Graph  # as it was spliced
    operators: Sequence[str]  # that the resolver needs, but for the C kernels
    arena_bytes: int | None = None
    notes: tuple[str, ...] = ()
    stand_in_bytes: int | None = None  # for an arena whose true size is unknown. Firmware is not sized by it


@dataclass(frozen=True)
class CGlue:
    """The target's share of one partition's C sources."""

    blobs: Mapping[str, bytes]
    defines: Sequence[str] = ()
    declarations: Sequence[str] = ()
    self_test: Sequence[str] = ()
    offsets: Mapping[str, Sequence[int]] = field(default_factory=dict)  # in the arena, of each "input" and "output"
    files: Mapping[str, str] = field(default_factory=dict)  # by suffix


@dataclass(frozen=True)
class DriverGlue:
    """The target's share of a split model's C sources, where that runs from one arena."""

    shared: CGlue
    signature: str  # of the model's invoke, which has the parameters `driver` and `arena`
    preamble: str
    calls: Sequence[str]  # for each partition, C that runs it in the memory at {scratch} and gives a status


class Piece(NamedTuple):
    """What firmware holds of one method: a partition, or the one file of a split model."""

    graph: Graph  # in the target's dialect
    files: Mapping[str, bytes]
    estimate: Estimate | None = None


@dataclass(frozen=True)
class Pool:
    """The constants of several pieces as one block."""

    data: bytes
    blobs: Sequence[Mapping[str, bytes]]  # for each piece, in place of its C glue's. Some are the end of `data`
    files: Sequence[Mapping[str, bytes]]  # for each piece, further files by kind
    bytes_apart: int  # that the pieces took before
    bytes_together: int


class Target(abc.ABC):
    dialect: ClassVar[Dialect]
    device: ClassVar[str] = "NPU"  # what a report says that the partitions run on
    backend_id: ClassVar[str | None] = None  # in ExecuTorch's runtime
    computes_floats = False
    float_types = frozenset[DType]()  # beside float32
    activation_types: tuple[DType, ...] = ()
    weight_types: tuple[DType, ...] = ()
    rules = QuantRules()
    limits: Limits | None = None
    has_tables = True  # a chain of element-wise functions costs no more than one of them
    weights_in_sram = False
    how_to_leave_weights_in_flash = ""  # if they are in SRAM
    compresses_weights = False  # so that small integers take less flash
    skips_zero_weights = False  # if two in every four are
    multiplies_tables = False  # A lookup and a matrix product can read one constant.
    can_fetch_constants = False
    has_one_arena = False  # A split model's partitions and C operators run from an arena that tosac plans.

    def __init_subclass__(cls, names: Mapping[str, str] | None = None) -> None:
        """`names` makes it a target that users can ask for. Each is in lower case, and has a description."""
        ADDED.add(names or (), cls)
        DESCRIPTIONS.update(names or {})

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, settings

    @abc.abstractmethod
    def lower(self, graph: Graph) -> Lowered:
        """To the target's own operators. Raises `Unsupported`."""

    @classmethod
    @abc.abstractmethod
    def runner(cls, partition: Partition, files: Mapping[str, bytes], runtime: str) -> Runner:
        """`files` are by kind. The "reference" runtime is an outside one, and the default may be tosac's own."""

    def build(self, graph: Graph, flags: Sequence[str] = ()) -> Built:
        """Serializes a lowered graph. A target with a compiler of its own runs it here, if the settings say so."""
        return Built({self.dialect.kind: self.dialect.write(graph)})

    def search(self, plain: Graph, rewritten: Graph, lowered: Lowered, sram_budget: int | None) -> Found:
        """Builds the best form of a partition that it can find. `lowered` is that of `rewritten`."""
        return Found(rewritten, lowered, self.build(lowered.graph))

    def with_fixed_schedules(self) -> Sequence[Target]:
        """The same target, in each way that it can build with no search. Methods then lay out their weights alike."""
        return []

    def with_weights_in_sram(self) -> Target | None:
        """The same target in such a memory mode, if there is one and the user has not named another."""
        return None

    def one_file(
        self, joined: Graph, ports: Sequence[Port], builts: Sequence[Built], budget: int | None
    ) -> OneFile | None:
        """For a split model, if the target has such a form and it is wanted. `budget` is for its arena."""
        return None

    def pool(self, pieces: Sequence[Piece]) -> Pool | None:
        """For several methods, if the target's formats let them share constants."""
        return None

    def rewrite(self, graph: Graph) -> Graph:
        """Exact rewrites of a quantized partition that make it cheaper on this target."""
        return graph

    def simulator(self, graph: Graph, many_runs: bool) -> Runner | None:
        """Of a lowered graph, if that is faster than reading its file back. For `many_runs` it may spend memory."""
        return None

    def lower_on_trial(self, graph: Graph) -> Lowered:
        """As much of `lower` as can fail. It reads no weights."""
        return self.lower(graph)

    def wary_of(self, nodes: frozenset[str], candidates: frozenset[str]) -> Target:
        """With its plainest lowering for source nodes that its compiler got wrong, and without those candidates."""
        return self

    def trial(self, op: Op, precision: Precision | None = None) -> Unsupported | None:
        """Why `op` cannot be lowered: as it is or, given a precision, once it is quantized."""
        op = op if precision is None else self.rules.as_if_quantized(op, precision)
        variables = dict.fromkeys(value for value in op.inputs if not value.is_constant)
        try:
            self.lower_on_trial(Graph(tuple(variables), (op,), op.outputs))
        except Unsupported as reason:
            return reason
        return None

    @classmethod
    def c_glue(cls, name: str, partition: Partition, files: Mapping[str, bytes]) -> CGlue:
        raise TosacError("C sources need Vela's output or a .tflite file. Choose an Ethos-U or TFLite target.")

    @classmethod
    def driver_glue(cls, name: str, partitions: Mapping[str, Partition], arena_bytes: int) -> DriverGlue:
        """For a target that `has_one_arena`. The partitions are by the names of their sources."""
        raise NotImplementedError


def runners(bundle: Bundle, runtime: str) -> Callable[[int], Runner]:
    """By the partition's number."""
    manifest, target = bundle.manifest, target_class(bundle.manifest.target)
    if runtime not in RUNTIMES:
        raise TosacError(f"There is no runtime {runtime!r}. Use one of: {', '.join(RUNTIMES)}.")
    if runtime == "npu" and not manifest.has_command_streams:
        raise TosacError(
            f"This {manifest.target} bundle has no command stream to run. "
            "Only a model that Vela compiled for an Ethos-U has one."
        )
    if any(target.dialect.kind not in partition.files for partition in manifest.partitions):
        raise TosacError(f"A partition of this {manifest.target} bundle has no file that can run on the host.")
    return lambda index: target.runner(manifest.partitions[index], bundle.files_of(index), runtime)

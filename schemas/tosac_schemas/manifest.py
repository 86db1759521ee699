"""A bundle's manifest.json. Keys may be added within a format version; none is removed or changes its meaning."""

import json
import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from tosac_schemas.errors import TosacError
from tosac_schemas.graph import DType

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
# A save replaces only the files that a sound manifest lists.
_AGAIN = "Compile the model again, into an empty folder."
_ONLY_IN_THE_WHOLE: dict[str, Any] = {
    "methods": {},
    "firmware": None,
    "choices": None,
    "options": {},
    "hashes": {},
    "account": (),
}
Resize = Literal["stretch", "letterbox", "letterbox-top-left"]
ChannelOrder = Literal["rgb", "bgr"]
_Scale = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _ManifestEntry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")


class Port(_ManifestEntry):
    """The stored tensor is `pytorch_tensor.permute(dim_order)`, and real = (stored - zero_point) * scale."""

    name: str
    shape: tuple[NonNegativeInt, ...]
    dtype: DType
    scale: _Scale | None
    zero_point: int | None
    dim_order: tuple[int, ...]
    state: str | None = None  # the output with this mark is the next call's input with this mark
    # In place of `scale` and `zero_point`, one of each for every index along this axis of the stored shape.
    scales: tuple[_Scale, ...] | None = None
    zero_points: tuple[Annotated[int, Field(gt=-(1 << 31), lt=1 << 31)], ...] | None = None
    axis: NonNegativeInt | None = None
    # The least and the greatest value that an integer input may hold. The partition must not run on any other.
    valid_range: tuple[int, int] | None = None
    rounds_away: bool = False  # A real halfway between two levels goes away from zero, and not to the even one.

    @property
    def is_quantized(self) -> bool:
        return self.scale is not None or self.scales is not None

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.numpy.itemsize

    @model_validator(mode="after")
    def _is_consistent(self) -> "Port":
        if sorted(self.dim_order) != list(range(len(self.shape))):
            raise ValueError(f"dim_order {self.dim_order} does not permute {len(self.shape)} axes")
        if self.dtype is DType.OPAQUE or (self.scale is None) != (self.zero_point is None):
            raise ValueError("dtype, scale and zero_point do not fit together")
        if self.zero_point is not None and not (self.dtype.is_integer and abs(self.zero_point) < 1 << 16):
            raise ValueError(f"{self.dtype} cannot have the zero point {self.zero_point}")
        if (self.scales, self.zero_points, self.axis) != (None, None, None):
            count = dict(enumerate(self.shape)).get(-1 if self.axis is None else self.axis)
            has_each = len(self.scales or ()) == len(self.zero_points or ()) == count
            if not has_each or self.scale is not None or not self.dtype.is_integer:
                raise ValueError("scales, zero_points and axis do not fit the port")
        return self


class LayerEstimate(_ManifestEntry):
    name: str
    op: str
    node: str
    module: str
    cycles: int
    sram_bytes: int
    macs: int
    weight_bytes: int = 0  # before compression
    source: str = ""
    form: str = ""  # such as "3x3, 16 to 32 channels"
    advice: str = ""


class Estimate(_ManifestEntry):
    """Vela's figures for one partition. They are estimates, not measurements."""

    cycles: int
    seconds: float
    macs: int
    sram_bytes: int
    flash_bytes: int
    fast_scratch_bytes: int
    system_config: str
    memory_mode: str
    layers: tuple[LayerEstimate, ...]
    accelerator: str = ""
    axi_ports: tuple[int, int, int] | None = None  # that reach the constants, the arena and the fast memory
    weights_in_flash: bool = False  # in any memory mode, because the board's SRAM port reaches its flash too

    @property
    def needs_weights_in_sram(self) -> bool:
        """And the command stream too."""
        return self.axi_ports == (0, 0, 0) and not self.weights_in_flash


class CpuOperator(_ManifestEntry):
    """One call in the source, with those that were fused into it."""

    op: str
    node: str
    module: str = ""
    source: str = ""
    cycles: NonNegativeInt | None  # None for a function that the firmware supplies
    file_op: str = ""  # what a model file calls it


class CpuEstimate(_ManifestEntry):
    """The CPU's share of one call, in tosac's own C. An instruction counts as one cycle."""

    core: str
    clock_mhz: _Scale
    operators: tuple[CpuOperator, ...] = ()
    other_cycles: NonNegativeInt = 0  # for copies, the state, checks of indices and calls of the driver
    runs_the_partitions: bool = False  # as there is no NPU
    # Before and after the call, and so no part of it:
    port_cycles: NonNegativeInt | None = None  # for tosac_quantize and tosac_dequantize
    camera_cycles: NonNegativeInt | None = None  # for writing a frame to each image
    camera_frame: str = ""  # such as "320x240 RGB565"
    image_port_cycles: NonNegativeInt | None = None  # that share of `port_cycles` which a frame takes the place of

    @property
    def known_cycles(self) -> int:
        return self.other_cycles + sum(each.cycles or 0 for each in self.operators)

    def seconds_of(self, cycles: int) -> float:
        return cycles / (1e6 * self.clock_mhz)


class Candidate(_ManifestEntry):
    """One form of a partition with one set of flags, as Vela judged it."""

    name: str
    cycles: int
    sram_bytes: int
    chosen: bool


class Partition(_ManifestEntry):
    files: dict[str, str]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    operators: dict[str, PositiveInt] = {}
    estimate: Estimate | None = None
    vela_flags: tuple[str, ...] = ()  # that tosac chose
    candidates: tuple[Candidate, ...] = ()
    arena_bytes: int | None = None  # TFLite Micro's
    # For a part of a quantized .tflite file, whose reference kernels have its arithmetic.
    kernels: Literal["micro", "litert"] | None = None
    on_cpu: bool = False  # In firmware it is C, so it has no command stream.


class Memory(_ManifestEntry):
    """What the whole model needs on the device. `sram_bytes` is the sum of the next three."""

    sram_bytes: NonNegativeInt
    arena_bytes: NonNegativeInt  # the largest partition's scratch, with its ports
    state_bytes: NonNegativeInt
    host_bytes: NonNegativeInt
    external_bytes: NonNegativeInt  # of RAM, where the SRAM is only the NPU's cache
    flash_bytes: NonNegativeInt
    peak_layer: str
    resident_bytes: NonNegativeInt = 0  # that share of `arena_bytes` which is a copy of the model itself
    code_bytes: NonNegativeInt = 0  # that share of `flash_bytes` which is an estimate of the code, with no NPU
    stand_in: str = ""  # what the figures were taken from, if the device's own compiler gave none


class Budget(_ManifestEntry):
    size: PositiveInt  # in bytes
    is_a_whole_region: bool = False  # of one of tosac's boards, and so not the user's own figure


class Budgets(_ManifestEntry):
    sram: Budget | None = None
    flash: Budget | None = None


class NoiseShares(_ManifestEntry):
    """Each layer's part in the noise of the output that the self-check warns of."""

    output: str
    by_node: dict[str, float]


class Conversion(_ManifestEntry):
    """What NXP's converter has made of the model."""

    version: str | None  # that the Neutron driver must have too. None if the file does not say
    npu_graphs: NonNegativeInt
    cpu_operators: dict[str, PositiveInt] = {}  # all others in the converted file, by their kind in TFLite


class HostOp(_ManifestEntry):
    """A node that stays on the CPU for a reason of its own."""

    op: str
    reason: str
    advice: str = ""
    source: str = ""
    module: str = ""
    node: str = ""
    file_op: str = ""  # what a model file calls it


class Step(_ManifestEntry):
    """Runs a partition or an ATen call. Inputs and outputs are numbers of slots."""

    inputs: tuple[NonNegativeInt, ...]
    outputs: tuple[NonNegativeInt, ...]
    partition: NonNegativeInt | None = None
    call: dict[str, Any] | None = None


class State(_ManifestEntry):
    """`input` is the slot that holds the state, and `output` indexes the program's outputs."""

    name: str
    input: NonNegativeInt
    output: NonNegativeInt
    initial: str  # a key of the constants


class FileGrid(_ManifestEntry):
    """How a quantized model file stores an input or an output: real = (stored - zero_point) * scale."""

    dtype: Literal["int8", "uint8", "int16"]
    scale: _Scale
    zero_point: Annotated[int, Field(gt=-(1 << 16), lt=1 << 16)]


class Program(_ManifestEntry):
    """The whole model. Its flattened inputs fill the first slots."""

    signature: dict[str, Any]
    steps: tuple[Step, ...]
    outputs: tuple[NonNegativeInt, ...]
    output_dtypes: tuple[str, ...]
    output_structure: dict[str, Any]
    states: tuple[State, ...] = ()
    constants: str | None = None  # the file that holds the CPU's tensors
    mean: tuple[float, ...] | None = None  # the original model takes (pixels / 255 - mean) / std
    std: tuple[float, ...] | None = None
    resize: Resize | None = None  # how an image gets the input's size. None stretches it
    letterbox_fill: Annotated[int, Field(ge=0, le=255)] | None = None  # the grey of the bars. None is 114
    channel_order: ChannelOrder | None = None  # in which the model takes an image's colours. None is RGB
    pixel_input: bool = False  # this program takes the pixels
    channels_last: bool = False  # with `pixel_input`, whether the original model takes its image in their order too
    sample_rate: PositiveInt | None = None  # of the recordings that it was calibrated on
    hop: PositiveInt | None = None  # the steps from one frame of a recording or a table to the next
    columns: tuple[str, ...] = ()  # of the tables that it was calibrated on
    finite_inputs: tuple[str, ...] = ()  # Those that are no mask, and so may not hold minus infinity.
    mask_inputs: tuple[str, ...] = ()  # Those that a softmax reads in integers. They must hide a whole row evenly.
    input_grids: dict[str, FileGrid] = {}  # by name, where a call may pass the model file's integers for the reals
    byte_grids: dict[str, FileGrid] = {}  # by name, where a uint8 input is a model file's own, and stands for reals
    output_grids: dict[int, FileGrid] = {}  # by place, for what such a call returns
    output_limits: dict[int, float] = {}  # by place, where a state is clamped between this and its negative


class Method(_ManifestEntry):
    """One of several entry points. States of one name, in any of their programs, are one state."""

    partitions: tuple[NonNegativeInt, ...]  # Its program numbers them by their places in this list.
    program: Program
    files: tuple[str, ...]
    host_ops: tuple[HostOp, ...] = ()
    memory: Memory | None = None  # as if it were the only method
    cpu: CpuEstimate | None = None
    conversion: Conversion | None = None
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    sqnr_db: dict[str, float] = {}
    noise_shares: NoiseShares | None = None


class FirmwareInput(_ManifestEntry):
    port: Port
    slot: NonNegativeInt  # in the program
    initial: str | None = None  # Of a state that the caller passes: its bytes after a reset, in zlib and then base64.


class FirmwareMethod(_ManifestEntry):
    """The ports of its invoke function. The outputs are the program's, and then each counted one's number of rows."""

    inputs: tuple[FirmwareInput, ...]
    outputs: tuple[Port, ...]
    counted: tuple[NonNegativeInt, ...] = ()  # the outputs that have no fixed number of rows
    inexact: tuple[NonNegativeInt, ...] = ()  # the outputs that the CPU's float arithmetic leads to
    users_operators: tuple[str, ...] = ()  # the C functions that the firmware must supply

    def fits(self, program: Program) -> bool:
        slots = len(program.signature.get("tensors") or ()) + len(program.states)
        return (
            all(each.slot < slots for each in self.inputs)
            and len(self.outputs) == len(program.outputs) + len(self.counted)
            and max(self.counted, default=-1) < len(program.outputs)
            and max(self.inexact, default=-1) < len(self.outputs)
        )


class FirmwareConstant(_ManifestEntry):
    name: str
    size: NonNegativeInt
    crc32: NonNegativeInt


class Firmware(_ManifestEntry):
    """What `tosac validate` must know of the C sources. Methods and constants are in those sources' order."""

    name: str  # that begins their identifiers
    protocol: int
    identity: str
    constants: tuple[FirmwareConstant, ...]
    methods: dict[str, FirmwareMethod]  # A model's only entry point has the empty name.

    def fits(self, programs: dict[str, Program]) -> bool:
        return self.methods.keys() == programs.keys() and all(self.methods[k].fits(programs[k]) for k in programs)


class Checksum(_ManifestEntry):
    size: NonNegativeInt
    sha256: str


class Manifest(_ManifestEntry):
    format_version: int = 1
    target: str
    board: str | None = None
    partitions: tuple[Partition, ...]
    host_ops: tuple[HostOp, ...]
    memory: Memory | None = None
    budgets: Budgets | None = None  # None if they were not recorded
    cpu: CpuEstimate | None = None  # With methods, each has its own.
    conversion: Conversion | None = None  # likewise
    program: Program
    files: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    sqnr_db: dict[str, float] = {}  # of each output against the float model, on some calibration samples
    noise_shares: NoiseShares | None = None
    versions: dict[str, str] = {}  # of tosac, torch and, if it ran, vela. The first bundles have none.
    checksums: dict[str, Checksum] = {}
    # What `choices=` repeats. Only that reads them, so a later release may give them another form.
    choices: dict[str, Any] | None = None
    options: dict[str, Any] = {}
    hashes: dict[str, Any] = {}  # of the models by method, and of the calibration data
    account: tuple[str, ...] = ()  # those of the notes that tell of the search
    firmware: Firmware | None = None  # with C sources that need no interpreter
    methods: dict[str, Method] = {}  # If there are any, `program` is empty, and the other keys cover them all.

    def of_method(self, name: str) -> "Manifest":
        method = self.methods[name]
        own = dict(method) | {"partitions": tuple(self.partitions[index] for index in method.partitions)}
        checksums = {file: checksum for file, checksum in self.checksums.items() if file in method.files}
        return Manifest.model_validate(dict(self) | own | {"checksums": checksums} | _ONLY_IN_THE_WHOLE)

    @property
    def has_command_streams(self) -> bool:
        """One for each partition that the CPU does not run."""
        on_the_npu = [partition for partition in self.partitions if not partition.on_cpu]
        return bool(on_the_npu) and all("ethos_u" in partition.files for partition in on_the_npu)

    @model_validator(mode="after")
    def _is_wired(self) -> "Manifest":
        program = self.program
        filled = {*range(len(program.signature.get("tensors") or ())), *(state.input for state in program.states)}
        for step in program.steps:
            if (step.partition is None) == (step.call is None) or not filled.issuperset(step.inputs):
                raise ValueError("a step runs nothing, or reads a slot that is not filled")
            if step.partition is not None:
                ports = [(len(each.inputs), len(each.outputs)) for each in self.partitions[step.partition :][:1]]
                if ports != [(len(step.inputs), len(step.outputs))]:
                    raise ValueError(f"a step does not fit partition {step.partition}")
            filled.update(step.outputs)
        count = len(program.outputs)
        if not filled.issuperset(program.outputs) or len(program.output_dtypes) != count:
            raise ValueError("an output is never computed")
        if any(state.output >= count for state in program.states):
            raise ValueError("a state is never written")
        named = {name for partition in self.partitions for name in partition.files.values()} | {program.constants}
        if missing := named - {*self.files, None}:
            raise ValueError(f"{min(map(str, missing))} is not among the files")
        for name, method in self.methods.items():
            if max(method.partitions, default=-1) >= len(self.partitions) or not {*method.files} <= {*self.files}:
                raise ValueError(f"the method {name} has a partition or a file that the bundle lacks")
            self.of_method(name)
        programs = {name: method.program for name, method in self.methods.items()} or {"": program}
        if self.firmware and not self.firmware.fits(programs):
            raise ValueError("the firmware has other methods or ports than the bundle")
        return self

    def to_bytes(self) -> bytes:
        return (json.dumps(self.model_dump(mode="json"), indent=1) + "\n").encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Manifest":
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise TosacError(f"{MANIFEST} is not valid JSON: {error}. {_AGAIN}") from None
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if not isinstance(version, int) or version < 1:
            raise TosacError(f"{MANIFEST} has no format_version, so this is not a tosac bundle.")
        if version > FORMAT_VERSION:
            raise TosacError(
                f"The bundle has format version {version}, and this tosac reads up to {FORMAT_VERSION}. Upgrade tosac."
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "its program"
            raise TosacError(f"{MANIFEST} is damaged at {place}: {first['msg']}. {_AGAIN}") from None
        except TypeError as error:
            raise TosacError(f"{MANIFEST} is damaged: {error}. {_AGAIN}") from None

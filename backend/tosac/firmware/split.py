"""A split model's C sources, which offer what a whole model's do."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from tosac.compiler.device import OnDevice
from tosac.compiler.joining import Joined
from tosac.cpu.arena import COPY, Arena, size_of
from tosac.cpu.schedule import RESHAPE
from tosac.firmware import spelling
from tosac.firmware.functions import Externs, Kernels, starts_from_its_operand
from tosac.firmware.sections import attributes_macro
from tosac.firmware.synthetic import SelfTest
from tosac.firmware.units import Common, Unit
from tosac.runtime.bundle import Bundle
from tosac.runtime.ports import encode
from tosac.targets import target_class
from tosac.targets.base import CGlue, DriverGlue
from tosac.targets.micro_glue import micro_glue
from tosac_schemas.graph import Array, Op, Value


def split_unit(
    name: str,
    bundle: Bundle,
    device: OnDevice,
    starts: Mapping[int, Tensor],
    test: SelfTest | None,
    common: Common | None,
) -> Unit:
    """`starts` are the states' first values, by slot."""
    joined = device.joined
    sides = {"input": joined.inputs, "output": joined.outputs}
    initial = {slot: encode(tensor, joined.inputs[slot]) for slot, tensor in starts.items()}
    probe = None
    if test:
        inputs = [encode(test.inputs[slot], port) for slot, port in enumerate(joined.inputs)]
        probe = inputs, joined.stored(test.results)
    if device.arena:
        glue = _in_one_arena(name, bundle, joined, device.arena, initial, common)
        return Unit(name, sides, glue, None, initial, probe)
    assert device.file
    arena = (
        f"#define {name.upper()}_ARENA_BYTES {device.file.arena_bytes} /* measured on a PC, with reference kernels */"
    )
    defines = [arena] if device.file.arena_bytes else []
    glue = CGlue({"tflite": device.file.data}, defines, files={"_micro.h": micro_glue(name, None)})
    return Unit(name, sides, glue, joined.state_places, initial, probe)


def _in_one_arena(
    name: str, bundle: Bundle, joined: Joined, arena: Arena, start: Mapping[int, Array], common: Common | None
) -> CGlue:
    manifest, graph, externs = bundle.manifest, arena.graph, Externs(name, joined.graph)
    partitions = {f"{name}_partition{index}": partition for index, partition in enumerate(manifest.partitions)}
    driver = target_class(manifest.target).driver_glue(name, partitions, arena.nbytes)
    entering, spares = list(graph.inputs[: len(joined.inputs)]), graph.inputs[len(joined.inputs) :]
    for state, spare in zip((state for state in joined.states if state.is_returned), spares, strict=True):
        entering[state.input] = spare
    offsets = {"input": [arena.offsets[v] for v in entering], "output": [arena.offsets[v] for v in graph.outputs]}
    initial = {graph.inputs[state.input]: start[state.input] for state in joined.states}
    shared = {side: [f"AT({offset})" for offset in each] for side, each in offsets.items()} if common else {}
    invoke = "\n".join(_Invoke(name, arena, driver, externs, common).lines(initial, shared))
    declarations = [*driver.shared.declarations, *externs.declarations()]
    return replace(driver.shared, declarations=declarations, offsets=offsets, files={"_invoke.c": invoke})


class _Invoke:
    def __init__(self, name: str, arena: Arena, driver: DriverGlue, externs: Externs, common: Common | None) -> None:
        self.name, self.arena, self.driver = name, arena, driver
        self.owners = [name, common.model] if common else [name]
        self.kernels, elsewhere = Kernels("run_", arena.graph.ops, externs), dict(common.tables if common else {})
        self.tables = {key: value for value in arena.graph.constants() if (key := contents_of(value)) not in elsewhere}
        self.table_names = {contents: f"table{number}" for number, contents in enumerate(self.tables)} | elsewhere

    def lines(self, initial: dict[Value, Array], ports: Mapping[str, Sequence[str]]) -> Iterator[str]:
        """A method's states lie outside the arena, and it gives the addresses of its `ports` to have them copied."""
        name, placement = self.name, f"{self.name.upper()}_CPU_DATA_ATTRIBUTES"
        yield f'#include "{name}_data.h"\n\n#include "tosac_cpu.h"\n{self.driver.preamble}'
        yield "/* Define this to put the CPU's constants in a section of their own. */"
        yield from attributes_macro("CPU_DATA_ATTRIBUTES", self.owners)
        yield from (
            "static " + spelling.table(f"{self.table_names[key]}[] {placement}", v) for key, v in self.tables.items()
        )
        starts = {value: array.tobytes() for value, array in initial.items()}
        varied = [value for value, data in starts.items() if len(set(data)) > 1]
        yield from (spelling.array(f"static const uint8_t initial{n}[]", starts[v]) for n, v in enumerate(varied))
        yield from ("", *self.kernels.definitions())
        if not ports:
            yield "static uint8_t *home; /* of the state, once a stream has begun */\n"
            yield f"void {name}_reset(void)\n{{\n    home = NULL;\n}}\n"
        yield "#define AT(offset) ((void *)(arena + (offset)))"
        yield "#define RUN(call) if (status == 0) status = (call)\n"
        yield f"{self.driver.signature}\n{{\n    int status = 0;\n    (void)driver;"
        yield from (f"    void *const {side}s[] = {{{', '.join([*each, 'NULL'])}}};" for side, each in ports.items())
        if ports:
            yield f"    {name}_load_state(inputs);"
        if initial:
            yield "    if (home && home != arena) {\n        return TOSAC_OTHER_ARENA;\n    }\n    if (!home) {"
            for value, data in starts.items():
                fill = f"memcpy({{}}, initial{varied.index(value)}" if value in varied else f"memset({{}}, {data[0]}"
                yield f"        {fill.format(self._address(value))}, {len(data)});"
            yield "    }"
        yield from (f"    {statement};" for op in self.arena.graph.ops for statement in self._statements(op))
        if ports:
            yield f"    if (status == 0) {{\n        {name}_keep_state(outputs);\n    }}"
        else:
            yield "    home = status == 0 ? arena : NULL; /* After an error the state may be half written. */"
        yield "    return status;\n}"

    def _address(self, value: Value) -> str:
        return self.table_names[contents_of(value)] if value.is_constant else f"AT({self.arena.offsets[value]})"

    def _statements(self, op: Op) -> Iterator[str]:
        inputs, outputs = (list(map(self._address, side)) for side in (op.inputs, op.outputs))
        copies = op.kind in (COPY, RESHAPE) or starts_from_its_operand(op)
        if copies and (source := inputs.pop(0)) != outputs[0]:
            yield f"memmove({outputs[0]}, {source}, {size_of(op.outputs[0])})"
        if "partition" in op.attrs:
            yield f"RUN({self.driver.calls[op.attrs['partition']].format(scratch=outputs[-1])})"
        elif op.kind not in (COPY, RESHAPE):
            yield f"RUN({self.kernels.name_of(op)}({', '.join((*inputs, *outputs))}))"


def contents_of(constant: Value) -> tuple[str, bytes]:
    return constant.dtype, constant.data.tobytes()

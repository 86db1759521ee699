"""The sources that describe a partition or a whole model: its ports, its state, its data and its self-test."""

import functools
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tosac.cpu.formulas import literal
from tosac.firmware import spelling
from tosac.firmware.sections import attributes_macro
from tosac.ir.structure import unique
from tosac.runtime.streams import Probe
from tosac.targets.base import CGlue
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array, DType
from tosac_schemas.manifest import Port

PORT_HEADER = "tosac_port.h"
_DTYPES = (DType.BOOL, DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT64, DType.FP32)
_MAX_RANK = 8


@dataclass(frozen=True)
class Common:
    """What a method finds in the sources of the model that it belongs to."""

    model: str
    weights: bytes
    tables: Mapping[tuple[str, bytes], str]  # their C names, by their type and contents
    states: Sequence[str]

    def offset_of(self, blob: bytes) -> int | None:
        return len(self.weights) - len(blob) if blob and self.weights.endswith(blob) else None


@dataclass(frozen=True)
class Unit:
    name: str
    sides: Mapping[str, Sequence[Port]]  # "input" and "output"
    glue: CGlue
    states: Sequence[tuple[int, int]] | None  # an input, and the output that feeds it. None if the glue keeps them
    initial: Mapping[int, Array]  # by its input, each state's first value
    test: Probe | None
    enclosing: Sequence[str] = ()  # the names of the method and the model that it is part of
    needs_sram: bool = False  # for its constants
    common: Common | None = None
    has_shared_states: bool = False  # It is a whole method, and its ports that are marked as states are `common`'s.

    @property
    def own_blobs(self) -> dict[str, bytes]:
        blobs = self.glue.blobs.items()
        return {blob: data for blob, data in blobs if not self.common or self.common.offset_of(data) is None}

    @functools.cached_property
    def files(self) -> dict[str, str]:
        texts = {"_data.h": _header(self), "_data.c": _data(self)}
        if self.test:
            texts["_selftest.c"] = _self_test(self, self.test)
        by_suffix = {suffix: "\n".join(lines) for suffix, lines in texts.items()} | dict(self.glue.files)
        return {self.name + suffix: text for suffix, text in by_suffix.items()}


def check_ports(ports: Sequence[Port]) -> None:
    for port in ports:
        if port.dtype not in _DTYPES or len(port.shape) > _MAX_RANK:
            raise TosacError(f"The C sources cannot describe {port.name}, which is {port.dtype}{list(port.shape)}.")


def _header(unit: Unit) -> Iterator[str]:
    name, upper = unit.name, unit.name.upper()
    yield f'#ifndef {upper}_DATA_H\n#define {upper}_DATA_H\n\n#include "{PORT_HEADER}"\n'
    if unit.common:
        yield f'#include "{unit.common.model}_shared.h"\n'
    if any(port.scales for ports in unit.sides.values() for port in ports):
        yield f'#ifndef TOSAC_HAS_CHANNELS\n#error "This model needs the {PORT_HEADER} that came with it."\n#endif\n'
    yield '#ifdef __cplusplus\nextern "C" {\n#endif\n'
    yield from unit.glue.defines
    for blob, data in unit.glue.blobs.items():
        yield f"#define {upper}_{blob.upper()}_BYTES {len(data)}"
        if unit.common and (offset := unit.common.offset_of(data)) is not None:
            yield f"#define {name}_{blob} ({unit.common.model}_weights + {offset})"
        else:
            yield f"extern const uint8_t {name}_{blob}[];"
    for side, ports in unit.sides.items():
        yield f"\n#define {upper}_NUM_{side.upper()}S {len(ports)}"
        for index, label in enumerate(unique(spelling.word(port.name) for port in ports)):
            yield f"#define {upper}_{side.upper()}_{label.upper()} {index}"
        yield f"extern const tosac_port {name}_{side}s[];"
    yield f"\n/* Starts a new stream, if the model has state. */\nvoid {name}_reset(void);"
    if unit.states is not None or unit.has_shared_states:
        yield "/* For calling the model yourself. These take one pointer for each port. */"
        yield f"void {name}_load_state(void *const inputs[]);\nvoid {name}_keep_state(void *const outputs[]);"
        yield "/* Call it once the state is loaded. On TOSAC_BAD_VALUE, for a bad index, do not run the model. */"
        yield f"int {name}_check_inputs(void *const inputs[]);"
    yield f"""
/* Synthetic input for each port, and what the model must make of them after a reset. */
extern const void *const {name}_test_inputs[];
extern const void *const {name}_test_outputs[];
"""
    yield from unit.glue.declarations
    yield "#ifdef __cplusplus\n}\n#endif\n\n#endif"


def _data(unit: Unit) -> Iterator[str]:
    name = unit.name
    yield f'#include "{name}_data.h"\n\n#include <string.h>\n'
    if unit.own_blobs:
        yield "/* Define this to put the model in a section that the NPU can read. */"
        yield from attributes_macro("DATA_ATTRIBUTES", (name, *unit.enclosing), unit.needs_sram)
    for side, ports in unit.sides.items():
        offsets = unit.glue.offsets.get(side, [-1] * len(ports))
        labels = [f"{side}{index}" for index in range(len(ports))]
        yield from (_channels(port, label) for port, label in zip(ports, labels, strict=True) if port.scales)
        yield f"\nconst tosac_port {name}_{side}s[] = {{"
        yield from map(_port, ports, labels, offsets) if ports else ["    {0}"]
        yield "};"
    if unit.common and unit.has_shared_states:
        yield from _shared_state(unit, unit.common)
    elif unit.states is not None:
        yield from _state(unit, unit.states)
    if unit.states is not None or unit.has_shared_states:
        yield from _check_inputs(unit)
    for blob, data in unit.own_blobs.items():
        yield spelling.array(f"const uint8_t {name}_{blob}[] {name.upper()}_DATA_ATTRIBUTES", data)


def _check_inputs(unit: Unit) -> Iterator[str]:
    yield f"int {unit.name}_check_inputs(void *const inputs[])\n{{\n    (void)inputs;"
    for index, port in enumerate(unit.sides["input"]):
        if port.valid_range:
            least, greatest = (literal(end, DType.INT64) for end in port.valid_range)
            check = f"tosac_check_range(&{unit.name}_inputs[{index}], inputs[{index}], {least}, {greatest})"
            yield f"    if ({check} != 0) {{\n        return TOSAC_BAD_VALUE;\n    }}"
    yield "    return 0;\n}\n"


def _state(unit: Unit, states: Sequence[tuple[int, int]]) -> Iterator[str]:
    name = unit.name
    yield "\nstatic int has_run;"
    for first, _ in states:
        yield f"static uint8_t state{first}[{unit.initial[first].nbytes}];"
        yield spelling.array(f"static const uint8_t initial{first}[]", unit.initial[first].tobytes())
    yield f"\nvoid {name}_reset(void)\n{{\n    has_run = 0;\n}}"
    yield f"\nvoid {name}_load_state(void *const inputs[])\n{{\n    (void)inputs;"
    yield from (f"    memcpy(inputs[{i}], has_run ? state{i} : initial{i}, sizeof state{i});" for i, _ in states)
    yield f"}}\n\nvoid {name}_keep_state(void *const outputs[])\n{{\n    (void)outputs;"
    yield from (f"    memcpy(state{i}, outputs[{second}], sizeof state{i});" for i, second in states)
    yield "    has_run = 1;\n}\n"


def _shared_state(unit: Unit, common: Common) -> Iterator[str]:
    name, loads = unit.name, list[str]()

    def marked(side: str) -> Iterator[tuple[int, str]]:
        for index, port in enumerate(unit.sides[side]):
            if port.state:
                state = f"&{common.model}_states[{common.states.index(port.state)}]"
                yield index, f"{state}, &{name}_{side}s[{index}], {side}s[{index}]"

    for index, arguments in marked("input"):
        initial = unit.initial[index].tobytes()
        if is_varied := len(set(initial)) > 1:
            yield spelling.array(f"static const uint8_t initial{index}[]", initial)
        loads.append(
            f"    tosac_load_state({arguments}, {f'initial{index}, 0' if is_varied else f'NULL, {initial[0]}'});"
        )
    keeps = [f"    tosac_keep_state({arguments});" for _, arguments in marked("output")]
    yield f"\nvoid {name}_reset(void)\n{{\n    {common.model}_reset();\n}}"
    yield from (f"\nvoid {name}_load_state(void *const inputs[])\n{{\n    (void)inputs;", *loads, "}")
    yield from (f"\nvoid {name}_keep_state(void *const outputs[])\n{{\n    (void)outputs;", *keeps, "}\n")


def _channels(port: Port, label: str) -> str:
    scales = ", ".join(f"{scale:.9e}f" for scale in port.scales or ())
    zero_points = ", ".join(map(str, port.zero_points or ()))
    return (
        f"\nstatic const float {label}_scales[] = {{{textwrap.fill(scales, 100)}}};\n"
        f"static const int32_t {label}_zero_points[] = {{{textwrap.fill(zero_points, 100)}}};\n"
        f"static const struct {{\n    tosac_channels channels;\n    char name[sizeof {spelling.string(port.name)}];\n"
        f"}} {label} = {{{{{port.axis}, {label}_scales, {label}_zero_points}}, {spelling.string(port.name)}}};"
    )


def _port(port: Port, label: str, offset: int) -> str:
    name, scale = (f"{label}.name", 0.0) if port.scales else (spelling.string(port.name), port.scale or 1.0)
    shape, order = ("{" + ", ".join(map(str, sizes or (0,))) + "}" for sizes in (port.shape, port.dim_order))
    return (
        f"    {{.name = {name}, .dtype = TOSAC_{port.dtype.upper()},\n"
        f"     .rank = {len(port.shape)}, .shape = {shape}, .dim_order = {order},\n"
        f"     .scale = {scale:.9e}f, .zero_point = {port.zero_point or 0},\n"
        f"     .count = {math.prod(port.shape)}, .bytes = {port.nbytes}, .offset = {offset},"
        f" .is_state = {int(bool(port.state))}}},"
    )


def _self_test(unit: Unit, test: Probe) -> Iterator[str]:
    """In a file of its own, so that a release build need not spend flash on it."""
    name = unit.name
    yield f'#include "{name}_data.h"\n\n#include <string.h>\n'
    for side, arrays in zip(("input", "output"), test, strict=True):
        for index, array in enumerate(arrays):
            yield spelling.array(f"static const uint8_t {side}{index}[]", array.tobytes())
        listed = ", ".join(f"{side}{index}" for index in range(len(arrays))) or "NULL"
        yield f"const void *const {name}_test_{side}s[] = {{{listed}}};\n"
    yield from unit.glue.self_test

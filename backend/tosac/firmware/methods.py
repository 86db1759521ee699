"""The C sources of several methods: each one's own, and what they share. docs/methods.md describes them."""

import re
from collections.abc import Iterator, Sequence

from tosac.compiler.device import OnDevice
from tosac.compiler.methods.sharing import Shared
from tosac.cpu.formulas import stored_type
from tosac.firmware import spelling
from tosac.firmware.sources import sources_of, with_library
from tosac.firmware.split import contents_of
from tosac.firmware.units import Common, Unit
from tosac.runtime.bundle import Bundle
from tosac_schemas.errors import TosacError, in_method


def c_name(model: str, method: str) -> str:
    return f"{spelling.prefix(model)}_{spelling.word(method)}"


def with_methods_in_c(bundle: Bundle, name: str, shared: Shared) -> Bundle:
    model = spelling.prefix(name)
    tables = {contents_of(value): f"{model}_table{number}" for number, value in enumerate(shared.tables)}
    common = Common(model, shared.pool.data if shared.pool else b"", tables, list(shared.states))
    texts, needed, units = dict[str, str](), [f"{model}_data.c"], list[Unit]()
    for method, build in shared.builds.items():
        device, sample = build.device if isinstance(build.device, OnDevice) else None, build.analysis.samples[:1]
        blobs = {partition: each for (owner, partition), each in shared.blobs.items() if owner == method}
        with in_method(method):
            own = sources_of(
                bundle.of_method(method), c_name(name, method), next(iter(sample), ()), device, common, blobs
            )
            if own.model is None:
                reason = getattr(build.device, "reason", f"{bundle.manifest.target} cannot run its host operators")
                raise TosacError(f"It has no C form as a whole, so it cannot share a state: {reason}.")
        texts, needed, units = texts | own.texts, [*needed, *own.needed], [*units, own.model]
    files = {
        "_shared.h": _shared_header(common, shared),
        "_data.h": _header(model, units),
        "_data.c": _data(common, shared),
    }
    return with_library(
        bundle, model, texts | {model + suffix: "\n".join(lines) for suffix, lines in files.items()}, needed
    )


def _shared_header(common: Common, shared: Shared) -> Iterator[str]:
    model, upper = common.model, common.model.upper()
    yield f'#ifndef {upper}_SHARED_H\n#define {upper}_SHARED_H\n\n#include "tosac_port.h"\n#include "tosac_state.h"\n'
    yield "/* Define these to put the NPU's constants, and the CPU's, in sections of their own. */"
    yield from (
        f"#ifndef {upper}_{each}\n#define {upper}_{each}\n#endif" for each in ("DATA_ATTRIBUTES", "CPU_DATA_ATTRIBUTES")
    )
    yield '\n#ifdef __cplusplus\nextern "C" {\n#endif\n'
    yield f"#define {upper}_WEIGHTS_BYTES {len(common.weights)}\nextern const uint8_t {model}_weights[];"
    yield from (f"extern const {stored_type(v.dtype)} {common.tables[contents_of(v)]}[];" for v in shared.tables)
    yield f"extern tosac_state {model}_states[];"
    yield f"\n/* Starts a new stream, for every method. */\nvoid {model}_reset(void);\n"
    yield "#ifdef __cplusplus\n}\n#endif\n\n#endif"


def _header(model: str, units: Sequence[Unit]) -> Iterator[str]:
    upper = model.upper()
    yield f"#ifndef {upper}_DATA_H\n#define {upper}_DATA_H\n"
    yield from (f'#include "{unit.name}_data.h"' for unit in units)
    yield "\n/* Enough for any one method. No state lies in the arena, so they can take turns in it. */"
    for what in ("ARENA_BYTES", "FAST_MEMORY_BYTES"):
        sizes = [
            int(found[1])
            for unit in units
            for line in unit.glue.defines
            if (found := re.search(rf"_{what} (\d+)", line))
        ]
        yield from [f"#define {upper}_{what} {max(sizes)}"] if sizes else []
    yield "\n#endif"


def _data(common: Common, shared: Shared) -> Iterator[str]:
    model, upper, count = common.model, common.model.upper(), len(shared.states)
    yield f'#include "{model}_shared.h"\n'
    yield from (f"static TOSAC_ALIGNED uint8_t state{n}[{size}];" for n, size in enumerate(shared.states.values()))
    listed = "".join(f"{{state{number}, NULL}}, " for number in range(count))
    yield f"tosac_state {model}_states[] = {{{listed}{{NULL, NULL}}}};"
    yield f"\nvoid {model}_reset(void)\n{{"
    yield from (f"    {model}_states[{number}].form = NULL;" for number in range(count))
    yield "}\n"
    for value in shared.tables:
        yield spelling.table(f"{common.tables[contents_of(value)]}[] {upper}_CPU_DATA_ATTRIBUTES", value)
    yield spelling.array(f"const uint8_t {model}_weights[] {upper}_DATA_ATTRIBUTES", common.weights)

"""The C sources of several methods: each one's own, and what they share. docs/methods.md describes them."""

import re
from collections.abc import Iterator, Sequence

from tosac.compiler.methods.sharing import Shared
from tosac.cpu.formulas import stored_type
from tosac.firmware import spelling
from tosac.firmware.names import c_name, check_identifiers
from tosac.firmware.sections import attributes_macro, needs_sram
from tosac.firmware.sources import Sources, sources_of, with_library
from tosac.firmware.split import contents_of
from tosac.firmware.units import Common, Unit
from tosac.runtime.bundle import Bundle
from tosac_schemas.errors import in_method


def with_methods_in_c(bundle: Bundle, name: str, shared: Shared) -> Bundle:
    model = spelling.prefix(name)
    tables = {contents_of(value): f"{model}_table{number}" for number, value in enumerate(shared.tables)}
    common = Common(model, shared.pool.data if shared.pool else b"", tables, list(shared.states))
    sources: dict[str, Sources] = {}
    for method, build in shared.builds.items():
        blobs = {partition: each for (owner, partition), each in shared.blobs.items() if owner == method}
        with in_method(method):
            sources[method] = sources_of(bundle.of_method(method), c_name(name, method), build, common, blobs)
    check_identifiers({method: own.texts for method, own in sources.items()})
    texts = {
        f"{model}_shared.h": "\n".join(_shared_header(common, shared)),
        f"{model}_data.h": "\n".join(_header(model, [own.model for own in sources.values()])),
        f"{model}_data.c": "\n".join(_data(common, shared, needs_sram(bundle.manifest))),
    }
    needed = [f"{model}_data.c"]
    for own in sources.values():
        texts |= own.texts
        needed += own.needed
        bundle = bundle.with_notes(*own.notes)
    return with_library(bundle, model, texts, needed)


def _shared_header(common: Common, shared: Shared) -> Iterator[str]:
    model, upper = common.model, common.model.upper()
    yield f'#ifndef {upper}_SHARED_H\n#define {upper}_SHARED_H\n\n#include "tosac_port.h"\n#include "tosac_state.h"\n'
    yield '#ifdef __cplusplus\nextern "C" {\n#endif\n'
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


def _data(common: Common, shared: Shared, must_be_in_sram: bool) -> Iterator[str]:
    model, upper, count = common.model, common.model.upper(), len(shared.states)
    yield f'#include "{model}_shared.h"\n'
    yield "/* Define these to put the NPU's constants, and the CPU's, in sections of their own. */"
    yield from attributes_macro("DATA_ATTRIBUTES", [model], must_be_in_sram)
    yield from attributes_macro("CPU_DATA_ATTRIBUTES", [model])
    yield from (f"static TOSAC_ALIGNED uint8_t state{n}[{size}];" for n, size in enumerate(shared.states.values()))
    listed = "".join(f"{{state{number}, NULL}}, " for number in range(count))
    yield f"tosac_state {model}_states[] = {{{listed}{{NULL, NULL}}}};"
    yield f"\nvoid {model}_reset(void)\n{{"
    yield from (f"    {model}_states[{number}].form = NULL;" for number in range(count))
    yield "}\n"
    for value in shared.tables:
        yield spelling.table(f"{common.tables[contents_of(value)]}[] {upper}_CPU_DATA_ATTRIBUTES", value)
    yield spelling.array(f"const uint8_t {model}_weights[] {upper}_DATA_ATTRIBUTES", common.weights)

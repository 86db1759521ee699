"""The C that runs a model through Arm's core driver, with no interpreter."""

import math
from collections.abc import Mapping, Sequence

from tosac.targets.base import CGlue, DriverGlue
from tosac.targets.ethos_u.assumptions import assumptions
from tosac_schemas.errors import TosacError
from tosac_schemas.manifest import Partition, Port
from tosac_serializer.ethos_u import VelaPort, VelaRaw

_RUN_PARTITION = """#include "ethosu_driver.h"

/* The driver flushes and invalidates the regions that it is given, so it gets no more of the arena than the scratch. */
static int run_npu(struct ethosu_driver *driver, const uint8_t *commands, int command_bytes, const uint8_t *weights,
                   size_t weight_bytes, void *scratch, size_t scratch_bytes, size_t fast_bytes)
{
    uint64_t bases[3] = {(uintptr_t)weights, (uintptr_t)scratch, 0};
    const size_t sizes[3] = {weight_bytes, scratch_bytes, fast_bytes};
    if (driver != NULL && driver->fast_memory_size < fast_bytes) {
        return -1; /* the driver checks this only if it has some fast memory */
    }
    return ethosu_invoke_v3(driver, commands, command_bytes, bases, sizes, 3, NULL);
}

#define NPU(part, PART, scratch) \\
    run_npu(driver, part##_commands, PART##_COMMANDS_BYTES, part##_weights, PART##_WEIGHTS_BYTES, scratch, \\
            PART##_ARENA_BYTES, PART##_FAST_MEMORY_BYTES)
"""


def partition_glue(name: str, partition: Partition, raw: VelaRaw) -> CGlue:
    assert partition.estimate
    _check_placed(partition.inputs, raw.inputs)
    _check_placed(partition.outputs, raw.outputs)
    defines = (
        f"#define {name.upper()}_ARENA_BYTES {-(-raw.scratch_bytes // 32) * 32} /* it holds the ports too */",
        f"#define {name.upper()}_FAST_MEMORY_BYTES {partition.estimate.fast_scratch_bytes} /* for ethosu_init */",
        *assumptions(name, partition.estimate),
    )
    offsets = {"input": [port.offset for port in raw.inputs], "output": [port.offset for port in raw.outputs]}
    blobs = {"commands": raw.command_stream, "weights": raw.weights}
    return CGlue(
        blobs,
        defines,
        [_declarations(name)],
        [_self_test(name, "tosac_difference")],
        offsets,
        {"_invoke.c": _invoke(name)},
    )


def split_glue(name: str, partitions: Mapping[str, Partition], arena_bytes: int) -> DriverGlue:
    upper, estimates = name.upper(), [each.estimate for each in partitions.values() if each.estimate]
    fast_bytes = max((estimate.fast_scratch_bytes for estimate in estimates), default=0)
    defines = [
        f"#define {upper}_ARENA_BYTES {arena_bytes} /* it holds the ports and the state too */",
        f"#define {upper}_FAST_MEMORY_BYTES {fast_bytes} /* for ethosu_init */",
        *(assumptions(name, estimates[0]) if estimates else ()),
    ]
    includes = "".join(f'#include "{own}_data.h"\n' for own in partitions)
    calls = [f"NPU({own}, {own.upper()}, {{scratch}})" for own in partitions]
    shared = CGlue({}, defines, [_declarations(name)], [_self_test(name, "tosac_error")])
    signature = f"int {name}_invoke(struct ethosu_driver *driver, uint8_t *arena)"
    return DriverGlue(shared, signature, includes + _RUN_PARTITION if partitions else "", calls)


def _check_placed(ports: Sequence[Port], places: Sequence[VelaPort]) -> None:
    """Offsets are matched to ports by position, so a port that Vela dropped or moved must not pass unseen."""
    if [(math.prod(p.shape) * p.element_size, p.region) for p in places] != [(port.nbytes, 1) for port in ports]:
        raise TosacError(
            f"Vela did not put {', '.join(port.name for port in ports)} in the arena as they are. "
            "Remove any input that has no effect, and any Vela flag that moves the ports."
        )


def _declarations(name: str) -> str:
    return f"""struct ethosu_driver;

/* Runs the model on the inputs in the arena, and carries the state over. Returns 0, TOSAC_BAD_VALUE if an index is out
 * of range, or the driver's error. */
int {name}_invoke(struct ethosu_driver *driver, uint8_t *arena);

/* Runs the test input and resets the state. Returns the largest error in steps, or -1 if the call failed. */
float {name}_self_test(struct ethosu_driver *driver, uint8_t *arena);
"""


def _invoke(name: str) -> str:
    upper = name.upper()
    return f"""#include "{name}_data.h"

#include "ethosu_driver.h"

int {name}_invoke(struct ethosu_driver *driver, uint8_t *arena)
{{
    /* Weights, arena and fast memory. The driver puts the address that ethosu_init was given in the last. */
    uint64_t bases[3] = {{(uintptr_t){name}_weights, (uintptr_t)arena, 0}};
    const size_t sizes[3] = {{{upper}_WEIGHTS_BYTES, {upper}_ARENA_BYTES, {upper}_FAST_MEMORY_BYTES}};
    if (driver != NULL && driver->fast_memory_size < sizes[2]) {{
        return -1; /* the driver checks this only if it has some fast memory */
    }}
    void *inputs[{upper}_NUM_INPUTS + 1] = {{0}}, *outputs[{upper}_NUM_OUTPUTS] = {{0}};
    for (int i = 0; i < {upper}_NUM_INPUTS; i++) {{
        inputs[i] = arena + {name}_inputs[i].offset;
    }}
    for (int i = 0; i < {upper}_NUM_OUTPUTS; i++) {{
        outputs[i] = arena + {name}_outputs[i].offset;
    }}
    {name}_load_state(inputs);
    if ({name}_check_inputs(inputs) != 0) {{
        return TOSAC_BAD_VALUE;
    }}
    const int status = ethosu_invoke_v3(driver, {name}_commands, {upper}_COMMANDS_BYTES, bases, sizes, 3, NULL);
    if (status == 0) {{
        {name}_keep_state(outputs);
    }}
    return status;
}}"""


def _self_test(name: str, measure: str) -> str:
    upper = name.upper()
    return f"""float {name}_self_test(struct ethosu_driver *driver, uint8_t *arena)
{{
    for (int i = 0; i < {upper}_NUM_INPUTS; i++) {{
        memcpy(arena + {name}_inputs[i].offset, {name}_test_inputs[i], {name}_inputs[i].bytes);
    }}
    {name}_reset();
    const int status = {name}_invoke(driver, arena);
    {name}_reset();
    float error = 0.0f;
    for (int i = 0; i < {upper}_NUM_OUTPUTS; i++) {{
        const tosac_port *port = &{name}_outputs[i];
        error = fmaxf(error, {measure}(port, arena + port->offset, {name}_test_outputs[i]));
    }}
    return status == 0 ? error : -1.0f;
}}"""

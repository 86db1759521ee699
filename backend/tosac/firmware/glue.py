"""The few lines that run a model: through Arm's core driver, or through TFLite Micro."""

from collections.abc import Iterator, Sequence

# The resolver's methods that do not simply capitalize each word of the operator's name.
_METHODS = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}


def ethos_u_invoke(name: str) -> Iterator[str]:
    upper = name.upper()
    yield f"""#include "{name}_data.h"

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
    const int status = ethosu_invoke_v3(driver, {name}_commands, {upper}_COMMANDS_BYTES, bases, sizes, 3, NULL);
    if (status == 0) {{
        {name}_keep_state(outputs);
    }}
    return status;
}}"""


def micro_glue(name: str, operators: Sequence[str]) -> Iterator[str]:
    upper = name.upper()
    methods = [_METHODS.get(operator) or operator.title().replace("_", "") for operator in operators]
    added = "".join(f"\n    TF_LITE_ENSURE_STATUS(resolver.Add{method}());" for method in methods)
    yield f"""#ifndef {upper}_MICRO_H
#define {upper}_MICRO_H

#include "{name}_data.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

using {name}_resolver = tflite::MicroMutableOpResolver<{max(len(methods), 1)}>;

inline TfLiteStatus {name}_add_operators([[maybe_unused]] {name}_resolver &resolver)
{{{added}
    return kTfLiteOk;
}}

/* Runs the model on the interpreter's inputs, and carries the state over. */
inline TfLiteStatus {name}_invoke(tflite::MicroInterpreter &interpreter)
{{
    void *inputs[{upper}_NUM_INPUTS + 1] = {{}}, *outputs[{upper}_NUM_OUTPUTS] = {{}};
    for (int i = 0; i < {upper}_NUM_INPUTS; i++) {{
        inputs[i] = interpreter.input(i)->data.data;
    }}
    for (int i = 0; i < {upper}_NUM_OUTPUTS; i++) {{
        outputs[i] = interpreter.output(i)->data.data;
    }}
    {name}_load_state(inputs);
    TF_LITE_ENSURE_STATUS(interpreter.Invoke());
    {name}_keep_state(outputs);
    return kTfLiteOk;
}}

#endif"""

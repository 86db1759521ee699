"""The C++ that runs a model through TFLite Micro."""

from collections.abc import Sequence

# The resolver's methods that do not simply capitalize each word of the operator's name.
_METHODS = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "ethos-u": "EthosU",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}


def resolver(name: str, operators: Sequence[str], customs: Sequence[str] = ()) -> str:
    calls = [*map(_call, operators), *customs]
    added = "".join(f"\n    TF_LITE_ENSURE_STATUS(resolver.{call});" for call in calls)
    return f"""using {name}_resolver = tflite::MicroMutableOpResolver<{max(len(calls), 1)}>;

{"static " * bool(customs)}inline TfLiteStatus {name}_add_operators([[maybe_unused]] {name}_resolver &resolver)
{{{added}
    return kTfLiteOk;
}}"""


def _call(operator: str) -> str:
    if operator == "NeutronGraph":
        return "AddCustom(tflite::GetString_NEUTRON_GRAPH(), tflite::Register_NEUTRON_GRAPH())"
    return f"Add{_METHODS.get(operator) or operator.title().replace('_', '')}()"


def micro_glue(name: str, operators: Sequence[str] | None) -> str:
    """Without `operators`, the resolver is in a header of its own."""
    upper = name.upper()
    return f"""#ifndef {upper}_MICRO_H
#define {upper}_MICRO_H

#include "{name}_data.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

{f'#include "{name}_resolver.h"' if operators is None else resolver(name, operators)}

/* Runs the model on the interpreter's inputs, and carries the state over. An index out of range gives kTfLiteError. */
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
    if ({name}_check_inputs(inputs) != 0) {{
        return kTfLiteError;
    }}
    TF_LITE_ENSURE_STATUS(interpreter.Invoke());
    {name}_keep_state(outputs);
    return kTfLiteOk;
}}

#endif"""

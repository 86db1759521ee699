"""The C++ that runs a model through TFLite Micro."""

from collections.abc import Sequence

# The resolver's methods that do not simply capitalize each word of the operator's name.
_METHODS = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}


def micro_glue(name: str, operators: Sequence[str]) -> str:
    upper = name.upper()
    methods = [_METHODS.get(operator) or operator.title().replace("_", "") for operator in operators]
    added = "".join(f"\n    TF_LITE_ENSURE_STATUS(resolver.Add{method}());" for method in methods)
    return f"""#ifndef {upper}_MICRO_H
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

"""The TFLite Micro resolver for a split model's one file, with a custom kernel for each of its C functions."""

from collections.abc import Iterator

from tosac.cpu.arena import size_of
from tosac.cpu.formulas import stored_type
from tosac.firmware.functions import Externs, Kernels, starts_from_its_operand
from tosac.targets.base import OneFile
from tosac.targets.custom_operators import custom_codes
from tosac.targets.micro_glue import resolver
from tosac_schemas.graph import Op


def resolver_header(name: str, file: OneFile, externs: Externs) -> str:
    codes, upper = custom_codes(file.graph), name.upper()
    lines = [f"#ifndef {upper}_RESOLVER_H\n#define {upper}_RESOLVER_H\n"]
    lines += ['#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"']
    lines += ['#include "tensorflow/lite/micro/kernels/neutron/neutron.h"'] * ("NeutronGraph" in file.operators)
    if codes:
        kernels = Kernels("", codes, externs)
        lines += ['#include "tensorflow/lite/micro/kernels/kernel_util.h"\n#include "tosac_cpu.h"\n']
        lines += ['extern "C" {', *externs.declarations(), "}\n"] if externs.names else []
        lines += [f"namespace {name}_kernels {{\n", *kernels.definitions()]
        lines += [*(line for op, code in codes.items() for line in _registration(op, code, kernels.name_of(op))), "}"]
    if file.arena_bytes:
        lines.append(f"\n#define {upper}_TENSOR_BYTES {file.arena_bytes} /* the least for the interpreter's arena */")
    customs = [f'AddCustom("{code}", {name}_kernels::{code}())' for code in codes.values()]
    return "\n".join([*lines, "", resolver(name, file.operators, customs), "\n#endif"])


def _registration(op: Op, code: str, function: str) -> Iterator[str]:
    inputs = [
        f"(const {stored_type(value.dtype)} *)tflite::micro::GetEvalInput(context, node, {number})->data.data"
        for number, value in enumerate(op.inputs)
    ]
    outputs = [
        f"({stored_type(value.dtype)} *)tflite::micro::GetEvalOutput(context, node, {number})->data.data"
        for number, value in enumerate(op.outputs)
    ]
    yield f"static inline TFLMRegistration *{code}()\n{{"
    yield "    const auto run = [](TfLiteContext *context, TfLiteNode *node) {"
    if starts_from_its_operand(op):
        yield f"        memmove({outputs[0]}, {inputs.pop(0)}, {size_of(op.outputs[0])});"
    arguments = ",".join(f"\n            {argument}" for argument in (*inputs, *outputs))
    yield f"        return {function}({arguments}) ? kTfLiteError : kTfLiteOk;"
    yield "    };\n    static TFLMRegistration kernel = tflite::micro::RegisterOp(nullptr, nullptr, run);"
    yield "    return &kernel;\n}\n"

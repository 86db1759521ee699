"""The C functions that a split model's CPU steps call: generated kernels, and externs that the user supplies."""

from collections.abc import Iterable, Iterator

from tosac.compiler.joining import Extern
from tosac.cpu.formulas import stored_type
from tosac.cpu.schedule import Function
from tosac.firmware import spelling
from tosac.ir.structure import unique
from tosac_schemas.graph import Graph, Op

_EXACT_FLOATS = """\
#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "The CPU's operators rely on infinities, NaN and the order of sums. Build this file with -fno-fast-math."
#endif

/* A fused multiply and add would round otherwise than the host did. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC push_options
#pragma GCC optimize("fp-contract=off")
#else
#pragma STDC FP_CONTRACT OFF
#endif
"""
_USUAL_FLOATS = """\
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC pop_options
#else
#pragma STDC FP_CONTRACT DEFAULT
#endif
"""


class Externs:
    def __init__(self, model: str, joined: Graph) -> None:
        self._calls = {op.attrs["extern"]: op for op in joined.ops if "extern" in op.attrs}
        words = unique(spelling.word(extern.operator.removesuffix(".default")) for extern in self._calls)
        self.names: dict[Extern, str] = {e: f"{model}_op_{word}" for e, word in zip(self._calls, words, strict=True)}

    def declarations(self) -> Iterator[str]:
        for extern, op in self._calls.items():
            sides = [("const ", f"x{number}", value) for number, value in enumerate(op.inputs)]
            sides += [("", f"y{number}", value) for number, value in enumerate(op.outputs)]
            listed = (f"{const}{stored_type(v.dtype)} *{name} /* {list(v.shape)} */" for const, name, v in sides)
            yield "/* Yours to write. Tensors are in PyTorch's order. Return 0, or an error that stops the model. */"
            yield f"extern int {self.names[extern]}({', '.join(listed)});\n"

    def warnings(self) -> Iterator[str]:
        for extern, name in self.names.items():
            where = extern.origin.source and f" ({extern.origin.source})"
            yield f"{extern.operator}{where} has no C form: {extern.reason}. Your firmware must supply {name}."


class Kernels:
    """Equal functions are written once."""

    def __init__(self, prefix: str, ops: Iterable[Op], externs: Externs) -> None:
        functions: dict[Function, None] = dict.fromkeys(op.attrs["function"] for op in ops if "function" in op.attrs)
        self._names = {function: f"{prefix}{function.kind}_{number}" for number, function in enumerate(functions)}
        self._externs = externs

    def definitions(self) -> list[str]:
        definitions = [function.definition(name) + "\n" for function, name in self._names.items()]
        if any("float" in definition for definition in definitions):
            return [_EXACT_FLOATS, *definitions, _USUAL_FLOATS]
        return definitions

    def name_of(self, op: Op) -> str:
        return self._names[op.attrs["function"]] if "function" in op.attrs else self._externs.names[op.attrs["extern"]]


def starts_from_its_operand(op: Op) -> bool:
    """Then that operand is copied to the result before the call, and is not passed."""
    return "function" in op.attrs and op.attrs["function"].in_place

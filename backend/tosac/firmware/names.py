"""The prefix of each method's identifiers, and refusing the names that C could not tell apart."""

import re
from collections.abc import Iterable, Mapping

from tosac.firmware import spelling
from tosac_schemas.errors import TosacError

# A method has model_run_test_inputs, MODEL_RUN_CPU_DATA_ATTRIBUTES and model_run_partition0_weights.
_TAKEN_ENDINGS = re.compile(r"_(test|cpu|partition\d+)")
_DEFINITION = re.compile(r"^#define (\w+)|^(?:extern|void|int|float) [^(\[=]*?(\w+)[(\[]", re.MULTILINE)


def c_name(model: str, method: str) -> str:
    """What a method's identifiers and files begin with."""
    if not method:
        return spelling.prefix(model)
    return f"{spelling.prefix(model)}_{spelling.word(method)}"


def check_method_names(model: str, methods: Iterable[str], has_c: bool) -> None:
    owners = {c_name(model, method): method for method in methods if method}
    for name, method in owners.items():
        if len(name) > spelling.LONGEST_NAME:
            raise TosacError(
                f"{name} has over {spelling.LONGEST_NAME} characters. Shorten name=, or the method's name."
            )
        if not has_c:
            continue
        if spelling.word(method) == "cpu":
            macro = f"{name.upper()}_DATA_ATTRIBUTES"
            raise TosacError(
                f"In C, {macro} places the CPU's constants, so no method can be called {method}. Rename it."
            )
        for shorter, other in owners.items():
            if name.startswith(shorter) and _TAKEN_ENDINGS.fullmatch(name.removeprefix(shorter)):
                raise TosacError(f"In C, the method {other} has identifiers that begin with {name}. Rename {method}.")


def check_identifiers(texts: Mapping[str, Mapping[str, str]]) -> None:
    """`texts` are each method's files. The names of its ports and operators are parts of identifiers too."""
    owners: dict[str, str] = {}
    for method, files in texts.items():
        headers = "\n".join(text for file, text in files.items() if file.endswith(".h"))
        for macro, declared in _DEFINITION.findall(headers):
            other = owners.setdefault(macro or declared, method)
            if other != method:
                raise TosacError(f"In C, the methods {other} and {method} both define {macro or declared}. Rename one.")

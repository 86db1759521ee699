"""LiteRT and TFLite Micro, as the child process holds them."""

from collections.abc import Sequence
from typing import Any

_OPTIMIZED = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"


class _LiteRT:
    def __init__(self, data: bytes, kernels: str, shapes: Sequence[list[int]] = ()) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        self._interpreter = Interpreter(model_content=data, experimental_op_resolver_type=OpResolverType[kernels])
        for port, shape in zip(self._interpreter.get_input_details(), shapes, strict=False):
            if port["shape"].tolist() != shape:
                self._interpreter.resize_tensor_input(port["index"], shape)
        self._interpreter.allocate_tensors()

    def run(self, arrays: list[Any]) -> list[Any]:
        for port, array in zip(self._interpreter.get_input_details(), arrays, strict=True):
            self._interpreter.set_tensor(port["index"], array)
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(port["index"]) for port in self._interpreter.get_output_details()]


class _Micro:
    def __init__(self, data: bytes, arena_bytes: int, outputs: int) -> None:
        from tflite_micro.python.tflite_micro.runtime import Interpreter

        self._interpreter, self._outputs = Interpreter.from_bytes(data, arena_size=arena_bytes), outputs
        self.print_allocations = self._interpreter.print_allocations

    def run(self, arrays: list[Any]) -> list[Any]:
        for index, array in enumerate(arrays):
            self._interpreter.set_input(array, index)
        self._interpreter.invoke()
        return [self._interpreter.get_output(index) for index in range(self._outputs)]


_loaded: list[_LiteRT | _Micro] = []


def load(engine: str, data: bytes, arena_bytes: int, outputs: int) -> None:
    kernels = _OPTIMIZED if engine == "litert" else "BUILTIN_REF"
    _loaded[:] = [_Micro(data, arena_bytes, outputs) if engine == "micro" else _LiteRT(data, kernels)]


def load_outside(data: bytes, shapes: Sequence[list[int]], has_custom_operators: bool) -> None:
    """Only the default delegate has MediaPipe's operators."""
    _loaded[:] = [_LiteRT(data, "AUTO" if has_custom_operators else _OPTIMIZED, shapes)]


def ask(method: str, *arguments: Any) -> Any:
    return getattr(_loaded[0], method)(*arguments)

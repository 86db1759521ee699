"""The process that holds LiteRT or TFLite Micro, and answers its parent over a pipe. It imports nothing of tosac's."""

import os
import pickle
import signal
from typing import Any


class _LiteRT:
    def __init__(self, data: bytes, reference: bool) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        kernels = OpResolverType.BUILTIN_REF if reference else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self._interpreter = Interpreter(model_content=data, experimental_op_resolver_type=kernels)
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


def _load(engine: str, data: bytes, arena_bytes: int, outputs: int) -> _LiteRT | _Micro:
    return _Micro(data, arena_bytes, outputs) if engine == "micro" else _LiteRT(data, engine == "litert-reference")


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    requests, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # native code prints, and that must not reach the pipe
    model = None
    while requests.peek(1):
        name, *arguments = pickle.load(requests)
        try:
            model = _load(*arguments) if name == "load" else model
            answer = True, None if name == "load" else getattr(model, name)(*arguments)
        except Exception as error:
            answer = False, str(error) or repr(error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main()

"""Runs .tflite files on LiteRT and TFLite Micro.

Both abort on some files and inputs, and both log from native code. So they live in one child process, which is started
on first use and again after it dies.
"""

import atexit
import contextlib
import importlib.util
import itertools
import os
import pickle
import re
import subprocess
import sys
import tempfile
import textwrap
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from tosac.runtime.reference import checked_inputs
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array, Graph
from tosac_serializer.tflite import read_tflite

Engine = Literal["litert", "litert-reference", "micro"]
_LITERT = ("LiteRT", "ai_edge_litert", "tflite")
_PACKAGES = {"litert": _LITERT, "litert-reference": _LITERT, "micro": ("TFLite Micro", "tflite_micro", "micro")}
_LARGEST_ARENA = 2**31 - 1


class RuntimeMissing(TosacError):
    """The package that would run a file is not installed."""


def is_installed(engine: Engine) -> bool:
    return importlib.util.find_spec(_PACKAGES[engine][1]) is not None


def child_environment() -> dict[str, str]:
    """In which a child finds the packages that this process would import."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path if entry)}


def last_words(log: bytes) -> str:
    lines = [line for line in log.decode(errors="replace").splitlines() if line.strip() and line[:5] != "INFO:"]
    return textwrap.shorten("; ".join(lines[-3:]), 500).rstrip(".") or "it gave no reason"


class _Child:
    def __init__(self) -> None:
        self.owner, self.log = os.getpid(), tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (`stop` closes it)
        self.loaded: int | None = None  # the number of the model that it holds
        self.process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("litert_child.py")],
            env=child_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
        )
        atexit.register(self.stop)

    def ask(self, *request: Any) -> tuple[bool, Any, bytes]:
        """Whether it worked, the answer or the error's text, and what was logged meanwhile."""
        assert self.process.stdin and self.process.stdout
        self.log.truncate(self.log.seek(0))
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            worked, answer = pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.process.kill()
            self.process.wait()
            worked, answer = False, "it crashed"
        except BaseException:  # after Ctrl-C, the next caller must not get this answer
            self.stop()
            raise
        self.log.seek(0)
        return worked, answer, self.log.read()

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if self.owner == os.getpid():
            self.process.kill()
            with contextlib.suppress(OSError), self.process, self.log:
                pass


_lock = threading.Lock()
_child: _Child | None = None
_numbers = itertools.count()


class Interpreter:
    """One file on one engine. Call it with the arrays at its inputs."""

    def __init__(self, data: bytes, engine: Engine, graph: Graph | None = None) -> None:
        self._title, _, extra = _PACKAGES[engine]
        if not is_installed(engine):
            raise RuntimeMissing(f"Running this model needs {self._title}. Run `pip install 'tosac[{extra}]'`.")
        self._graph, self._number = graph or read_tflite(data), next(_numbers)
        self._model = engine, data, _ample_arena(self._graph), len(self._graph.outputs)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        outputs: list[Array] = self._ask("run", checked_inputs(self._graph, arrays))[0]
        return outputs

    def arena_bytes(self) -> int | None:
        """What TFLite Micro allocates with its reference kernels on this host, whose pointers may be wider."""
        found = re.search(rb"Arena allocation total (\d+) bytes", self._ask("print_allocations")[1])
        return int(found[1]) if found else None

    def _ask(self, *request: Any) -> tuple[Any, bytes]:
        global _child
        with _lock:
            if _child and (_child.owner != os.getpid() or _child.process.poll() is not None):
                _child.stop()
                _child = None
            _child = _child or _Child()
            for each in [request] if _child.loaded == self._number else [("load", *self._model), request]:
                _child.loaded = None
                worked, answer, log = _child.ask(*each)
                if not worked:
                    raise TosacError(f"{self._title} could not run the model: {last_words(log + answer.encode())}.")
            _child.loaded = self._number
            return answer, log


def _ample_arena(graph: Graph) -> int:
    """Room for every tensor at once, with kernels' scratch and records. Pages that are not touched cost nothing."""
    tensors = {value for op in graph.ops for value in (*op.inputs, *op.outputs)} | {*graph.inputs}
    return min((1 << 20) + sum(4 * value.type.nbytes + 1024 for value in tensors), _LARGEST_ARENA)

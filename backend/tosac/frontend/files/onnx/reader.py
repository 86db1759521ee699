"""Opening an ONNX file, and running it on ONNX Runtime."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx
import onnx.inliner
import torch
from torch import Tensor

from tosac.frontend.files.onnx import OPERATORS
from tosac.frontend.files.onnx.types import dtype_of
from tosac.frontend.files.onnx.walk import OWN_DOMAINS, Walk
from tosac.frontend.files.replay import Recording
from tosac.frontend.files.source import FileInput, ModelFile, Run, reading
from tosac.frontend.files.tape import Held, Tape
from tosac.runtime.litert import RuntimeMissing
from tosac_schemas.errors import TosacError, require

_OLDEST_OPSET = 7
_ONLY_ERRORS = 4


class File(ModelFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            model = onnx.load(path, format="protobuf")
        except Exception as error:  # protobuf and the loader of external data each have their own.
            raise TosacError(
                f"{path} is damaged, is not an ONNX file, or lacks its external data ({error}). "
                "Download it again, with any data file beside it."
            ) from error
        self._opset = next((each.version for each in model.opset_import if each.domain in OWN_DOMAINS), 0)
        if not model.graph.output:
            raise TosacError(f"{path} is empty or cut short: it has no graph with an output. Download it again.")
        names = [text for node in model.graph.node for text in (node.name, node.op_type, *node.input, *node.output)]
        if not all(
            isinstance(text, str) for text in (*names, *(v.name for v in (*model.graph.input, *model.graph.output)))
        ):
            raise TosacError(f"{path} is damaged: a name in it is not text. Download it again.")
        if self._opset < _OLDEST_OPSET:
            raise TosacError(
                f"{path} has opset {self._opset}. Bring it to {_OLDEST_OPSET} or later with onnx.version_converter."
            )
        self._graph = _with_functions_inlined(model, self._opset).graph
        self._inputs = list(self._read_inputs())

    def _read_inputs(self) -> Iterator[FileInput]:
        stored = {
            *(each.name for each in self._graph.initializer),
            *(each.values.name for each in self._graph.sparse_initializer),
        }
        for each in (each for each in self._graph.input if each.name not in stored):
            with reading(Tape(), each.name, "input"):
                require(each.type.HasField("tensor_type"), "it is not a tensor")
                type = each.type.tensor_type
                sizes = tuple(
                    axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or "?"
                    for axis in type.shape.dim
                )
                found = FileInput(each.name, sizes if type.HasField("shape") else None, dtype_of(type.elem_type))
            yield found

    @property
    def inputs(self) -> Sequence[FileInput]:
        return self._inputs

    def record(self, tape: Tape, inputs: Mapping[str, Held]) -> Recording:
        results = Walk(tape, self._opset).graph(self._graph, inputs)
        return Recording(tape, {}, list(zip((each.name for each in self._graph.output), results, strict=True)))

    def start(self, examples: Mapping[str, Tensor]) -> Run:
        try:
            import onnxruntime
        except ModuleNotFoundError:
            raise RuntimeMissing("Running an ONNX file needs ONNX Runtime. Run `pip install 'tosac[onnx]'`.") from None
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _ONLY_ERRORS, torch.get_num_threads()
        # Its fused integer kernels saturate their sums on some processors.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = onnxruntime.InferenceSession(self.path, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no base class.
            raise RuntimeMissing(f"ONNX Runtime cannot load {self.path.name}: {error}") from None

        def run(inputs: Mapping[str, Tensor]) -> list[Tensor]:
            try:
                return [torch.tensor(y) for y in session.run(None, {name: x.numpy() for name, x in inputs.items()})]
            except Exception as error:
                raise RuntimeError(f"ONNX Runtime: {error}") from None

        return run


def _with_functions_inlined(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """The file's own functions, and the operators that ONNX defines by others."""
    unknown = {node.op_type for node in model.graph.node if node.domain in OWN_DOMAINS} - {*OPERATORS, "CastLike"}
    schemas = [onnx.defs.get_schema(kind, opset) for kind in sorted(unknown) if onnx.defs.has(kind, opset)]
    defined = [("", each.name) for each in schemas if each.has_function or each.has_context_dependent_function]  # type: ignore[attr-defined]
    try:
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        if defined:
            return onnx.inliner.inline_selected_functions(
                onnx.shape_inference.infer_shapes(model), defined, False, True
            )
    except (RuntimeError, ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        pass  # The node that needed it is then refused by name.
    return model

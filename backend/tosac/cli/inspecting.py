"""`tosac inspect`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from tosac.cli.terminal import AsJson, print_json
from tosac.runtime.bundle import Bundle
from tosac.runtime.folder import read_member
from tosac.runtime.report import Report
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Graph, Value
from tosac_schemas.manifest import MANIFEST, Manifest

_GRAPHS = (".tosa", ".tflite")


def inspect(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A bundle, a manifest, or a .tosa or .tflite file.")],
    as_json: AsJson = False,
) -> None:
    """Describe a bundle or one of its files, and check that it can be read."""
    path = path.expanduser().resolve()
    if not path.exists():
        raise TosacError(f"There is no file or folder {path}.")
    if path.is_dir():
        bundle = Bundle.load(path)
        for partition in bundle.manifest.partitions:
            for name in filter(None, map(partition.files.get, ("tosa", "tflite"))):
                _read_graph(path / name, bundle.files[name])
        report = Report(bundle.manifest)
    elif path.suffix.lower() == ".json":
        report = Report(Manifest.from_bytes(read_member(path.parent, path.name)))
    elif path.suffix.lower() in _GRAPHS:
        return _describe_graph(_read_graph(path, read_member(path.parent, path.name)), as_json)
    else:
        raise TosacError(f"Cannot inspect {path}. Give a bundle's folder, its {MANIFEST}, or a .tosa or .tflite file.")
    return print_json(report.to_json()) if as_json else print(report)


def _read_graph(path: Path, data: bytes) -> Graph:
    try:
        if path.suffix.lower() == ".tosa":
            from tosac_serializer.tosa import read_tosa

            return read_tosa(data)
        from tosac_serializer.tflite import read_tflite

        return read_tflite(data)
    except TosacError as error:
        raise TosacError(f"Cannot read {path}: {error}") from error


def _describe_graph(graph: Graph, as_json: bool) -> None:
    def port(value: Value) -> dict[str, Any]:
        quant = value.type.quant
        grid = {"scale": quant and quant.scale, "zero_point": quant and quant.zero_point}
        return {"name": value.name, "shape": value.shape, "dtype": value.dtype, **grid}

    operators = dict(Counter(op.kind for op in graph.ops).most_common())
    constant_bytes = sum(value.type.nbytes for value in graph.constants())
    if as_json:
        ports = {"inputs": list(map(port, graph.inputs)), "outputs": list(map(port, graph.outputs))}
        return print_json({**ports, "operators": operators, "constant_bytes": constant_bytes})
    print(f"{len(graph.ops)} operator{'s' * (len(graph.ops) != 1)}, {constant_bytes:,} bytes of constants")
    for side, values in (("in ", graph.inputs), ("out", graph.outputs)):
        for value in values:
            grid = f", scale {q.scale}, zero point {q.zero_point}" if (q := value.type.quant) else ""
            print(f"  {side}  {value.name}: {value.type}{grid}")
    for kind, count in operators.items():
        print(f"{count:>5}  {kind}")

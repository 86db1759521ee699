"""One bundle from the bundles of several methods."""

import re
from collections.abc import Iterator, Mapping

from tosac.compiler.methods.sharing import WEIGHTS_FILE, Shared
from tosac.ir.signature import InputSignature
from tosac.ir.structure import describe
from tosac.runtime.bundle import Bundle
from tosac.runtime.report import kib
from tosac_schemas.manifest import Manifest, Method, Partition, Program

_FORMAT_VERSION = 3
_FILE = re.compile(r"partition\d+\.\w")


def merged(bundles: Mapping[str, Bundle], shared: Shared) -> Bundle:
    """The files that every method names alike take its name as a prefix."""
    methods, partitions, files = dict[str, Method](), list[Partition](), dict[str, bytes]()
    for name, bundle in bundles.items():
        own = bundle.manifest
        alike = {own.program.constants, *(file for each in own.partitions for file in each.files.values())} - {
            WEIGHTS_FILE
        }
        renamed = {file: f"{name}.{file}" if file in alike else file for file in bundle.files}
        methods[name] = Method(
            partitions=tuple(range(len(partitions), len(partitions) + len(own.partitions))),
            program=own.program.model_copy(update={"constants": renamed.get(own.program.constants or "")}),
            files=tuple(renamed[file] for file in own.files),
            **{key: getattr(own, key) for key in ("host_ops", "memory", "warnings", "sqnr_db")},
            notes=tuple(_FILE.sub(rf"{name}.\g<0>", note) for note in own.notes),
        )
        for partition in own.partitions:
            by_kind = {kind: renamed[file] for kind, file in partition.files.items()}
            partitions.append(partition.model_copy(update={"files": by_kind}))
        files |= {renamed[file]: data for file, data in bundle.files.items()}
    first = next(iter(bundles.values())).manifest
    manifest = Manifest(
        format_version=_FORMAT_VERSION,
        target=first.target,
        board=first.board,
        partitions=tuple(partitions),
        host_ops=tuple(op for method in methods.values() for op in method.host_ops),
        memory=shared.memory,
        program=_empty_program(),
        files=tuple(files),
        warnings=tuple(f"{name}: {warning}" for name, method in methods.items() for warning in method.warnings),
        notes=tuple(_notes(shared)),
        sqnr_db={f"{name}.{output}": db for name, method in methods.items() for output, db in method.sqnr_db.items()},
        methods=methods,
    )
    return Bundle(manifest, files)


def _empty_program() -> Program:
    signature = InputSignature((), describe(((), {})), ()).to_json()
    return Program(signature=signature, steps=(), outputs=(), output_dtypes=(), output_structure=describe(()))


def _notes(shared: Shared) -> Iterator[str]:
    if len(shared.builds) == 1:
        return
    if not (pool := shared.pool):
        yield "Each method has its own copy of the weights, as these files cannot share them."
    elif (saved := pool.bytes_apart - pool.bytes_together) <= 0:
        yield "The methods have no stored weights in common."
    else:
        yield (
            f"In the C sources the methods share one block of {kib(len(pool.data))}, which saves {kib(saved)} of "
            "flash. Each partition's own file still holds all of its weights."
        )

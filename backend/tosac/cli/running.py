"""`tosac run` and `tosac verify`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tosac
from tosac.cli.building import MODEL_HELP, build
from tosac.cli.flags import Flags, numbers, with_flags
from tosac.cli.terminal import AsJson, UsageError, print_json, stdout_reserved
from tosac.runtime.bundle import Bundle, pack_tensors
from tosac_schemas.errors import TosacError
from tosac_schemas.manifest import MANIFEST, Program

if TYPE_CHECKING:
    from torch import Tensor

    from tosac.ir.model import Sample

_DATA_HELP = "Arrays or images: a file or a folder."


def _samples(data: Path, program: Program, mean: str | None, std: str | None) -> "Iterator[Sample]":
    """Images are normalized as they were for calibration, unless the flags say otherwise."""
    from tosac.frontend.data.samples import iter_samples
    from tosac.ir.signature import InputSignature

    signature = InputSignature.from_json(program.signature)
    if mean or std or program.pixel_input:
        return iter_samples(data, signature, mean=numbers("--mean", mean), std=numbers("--std", std))
    return iter_samples(data, signature, mean=program.mean, std=program.std, allow_arrays=True)


def run(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A folder that `tosac compile` wrote.")],
    data: Annotated[Path, typer.Option("--data", metavar="DATA", help=_DATA_HELP)],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.npz", help="Save each output, stacked by sample.")
    ] = None,
    reference: Annotated[bool, typer.Option("--reference", help="Use the outside runtime, not tosac's.")] = False,
    npu: Annotated[bool, typer.Option("--npu", help="Run the command streams on a model of the Ethos-U.")] = False,
    mean: Annotated[str | None, typer.Option(metavar="R,G,B", help="For images. By default, as compiled.")] = None,
    std: Annotated[str | None, typer.Option(metavar="R,G,B", help="See --mean.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a bundle on this computer. Streaming state carries over from sample to sample."""
    if output and output.suffix != ".npz":
        raise UsageError(f"The outputs are saved as an .npz file, so name it {output.stem}.npz.")
    if reference and npu:
        raise UsageError("Choose --reference or --npu, not both.")
    loaded, runtime = Bundle.load(bundle), "npu" if npu else "reference" if reference else "default"
    with stdout_reserved():
        compiled, program = tosac.Compiled(loaded, runtime), loaded.manifest.program
        results = [_run(compiled, program, sample) for sample in _samples(data, program, mean, std)]
    if output:
        output.expanduser().write_bytes(pack_tensors({name: _stacked(name, results) for name in results[0]}))
    if as_json:
        print_json([{name: tensor.tolist() for name, tensor in result.items()} for result in results])
        return
    for index, result in enumerate(results):
        print(*(f"sample {index}  {name}: {_summary(tensor)}" for name, tensor in result.items()), sep="\n")


def _run(compiled: "tosac.Compiled", program: Program, sample: "Sample") -> "dict[str, Tensor]":
    import torch
    from torch.utils._pytree import tree_leaves

    from tosac.ir.structure import assemble, output_names, unique

    args, kwargs = assemble(program.signature["structure"], sample)
    tensors = [leaf for leaf in tree_leaves(compiled(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
    plain = (
        torch.view_as_real(x) if x.is_complex() else x.float() if x.dtype is torch.bfloat16 else x for x in tensors
    )
    return dict(zip(unique(output_names(program.output_structure)), plain, strict=True))


def _stacked(name: str, results: "list[dict[str, Tensor]]") -> "Tensor":
    import torch

    if len({result[name].shape for result in results}) > 1:
        raise TosacError(f"The shape of {name} differs between samples. Run one sample at a time, or use --json.")
    return torch.stack([result[name] for result in results])


def _summary(tensor: "Tensor") -> str:
    head, values = f"{tensor.numpy().dtype}{list(tensor.shape)}", tensor.double().flatten()
    if len(values) <= 4:
        return f"{head} = {', '.join(f'{value:g}' for value in values.tolist())}"
    return f"{head} from {values.min():.4g} to {values.max():.4g}, largest at {values.argmax()}"


@with_flags
def verify(
    flags: Flags,
    source: Annotated[str, typer.Argument(metavar="MODEL|BUNDLE", help=f"{MODEL_HELP} Or a bundle's folder.")],
    data: Annotated[Path | None, typer.Option("--data", metavar="DATA", help=_DATA_HELP)] = None,
    target: Annotated[str | None, typer.Option("--target", "-t", metavar="NAME", help="For a MODEL.")] = None,
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help="What a BUNDLE was made from.")] = None,
    threshold: Annotated[float | None, typer.Option(metavar="DB", help="Exit with 1 below this SQNR.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an HTML report too.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run the emitted files on the outside runtime, and compare them with the float model."""
    path, original = Path(source).expanduser(), None
    chosen: Any = data or flags.calibration
    with stdout_reserved():
        if path.is_dir() or path.name == MANIFEST:
            if not model or target or replace(flags, mean=None, std=None) != Flags():
                raise UsageError("A bundle needs --model, and takes no --target or other flags of `tosac compile`.")
            from tosac.frontend.models import load_model

            bundle, loaded = Bundle.load(path), load_model(model)
            compiled, original = tosac.Compiled(bundle), loaded.model
            chosen = data and _samples(data, bundle.manifest.program, flags.mean, flags.std)
        else:
            if model or not target:
                raise UsageError(f"{source} is not a bundle's folder. A model needs --target, and no --model.")
            loaded, by_target = build(source, [target], flags)
            (compiled,) = by_target.values()
        if (chosen := chosen or loaded.calibration) is None:
            raise UsageError("There is nothing to verify on. Give --data.")
        verification = compiled.verify(chosen, min_sqnr_db=threshold, model=original)
        if report:
            compiled.save_report(report, verification)
    if as_json:
        print_json(verification.to_json())
    else:
        print(verification)
    if not compiled.report.partitions:
        raise TosacError("Nothing was delegated, so this compared PyTorch with itself. `tosac compile` says why.")
    if not verification.passed:
        raise typer.Exit(1)

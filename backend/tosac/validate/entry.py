"""`tosac.validate_on_device`."""

import contextlib
import itertools
import math
import tempfile
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from tosac.api.compiled import Compiled, samples_for, with_preparation
from tosac.api.compiled_methods import CompiledMethods, calls_for
from tosac.api.progress import progress_bar
from tosac.api.surroundings import guarded
from tosac.compiler.options import Options
from tosac.firmware.validation import PROTOCOL
from tosac.frontend.capture.normalization import PerChannel
from tosac.ir.turns import Call
from tosac.runtime.bundle import Bundle
from tosac.runtime.disk import as_path
from tosac.validate import diagnosis
from tosac.validate.device import Device
from tosac.validate.link import Link, open_serial
from tosac.validate.trial import Trial
from tosac.validate.validation import Validation
from tosac_schemas.errors import TosacError
from tosac_schemas.manifest import MANIFEST, Manifest

_QEMU = "qemu"


@guarded()
def validate_on_device(
    bundle: Compiled | CompiledMethods | str | Path,
    data: Any,
    *,
    device: str | Path | Link,
    baud: int = 115200,
    timeout: float = 10.0,
    metric: Any = None,
    min_metric: float | None = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    resize: str | None = None,
    letterbox_fill: int | None = None,
    channel_order: str | None = None,
    sample_rate: int | None = None,
    hop: int | None = None,
) -> Validation:
    """Runs `data` on firmware that was built from the bundle's C, and compares every output with Python's.

    `device` is a serial port, a URL that pyserial opens, an open port, or "qemu". `data` and the options from `metric`
    on are as for `verify`. A device that cannot be reached, or that cannot finish a call, raises `TosacError`.
    """
    goals = check_options(baud, timeout, metric, min_metric)
    if not isinstance(device, str | Path | Link):
        raise TosacError(f'device= takes a serial port\'s name, a URL, an open port or "qemu", not {device!r}.')
    framing = {"resize": resize, "letterbox_fill": letterbox_fill, "channel_order": channel_order}
    is_emulated = isinstance(device, str) and device == _QEMU
    name = str(device) if isinstance(device, str | Path) else str(getattr(device, "name", "the device"))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(_folder_of(bundle))
        loaded = Bundle.load(folder)
        manifest = loaded.manifest
        _check_can_be_validated(manifest)
        methods = list(manifest.methods) or [""]
        goals.check_metric_names(methods)
        prepared = with_preparation(loaded, mean=mean, std=std, **framing, sample_rate=sample_rate, hop=hop)
        calls = stack.enter_context(_calls(prepared, data))
        first = next(calls)  # Data that cannot be read should not wait for a build or a board.

        link: Link
        if is_emulated:
            from tosac.validate.qemu import start

            link = stack.enter_context(start(folder))
        elif isinstance(device, str | Path):
            link = stack.enter_context(open_serial(name, baud, timeout))
        else:
            link = device
            stack.callback(setattr, link, "timeout", link.timeout)  # The caller may go on using the port.
        metrics = {each: goals.metric_of(each) for each in methods}
        trial = Trial(loaded, Device(link, baud, timeout), metrics, is_emulated)
        trial.run(stack.enter_context(contextlib.closing(_with_a_bar(itertools.chain([first], calls)))))
    return _result(trial, manifest, name, is_emulated, min_metric)


def check_options(baud: int, timeout: float, metric: Any, min_metric: float | None) -> Options:
    """A metric needs no floor here, since any difference fails."""
    if not isinstance(baud, int) or baud <= 0:
        raise TosacError(f"baud= (--baud) takes a whole number above 0, such as 115200, not {baud!r}.")
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise TosacError(f"timeout= (--timeout) takes a number of seconds above 0, not {timeout!r}.")
    has_no_floor = metric is not None and min_metric is None
    return Options.parse({"metric": metric, "min_metric": 0.0 if has_no_floor else min_metric})


@contextlib.contextmanager
def _folder_of(bundle: Compiled | CompiledMethods | str | Path) -> Iterator[Path]:
    if isinstance(bundle, Compiled | CompiledMethods):
        with tempfile.TemporaryDirectory() as folder:
            bundle.save(folder)
            yield Path(folder)
    else:
        path = as_path(bundle)
        yield path.parent if path.name == MANIFEST else path


def _check_can_be_validated(manifest: Manifest) -> None:
    if manifest.firmware:
        if manifest.firmware.protocol != PROTOCOL:
            raise TosacError(
                "This bundle's firmware speaks another release's protocol. Use that tosac, or compile again."
            )
        return
    has_c = any(file.endswith(".c") for file in manifest.files)
    if not manifest.target.startswith(("ethos-u", "cortex-m")):
        runs = "A TFLite interpreter runs its model" if has_c else "It has no C for a device"
        raise TosacError(
            f"Only Ethos-U and Cortex-M bundles can be validated, and this one is for {manifest.target}. {runs}, so "
            "check it with `tosac verify`, or on the device with the self-test's data."
        )
    if has_c:
        raise TosacError(
            "This bundle is from an earlier release, so its sources lack the device's side. "
            "Compile the model again, and build the firmware with the C file in its folder validate/."
        )
    raise TosacError(
        'This bundle has no C sources. Compile the model again with --format c (formats="c"), '
        "and build the firmware with the C file in its folder validate/."
    )


@contextlib.contextmanager
def _calls(bundle: Bundle, data: Any) -> Iterator[Iterator[Call]]:
    if bundle.manifest.methods:
        with calls_for(bundle, data) as calls:
            yield calls
    else:
        yield (Call("", sample) for sample in samples_for(bundle.manifest, data))


def _with_a_bar(calls: Iterable[Call]) -> Generator[Call, None, None]:
    with progress_bar("Validating") as progress:
        for done, call in enumerate(calls):
            if progress:
                progress(done, None)
            yield call


def _result(trial: Trial, manifest: Manifest, device: str, is_emulated: bool, least: float | None) -> Validation:
    records = [record for record in trial.records.values() if record.inferences]
    notes = [f"{name} had no data, and was not run." for name, each in trial.records.items() if not each.inferences]
    if not trial.findings:
        for record in records:
            notes += diagnosis.notes_on_routing(record.inferences[0], record.host.manifest)
    findings = trial.findings
    if is_emulated and findings and not trial.wrong_constants:
        findings = [diagnosis.of_a_difference_under_qemu()]
    return Validation(
        target=manifest.target,
        device=device,
        is_emulated=is_emulated,
        samples=trial.samples,
        outputs=tuple(check for record in records for check in record.checks),
        wrong_constants=tuple(trial.wrong_constants),
        metrics=tuple(score for record in records for score in record.scores(least)),
        timings=tuple(record.timing(is_emulated) for record in records),
        findings=tuple(findings),
        notes=tuple(dict.fromkeys(notes)),
        retries=trial.session.device.retries,
        restarts=trial.session.restarts,
    )

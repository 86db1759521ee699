"""From the driver's outcome to what the user gets: formats, the self-check, the record and the warnings."""

import contextlib
import itertools
import sys
import traceback
import warnings
from pathlib import Path

from tosac.api.compiled import Compiled
from tosac.api.compiled_methods import CompiledMethods
from tosac.api.intake import Intake
from tosac.api.writers import Delivery, write_formats
from tosac.compiler.budgets import budgets_of
from tosac.compiler.build import Build
from tosac.compiler.driver import Outcome
from tosac.compiler.merging import merged
from tosac.compiler.options import Options
from tosac.compiler.record import recorded_fields
from tosac.compiler.timing import with_a_frame
from tosac.firmware.camera import images_of
from tosac.runtime.bundle import Bundle
from tosac.verify.blueprint import Blueprint
from tosac.verify.selfcheck import self_check
from tosac.verify.split import check_cpu_operators
from tosac_schemas.errors import TosacWarning, in_method


def finish(outcome: Outcome, intake: Intake, options: Options) -> Compiled | CompiledMethods:
    build = outcome.build
    originals = intake.originals
    blueprints = _blueprints(build, intake)
    delivery = Delivery(build, options, {name: _described(name, outcome, intake) for name in build.methods})
    write_formats(delivery)
    if options.check:
        _check_what_the_cpu_ships(delivery)
        keeps_its_job = intake.workload.is_held_to_goals(options) and not options.has_a_goal
        situation = intake.workload.situation([build.target], options)
        delivery.bundles = self_check(build, situation, delivery.bundles, blueprints, originals.start, keeps_its_job)

    has_named_methods = "" not in build.methods
    bundle = merged(delivery.bundles, build) if has_named_methods else delivery.bundles[""]
    bundle = bundle.with_files(delivery.common_files).with_notes(*outcome.notes, *outcome.account.notes)
    bundle = bundle.with_warnings(*outcome.warnings)
    bundle = bundle.with_fields(firmware=delivery.firmware, budgets=budgets_of(options))
    hashes = {"models": intake.model_hashes, "data": build.analysis.data_hash}
    bundle = bundle.with_fields(**recorded_fields(outcome.choices, outcome.account, options, hashes)).sealed()
    for concern in bundle.manifest.warnings:
        warn(concern)
    if has_named_methods:
        return CompiledMethods(bundle, blueprints=blueprints, originals=originals)
    return Compiled(bundle, blueprint=blueprints[""])


def refuse_faults(build: Build, intake: Intake, options: Options) -> None:
    """Raises `WrongResult` for a loss that rounding does not explain."""
    bundles = {name: method.bundle for name, method in build.methods.items()}
    situation = intake.workload.situation([build.target], options)
    self_check(build, situation, bundles, _blueprints(build, intake), intake.originals.start)


def _blueprints(build: Build, intake: Intake) -> dict[str, Blueprint]:
    return {name: Blueprint.of(method, intake.originals.each[name]) for name, method in build.methods.items()}


def _described(method: str, outcome: Outcome, intake: Intake) -> Bundle:
    """A method's bundle, with the schedules that were tried, and with how its inputs are prepared."""
    bundle = outcome.build.methods[method].bundle
    if candidates := outcome.account.candidates.get(method):
        pairs = zip(bundle.manifest.partitions, candidates, strict=True)
        partitions = (partition.model_copy(update={"candidates": tuple(tried)}) for partition, tried in pairs)
        bundle = bundle.with_fields(partitions=tuple(partitions))
    if method in intake.readings:
        bundle = intake.readings[method].noted_in(bundle)
    original = intake.originals.each[method]
    masks = outcome.build.analysis.methods[method].mask_input_names
    program = bundle.manifest.program.model_copy(
        update={**original.file_grids, "channels_last": original.channels_last, "mask_inputs": masks}
    )
    return _with_the_cameras_cost(bundle.with_fields(program=program), outcome.build, method)


def _with_the_cameras_cost(bundle: Bundle, build: Build, method: str) -> Bundle:
    manifest = bundle.manifest
    cpu = build.target.cpu
    if manifest.cpu is None or cpu is None:
        return bundle
    ports = [each.port for each in build.program.runnable[method].inputs]
    images = [ports[index] for index in images_of(ports, manifest.program)]
    return bundle.with_fields(cpu=with_a_frame(manifest.cpu, images, manifest.program, cpu))


def _check_what_the_cpu_ships(delivery: Delivery) -> None:
    for name, device in delivery.build.program.runnable.items():
        sample = delivery.build.analysis.methods[name].sample
        if device.joined and sample is not None and (delivery.is_for_firmware or device.file):
            with in_method(name):
                check_cpu_operators(delivery.bundles[name], device.joined, sample, with_builtins=bool(device.file))


def warn(concern: str) -> None:
    """At the first frame outside tosac."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe()))
    package = Path(__file__).parents[1]
    wrapper = Path(contextlib.__file__)
    ours = itertools.takewhile(lambda file: package in file.parents or file == wrapper, files)
    warnings.warn(concern, TosacWarning, stacklevel=1 + len(list(ours)))

"""`tosac.compile_methods`."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tosac.api.compiled_methods import CompiledMethods
from tosac.api.compiling import Samples, check_calibration, warn, with_formats, without_full_collections
from tosac.api.surroundings import guarded
from tosac.compiler.methods.driver import compile_together
from tosac.compiler.methods.merging import merged
from tosac.compiler.methods.schedule import Call, Schedule
from tosac.compiler.methods.sharing import Shared
from tosac.compiler.options import Options
from tosac.compiler.sampling import samples_to_keep
from tosac.data.reading import Reading
from tosac.data.replay import recorded
from tosac.firmware.methods import with_methods_in_c
from tosac.firmware.names import c_name, check_method_names
from tosac.frontend.capture.methods import Originals
from tosac.frontend.importing.methods import import_methods
from tosac.ir.arrays import dtype_name
from tosac.ir.model import Sample
from tosac.runtime.bundle import Bundle
from tosac.targets import get_target
from tosac.verify.blueprint import Blueprint
from tosac.verify.selfcheck import self_check_methods
from tosac_schemas.errors import TosacError, in_method

_USAGE = 'compile_methods takes a dict such as {"decode": (model, example_inputs, calibration)}.'
_NAME = re.compile("[A-Za-z][A-Za-z0-9_]{0,39}")
_ROUNDS_WITHOUT_DATA = 3


@guarded()
@without_full_collections()
def compile_methods(
    methods: Mapping[str, tuple[Any, ...]], *, target: str | None = None, **options: Any
) -> CompiledMethods:
    """Compile several entry points, each given as `(model, example_inputs, calibration)`, into one bundle.

    Equal weights are stored once, and a buffer that several methods use is one state. docs/methods.md has the rest.
    """
    given, chosen = _parsed(methods), _options(options)
    check_method_names(chosen.name, given, has_c="c" in chosen.formats)
    device = get_target(target, chosen.settings)
    data = {name: each[2] for name, each in given.items() if each[2] is not None}
    if data and (lacking := [name for name in given if name not in data]):
        raise TosacError(
            f"{lacking[0]} has no calibration data, and {next(iter(data))} has. Give some for each method."
        )
    exports = {name: (model, inputs, None) for name, (model, inputs, _) in given.items()}
    originals = Originals.of(exports, chosen.pixel_input, chosen.mean, chosen.std)
    models = import_methods(originals)
    for name, model in models.items():
        with in_method(name):
            check_calibration(model, [device], chosen, has_data=bool(data))
    readings = {name: Reading.for_calibration(model, chosen) for name, model in models.items()}
    with contextlib.ExitStack() as stack:
        samples: dict[str, Iterable[Sample]] = {}
        for name, each in data.items():
            read = Samples(each, models[name].signature, chosen, readings[name])
            samples[name] = stack.enter_context(recorded(read)) if isinstance(each, Iterator) else read
        examples = {name: [model.example] * _ROUNDS_WITHOUT_DATA for name, model in models.items() if model.example}
        state_dtypes = [dtype_name(state.initial.dtype) for model in models.values() for state in model.states]
        calls = Schedule(samples or examples, state_dtypes)
        shared = compile_together(models, device, calls if data else None, chosen)
        return _finished(shared, originals, calls, chosen, readings)


def _parsed(methods: object) -> dict[str, tuple[Any, ...]]:
    if not isinstance(methods, Mapping) or not methods:
        raise TosacError(_USAGE)
    for name, each in methods.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise TosacError(f"{name!r} cannot name a method in C. Use a letter, then up to 39 letters, digits or _.")
        if not isinstance(each, tuple | list) or not 1 <= len(each) <= 3:
            raise TosacError(f"The method {name} is not a tuple of up to three items. {_USAGE}")
    if len({c_name("", name) for name in methods}) < len(methods):
        raise TosacError(f"Two of {', '.join(methods)} differ only in case or underscores, which C loses. Rename one.")
    return {name: (*each, None, None)[:3] for name, each in methods.items()}


def _options(given: Mapping[str, Any]) -> Options:
    if "calibration" in given:
        raise TosacError(f"Each method has its own calibration data. {_USAGE}")
    options = Options.parse(given)
    if options.has_a_goal:
        raise TosacError(
            "metric= and min_sqnr_db= would give each method other weights. "
            "Find the precisions with tosac.compile on one method, and pass them as overrides= or activations=."
        )
    if options.tie:
        raise TosacError("tie= is for one method. Keep a state that methods share in a buffer, from register_buffer.")
    if "pte" in options.formats:
        raise TosacError("In a .pte file each delegate holds its own weights. Use the format c, which shares them.")
    return options


def _finished(
    shared: Shared, originals: Originals, calls: Iterable[Call], options: Options, readings: Mapping[str, Reading]
) -> CompiledMethods:
    blueprints = {name: Blueprint.of(build, originals.each[name]) for name, build in shared.builds.items()}
    bundles: dict[str, Bundle] = {}
    for name, build in shared.builds.items():
        named = replace(build.analysis, options=replace(options, name=c_name(options.name, name)))
        with in_method(name):
            bundles[name] = readings[name].noted_in(with_formats(build._replace(analysis=named), leaves_out_c=True))
    if options.check:
        count = sum(samples_to_keep(build.analysis.graph, for_a_search=False) for build in shared.builds.values())
        builds = {name: build._replace(bundle=bundles[name]) for name, build in shared.builds.items()}
        bundles = self_check_methods(builds, blueprints, originals.start, list(itertools.islice(calls, count)))
    bundle = merged(bundles, shared)
    bundle = with_methods_in_c(bundle, options.name, shared) if "c" in options.formats else bundle
    for concern in bundle.manifest.warnings:
        warn(concern)
    return CompiledMethods(bundle.sealed(), blueprints=blueprints, originals=originals)

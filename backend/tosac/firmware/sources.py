"""The files that firmware is built from. docs/firmware.md describes them, with the pages that it links to."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tosac.compiler.build import Build, MethodBuild
from tosac.compiler.options import Options
from tosac.compiler.streaming import first_values
from tosac.firmware.camera import images_of
from tosac.firmware.cmake import cmake_lists
from tosac.firmware.constants import Constants
from tosac.firmware.names import c_name, check_identifiers
from tosac.firmware.neutron import SCRIPT, cmake_step, step_files, unconverted_of
from tosac.firmware.port_types import PortTypes
from tosac.firmware.rendering import as_files, render
from tosac.firmware.resolver import resolver_header
from tosac.firmware.symbols import MethodSymbols, ModelSymbols
from tosac.firmware.synthetic import make_self_test
from tosac.firmware.validation import validation_sources
from tosac.runtime.bundle import Bundle
from tosac.targets.base import Target
from tosac.targets.boards import Sections
from tosac_schemas.errors import in_method
from tosac_schemas.manifest import Firmware


class Sources(NamedTuple):
    files: dict[str, bytes]
    notes: dict[str, list[str]]  # by method
    firmware: Firmware | None  # for the manifest, unless an interpreter runs the model


def c_sources(options: Options, build: Build, bundles: Mapping[str, Bundle]) -> Sources:
    """`bundles` are by method, and each method must have a form for the device."""
    name = options.name
    model = ModelSymbols(name, build.program, sections_of(build.target))
    constants = Constants(build.program, options.c_weights)
    methods = []
    by_method = {}
    notes = {}
    for method_name, device in build.program.runnable.items():
        with in_method(method_name):
            method = MethodSymbols(c_name(name, method_name), device, model)
            types = PortTypes(build, method_name, method, options.leaves_precision_open)
            built = build.methods[method_name]
            by_method[method_name] = _sources_of(method, model, types, built, bundles[method_name], constants)
        methods.append(method)
        notes[method_name] = list(_notes(method, build.methods[method_name], by_method[method_name]))
        if types.widened:
            notes[method_name].append(
                f"In C, {types.widened}. So {method.name}_data.h stops the build until the firmware defines "
                f"{model.name.upper()}_TYPED_PORTS, to say that it takes no port for int8."
            )
    check_identifiers(by_method)

    texts = {}
    if model.has_named_methods:
        texts[f"{model.name}_shared.h"] = render("shared.h", model.name, model=model)
        texts[f"{model.name}_data.h"] = render("all_methods.h", model.name, model=model, methods=methods)
        texts[f"{model.name}_data.c"] = constants.render(f"{model.name}_data.c", "shared.c", model.name, model=model)
    for own in by_method.values():
        texts |= own
    if model.calls_the_npu:
        for template in ("async.h", "async.c"):
            texts[f"async/{model.name}_{template}"] = render(template, model.name, methods=methods)
    calls_the_driver = any(method.device.takes_a_driver for method in methods)
    c_files = sorted(file for file in texts if file.endswith(".c"))
    lists = cmake_lists(model.name, c_files, constants.binaries, calls_the_driver)
    unconverted = list(filter(None, map(unconverted_of, methods)))
    lists += cmake_step(model.name, unconverted)
    firmware = None
    if not any(method.device.is_interpreted for method in methods):
        for_validation, firmware = validation_sources(model, dict(zip(by_method, methods, strict=True)), build, texts)
        texts |= for_validation
    files = as_files(texts, build.target.name) | {"CMakeLists.txt": lists.encode()}
    files |= {binary.name: binary.data for binary in constants.binaries}
    files |= step_files(model.name, unconverted)
    return Sources(files, notes, firmware)


def sections_of(target: Target) -> Sections:
    """The board's, with `weights` for the memory that they were compiled for."""
    board = target.settings.board
    if board is None:
        return Sections()
    if target.weights_in_sram:
        return board.sections.model_copy(update={"weights": board.sections.weights_in_sram})
    return board.sections


def _sources_of(
    method: MethodSymbols,
    model: ModelSymbols,
    types: PortTypes,
    build: MethodBuild,
    bundle: Bundle,
    constants: Constants,
) -> dict[str, str]:
    device = method.device
    test = make_self_test(build, device)
    images = images_of([each.port for each in device.inputs], bundle.manifest.program)
    is_for_micro = device.is_interpreted and build.target.micro
    is_wanted = {
        "data.h": True,
        "data.c": True,
        "invoke.c": not device.is_interpreted,
        "micro.h": is_for_micro,
        "selftest.c": test is not None,
        "camera.h": bool(images),
    }
    texts = {}
    for template in filter(is_wanted.get, is_wanted):
        file = f"{method.name}_{template}"
        texts[file] = constants.render(
            file, template, method.name, model=model, method=method, types=types, test=test, images=images
        )
    digest = None
    if unconverted := unconverted_of(method):
        digest = unconverted.digest
        text = render("neutron/tflite.c", method.name, model=model, method=method, types=types, digest=digest)
        texts[f"neutron/{method.name}_tflite.c"] = text
    if is_for_micro:
        texts[f"{method.name}_resolver.h"] = resolver_header(method.name, device, digest)
    return texts


def _notes(method: MethodSymbols, build: MethodBuild, sources: dict[str, str]) -> Iterator[str]:
    analysis = build.lowered.analysis
    starts = first_values(analysis.model, analysis.ties)
    buffers = {state.name for state in analysis.model.states}
    for tie in analysis.ties:
        if tie.name not in buffers and starts[tie.input].any():
            yield f"In C, {tie.name} starts from the example input's value. That is not zero, and the sources hold it."
    if unconverted_of(method):
        yield f"The C sources hold no model until NXP's converter has run. CMakeLists.txt does that, by {SCRIPT}."
    if f"{method.name}_selftest.c" not in sources:
        yield (
            "The model does not run on noise, and the sources must not hold your data, "
            f"so {method.name} has no self-test."
        )

"""The files that firmware is built from. docs/firmware.md describes them."""

import importlib.resources
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from tosac.compiler.device import OnDevice
from tosac.compiler.packaging import Build
from tosac.compiler.streaming import first_values
from tosac.firmware import spelling
from tosac.firmware.camera import camera_header
from tosac.firmware.cmake import cmake_lists
from tosac.firmware.functions import Externs
from tosac.firmware.resolver import resolver_header
from tosac.firmware.sections import needs_sram
from tosac.firmware.split import split_unit
from tosac.firmware.synthetic import SelfTest, make_self_test
from tosac.firmware.units import PORT_HEADER, Common, Unit, check_ports
from tosac.runtime.bundle import Bundle
from tosac.runtime.ports import encode
from tosac.runtime.streams import Probe
from tosac.targets import target_class
from tosac.targets.base import CGlue
from tosac.targets.custom_operators import custom_codes
from tosac_schemas.errors import TosacError, Unsupported
from tosac_schemas.manifest import Partition

_SHARED = (PORT_HEADER, "tosac_cpu.h", "tosac_camera.h", "tosac_state.h")


class Sources(NamedTuple):
    texts: dict[str, str]
    needed: list[str]  # the files to build
    model: Unit
    notes: list[str]


def with_c_sources(bundle: Bundle, name: str, build: Build) -> Bundle:
    texts, needed, _, notes = sources_of(bundle, spelling.prefix(name), build, None, {})
    return with_library(bundle.with_notes(*notes), spelling.prefix(name), texts, needed)


def sources_of(
    bundle: Bundle, name: str, build: Build, common: Common | None, blobs: Mapping[int | None, Mapping[str, bytes]]
) -> Sources:
    """A method has `common`, and `blobs` in place of each partition's own, or under None of its one file's."""
    manifest = bundle.manifest
    is_whole = len(manifest.program.steps) == len(manifest.partitions) == 1
    steps = {step.partition: step for step in manifest.program.steps if step.partition is not None}
    names = {index: name if is_whole else f"{name}_partition{index}" for index in steps}
    c_glue = target_class(manifest.target).c_glue
    glues = {index: c_glue(own, manifest.partitions[index], bundle.files_of(index)) for index, own in names.items()}
    device = None if is_whole else _in_c(build)
    if device:
        check_ports((*device.joined.inputs, *device.joined.outputs))
        ports = dict(enumerate(device.joined.inputs))
    else:
        ports = dict(zip(steps[0].inputs, manifest.partitions[0].inputs, strict=True))
    starts = first_values(build.analysis.model, build.analysis.ties)
    test = make_self_test(bundle, build.analysis, ports)
    owners = [name, common.model] if common else [name]

    def placed(unit: Unit, partition: int | None) -> Unit:
        return replace(
            unit,
            glue=replace(unit.glue, blobs={**unit.glue.blobs, **blobs.get(partition, {})}),
            enclosing=[owner for owner in owners if owner != unit.name],
            needs_sram=needs_sram(manifest),
            common=common,
            has_shared_states=bool(common) and unit.name == name,
        )

    units = []
    for index, step in steps.items():
        own_starts = {number: starts[slot] for number, slot in enumerate(step.inputs) if slot in starts}
        probe = test.probes[index] if test else None
        unit = _partition_unit(names[index], manifest.partitions[index], glues[index], own_starts, probe)
        units.append(placed(unit, index))
    model = placed(split_unit(name, bundle, device, starts, test, common), None) if device else units[0]
    texts = {file: text for unit in (*units, model) for file, text in unit.files.items()}
    texts |= camera_header(model, manifest.program)
    needed = [file for file in model.files if file.endswith(".c")]
    if device and device.arena:
        needed += [f"{unit.name}_data.c" for unit in units]
    return Sources(texts, needed, model, list(_notes(name, build, starts, test)))


def _in_c(build: Build) -> OnDevice:
    """Sources for the partitions alone would not be the model."""
    device = build.device
    if isinstance(device, OnDevice) and (device.arena or device.file):
        return device
    if isinstance(device, Unsupported):
        raise TosacError(no_whole_form(device))
    if device is None:
        raise TosacError("C sources need Vela's output or a .tflite file. Choose an Ethos-U or TFLite target.")
    raise TosacError(
        f"{build.target.name} cannot run this model's CPU operators, so it has no C sources. "
        "Choose tflite-micro, which has kernels for them, or leave out the format c."
    )


def no_whole_form(cause: Unsupported) -> str:
    return (
        f"The model cannot run on the device as a whole: {cause.reason}. "
        "Move that step out of the model, or leave out the formats c and tflite to get the partitions alone."
    )


def _notes(name: str, build: Build, starts: Mapping[int, Tensor], test: SelfTest | None) -> Iterator[str]:
    for tie in build.analysis.ties:
        if tie.name in build.analysis.options.tie and starts[tie.input].any():
            yield f"In C, {tie.name} starts from the example input's value. That is not zero, and the sources hold it."
    if test is None:
        yield f"The model does not run on noise, and the sources must not hold your data, so {name} has no self-test."


def with_library(bundle: Bundle, name: str, texts: Mapping[str, str], needed: Sequence[str]) -> Bundle:
    lists = cmake_lists(name, sorted(needed), calls_the_driver=any(file.endswith("_invoke.c") for file in needed))
    return _with_texts(bundle, texts).with_files({"CMakeLists.txt": lists.encode()})


def with_one_file(bundle: Bundle, name: str, device: OnDevice, has_c: bool) -> Bundle:
    """A split model's .tflite file, and its resolver."""
    assert device.file
    file, name = device.file, spelling.prefix(name)
    path, resolver, customs = name + file.suffix, f"{name}_resolver.h", custom_codes(file.graph)
    if customs:
        places = (f"{op.origin.node} ({op.origin.source})" for op in customs)
        lacking = f"TFLite Micro has no builtin for {', '.join(dict.fromkeys(places))}"
        if not has_c and not device.arena:
            return bundle.with_notes(
                f"{lacking}. The format c gives one file for the whole model, with kernels for those."
            )
        bundle = bundle.with_notes(f"{lacking}. {path} needs the kernels that {resolver} registers for those.")
    bundle = bundle.with_files({path: file.data}).with_notes(*(note.format(tflite=path) for note in file.notes))
    bundle = bundle.with_notes(f"{path} holds the whole model.")
    return _with_texts(bundle, {resolver: resolver_header(name, file, Externs(name, device.joined.graph))})


def _with_texts(bundle: Bundle, files: Mapping[str, str]) -> Bundle:
    """With the shared headers that they include."""
    banner = f"/* Generated by tosac for {bundle.manifest.target}. Compile the model again instead of editing this. */"
    texts = {file: f"{banner}\n{text}\n" for file, text in files.items()}
    for shared in reversed(_SHARED):
        if any(f'#include "{shared}"' in text for text in texts.values()):
            texts[shared] = importlib.resources.files(__package__).joinpath(shared).read_text("utf-8")
    return bundle.with_files({file: text.encode() for file, text in texts.items()})


def _partition_unit(
    name: str, partition: Partition, glue: CGlue, starts: Mapping[int, Tensor], test: Probe | None
) -> Unit:
    check_ports((*partition.inputs, *partition.outputs))
    initial = {number: encode(tensor, partition.inputs[number]) for number, tensor in starts.items()}
    feeding = {port.state: number for number, port in enumerate(partition.outputs) if port.state}
    states = [(number, feeding[port.state]) for number, port in enumerate(partition.inputs) if port.state in feeding]
    for first, second in states:
        ends = partition.inputs[first], partition.outputs[second]
        if ends[0].model_copy(update={"name": ends[1].name, "valid_range": ends[1].valid_range}) != ends[1]:
            raise TosacError(f"The state {ends[0].state} shares its new value with another. Keep only one of them.")
    return Unit(name, {"input": partition.inputs, "output": partition.outputs}, glue, states, initial, test)

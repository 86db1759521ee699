"""The packages, built as their tools would. Only Arduino's builder is the real one: stand_ins/ has the rest."""

import os
import re
import select
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import tosac
from firmware_rig import kept_bytes, run_job, run_tool, streams_in
from several_methods import Talker, talking
from toolkit import KEEP_ON_THE_HOST, U55, Net, OnTheHost, build, draw, settled

STAND_INS = Path(__file__).with_name("stand_ins")
PACKAGES = ["zephyr", "cmsis", "arduino"]
QEMU = ["qemu-system-arm", "-M", "mps3-an547", "-display", "none", "-monitor", "none", "-nic", "none", "-no-reboot"]
IMAGES = draw((1, 3, 8, 8))


def saved(compiled, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages") / "my bundle"
    compiled.save(folder)
    return folder


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """Two split methods with state, on a U65, which needs fast memory."""
    _, methods = talking(Talker(lambda x: x.sort().values))
    options = {"formats": PACKAGES, "activations": "int8", "check": False}
    return saved(tosac.compile_methods(methods, target="ethos-u65-256", **options), tmp_path_factory)


@pytest.fixture(scope="module")
def ears(tmp_path_factory):
    """A whole model whose weights are a binary file, and must lie in SRAM."""
    options = {"formats": PACKAGES, "c_weights": "file", "vela": tosac.VelaOptions(memory_mode="Sram_Only")}
    model = settled(nn.Linear(64, 64))
    return saved(build(model, draw((1, 64)), U55, npu_compiler=True, name="ears", **options), tmp_path_factory)


@pytest.fixture(scope="module")
def eyes(tmp_path_factory):
    """With no NPU, with float arithmetic that a compiler could fuse, and with a name that is not fit for any tool."""
    model = settled(Net(lambda layer, own, x: own(layer(x)), nn.Conv2d(3, 4, 3), OnTheHost(lambda x: x * x + x)))
    options = {"formats": PACKAGES, "overrides": KEEP_ON_THE_HOST, "c_weights": "file", "mean": 0.5, "std": 0.25}
    name = '"Eyes": ${} #\n'
    return saved(build(model, IMAGES, "cortex-m55", npu_compiler=True, name=name, **options), tmp_path_factory)


def printed_by(program, bundle, **environment):
    """The functional model plays the NPU for stand_ins/piped_driver.c."""
    lines = []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(program, env=os.environ | environment, **pipes) as process:
        for line in map(bytes.decode, process.stdout):
            if not line.startswith("job "):
                lines.append(line)
                continue
            commands, weights, scratch = map(bytes.fromhex, line.split(" ")[1:])
            (raw,) = (each for each in streams_in(bundle) if (each.command_stream, each.weights) == (commands, weights))
            process.stdin.write(run_job(raw, scratch, kept_bytes(bundle)))
            process.stdin.flush()
    return "".join(lines)


def assert_passed(text, *methods):
    for name in methods:
        assert f"{name}: the self-test's largest error, in steps: 0\n{name}: the inference returned 0\n" in text


class Pipes:
    """A link to a program's stdin and stdout."""

    timeout = 0

    def __init__(self, process):
        self.process = process

    def read(self, size):
        is_ready, _, _ = select.select([self.process.stdout], [], [], self.timeout)
        return self.process.stdout.read(size) if is_ready else b""

    def write(self, data):
        self.process.stdin.write(data)


def assert_validates(bundle, command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            assert tosac.validate_on_device(bundle, IMAGES[:2], device=Pipes(process), timeout=60).passed
        finally:
            process.kill()


def section_of(symbol, file, tools=""):
    table = run_tool(f"{tools}objdump", "-t", file, folder=".")
    return re.search(rf" (\.\S+)\s+\w+ +{symbol}$", table, re.MULTILINE)[1]


def with_zephyr(bundle, folder, *settings, more=()):
    """The path of the bundle's example, once it is built."""
    given = [f"-DCONFIG_{setting}" for setting in settings]
    given += [f"-DZephyr_DIR={STAND_INS / 'zephyr'}", f"-DMORE_MODULES={';'.join(map(str, more))}"]
    run_tool("cmake", "-S", bundle / "zephyr/example", "-B.", *given, folder=folder)
    run_tool("cmake", "--build", ".", folder=folder)
    return folder / "app"


def test_zephyr_runs_each_method_and_sets_the_drivers_regions(talker, tmp_path):
    app = with_zephyr(talker, tmp_path, "TOSAC_MODEL=y", "ETHOS_U=y")
    text = printed_by(app, talker, FAST_MEMORY_BYTES="400000")
    assert_passed(text, "model_listen", "model_speak")
    assert "regions 3 3 3 0\n" in text
    assert "CONFIG_ETHOS_U65_256=y" in (talker / "zephyr/example/prj.conf").read_text()

    text = printed_by(app, talker)
    assert "fast-memory-region" in text and "self-test" not in text


def linked_into(folder, **regions):
    """The symbols of a build's objects, by the modules' parts of the linker script."""
    regions["REST (rwx)"] = 0
    memory = "\n".join(f"{name} : ORIGIN = {origin}, LENGTH = 1M" for name, origin in regions.items())
    sections = (folder / "linker_sections.ld").read_text()
    (folder / "all.ld").write_text(f"MEMORY {{ {memory} }}\nSECTIONS {{ {sections} }}")
    run_tool("ld", "-Tall.ld", "--unresolved-symbols=ignore-all", *folder.rglob("*.c.o"), "-o", "placed", folder=folder)
    return run_tool("nm", "placed", folder=folder)


def test_zephyr_puts_weights_in_ram_or_in_a_region(ears, tmp_path):
    app = with_zephyr(ears, tmp_path, "TOSAC_EARS=y", "ETHOS_U=y")
    text = printed_by(app, ears)
    assert_passed(text, "ears")
    assert "regions 0 0 0 0\n" in text
    assert [section_of(name, app) for name in ("ears_weights", "ears_commands", "arena")] == [".data", ".data", ".bss"]

    with_zephyr(ears, tmp_path, "TOSAC_EARS_WEIGHTS_REGION=SLOW", "TOSAC_EARS_ARENA_REGION=FAST")
    symbols = linked_into(tmp_path, SLOW=0x5000000, FAST=0x6000000)
    assert re.search(r"0500\w{4} . ears_weights\n", symbols) and re.search(r"06000000 . arena\n", symbols)
    with pytest.raises(AssertionError, match="CONFIG_TOSAC_EARS_ARENA_REGION names no memory region"):
        linked_into(tmp_path, SLOW=0x5000000)


def test_zephyr_takes_two_models_and_serves_validation(eyes, ears, tmp_path):
    app = with_zephyr(eyes, tmp_path, "TOSAC_EYES=y", "TOSAC_EYES_VALIDATE=y", "TOSAC_EARS=y", "ETHOS_U=y", more=[ears])
    assert " ears_start\n" in run_tool("nm", app, folder=tmp_path)
    assert_validates(eyes, [app])


def test_two_memory_modes_cannot_share_a_driver(talker, ears, tmp_path):
    headers = ["-include", talker / "cmsis/model_regions.h", "-include", ears / "cmsis/ears_regions.h"]
    with pytest.raises(AssertionError, match="ears was compiled for Sram_Only, and another model"):
        run_tool("cc", *headers, "-E", "-xc", os.devnull, folder=tmp_path)


def with_cmsis(layers, folder, *flags):
    """As the toolbox has it, a layer's paths, macros and global headers hold for every file."""
    sources, group_names = [], []
    for path in layers:
        layer = yaml.safe_load(path.read_text())["layer"]
        flags += tuple(f"-I{path.parent / each}" for each in layer.get("add-path", ()))
        flags += tuple(f"-D{macro}" for macro in layer.get("define", ()))
        for group in layer["groups"]:
            group_names.append(group["group"])
            flags += tuple(
                flag for each in group.get("misc", ()) if each["for-compiler"] == "GCC" for flag in each["C"]
            )
            for file in group["files"]:
                assert (path.parent / file["file"]).exists()
                if file.get("category") == "preIncludeGlobal":
                    flags += ("-include", path.parent / file["file"])
                elif file["file"].endswith(".c"):
                    sources.append(path.parent / file["file"])
    assert len(set(group_names)) == len(group_names)
    (folder / "board.c").write_text("int app_main(void);\nint main(void) { return app_main(); }\n")
    strict = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", f"-I{STAND_INS}"]
    run_tool("cc", *strict, *flags, *sources, "board.c", "-lm", "-o", "app", folder=folder)
    return folder / "app"


def test_cmsis_layers_build_and_leave_a_boards_own_regions(talker, eyes, tmp_path):
    layers = [talker / "cmsis/model.clayer.yml", talker / "cmsis/model_example.clayer.yml"]
    layers += [eyes / "cmsis/eyes.clayer.yml", eyes / "cmsis/eyes_validate.clayer.yml"]
    (tmp_path / "uart.c").write_text(
        '#include "eyes_validate.h"\nint tosac_read_byte(void) { return 0; }\n'
        "void tosac_write_byte(uint8_t byte) { (void)byte; }\n"
    )
    driver = [STAND_INS / "piped_driver.c", STAND_INS / "async_driver.c"]
    app = with_cmsis(layers, tmp_path, "-DNPU_QCONFIG=1", "uart.c", *driver)
    text = printed_by(app, talker, FAST_MEMORY_BYTES="400000")
    assert_passed(text, "model_listen", "model_speak")
    assert "regions 1 3 3 0\n" in text
    assert " eyes_validate\n" in run_tool("nm", app, folder=tmp_path)


def test_the_example_of_a_model_with_no_self_test_and_nothing_on_the_npu(tmp_path):
    samples = [(x @ x.T + torch.eye(8),) for (x,) in draw((8, 8))]
    compiled = build(settled(torch.linalg.cholesky), samples, U55, npu_compiler=True, formats="cmsis")
    compiled.save(tmp_path / "bundle")
    declaration = re.search(r"extern (int model_op_.*);", (tmp_path / "bundle/model_data.h").read_text())[1]
    (tmp_path / "own.c").write_text(f"{declaration} {{ (void)x0; (void)y0; return 7; }}\n")
    layers = [tmp_path / "bundle/cmsis/model.clayer.yml", tmp_path / "bundle/cmsis/model_example.clayer.yml"]
    assert printed_by(with_cmsis(layers, tmp_path, "own.c"), tmp_path / "bundle") == "model: the inference returned 7\n"


def with_arduino(sketch, libraries, folder):
    """The libraries are installed away from their bundles, as users do."""
    if not shutil.which("arduino-builder") or not shutil.which("arm-none-eabi-g++"):
        pytest.skip("apt-get install arduino-builder gcc-arm-none-eabi libstdc++-arm-none-eabi-newlib")
    for library in libraries:
        shutil.copytree(library, folder / "libraries" / library.name, dirs_exist_ok=True)
    (folder / "built").mkdir(exist_ok=True)
    hardware = ["-hardware", "/usr/share/arduino-builder", "-hardware", STAND_INS / "arduino", "-tools", "/usr/bin"]
    places = ["-libraries", folder / "libraries", "-build-path", folder / "built"]
    run_tool("arduino-builder", *hardware, *places, "-fqbn", "stand_in:arm:an547", sketch, folder=folder)
    return folder / "built/sketch.elf"


def test_the_arduino_examples_run_on_qemu(eyes, tmp_path):
    library = eyes / "arduino/tosac_eyes"
    program = with_arduino(library / "examples/SelfTest/SelfTest.ino", [library], tmp_path)
    assert_passed(run_tool(*QEMU, "-serial", "stdio", "-kernel", program, folder=tmp_path), "eyes")

    program = with_arduino(library / "examples/Validate/Validate.ino", [library], tmp_path)
    assert_validates(eyes, [*QEMU, "-serial", "stdio", "-kernel", program])


def test_an_arduino_sketch_takes_an_npus_model_beside_another(ears, eyes, tmp_path):
    sketch = shutil.copytree(ears / "arduino/tosac_ears/examples/SelfTest", tmp_path / "SelfTest")
    (sketch / "Other.ino").write_text(
        "#include <eyes_settings.h>\n#define EYES_TYPED_PORTS\n#include <eyes_camera.h>\n#include <ears_async.h>\n"
    )
    driver = tmp_path / "driver"
    driver.mkdir()
    for name in ("ethosu_driver.h", "async_driver.c"):
        shutil.copy(STAND_INS / name, driver)
    regions = (ears / "cmsis/ears_regions.h").read_text()
    (driver / "piped_driver.c").write_text(regions + (STAND_INS / "piped_driver.c").read_text())

    libraries = [ears / "arduino/tosac_ears", eyes / "arduino/tosac_eyes", driver]
    program = with_arduino(sketch / "SelfTest.ino", libraries, tmp_path)
    assert section_of("ears_weights", program, "arm-none-eabi-") == ".data"
    assert list((tmp_path / "built/libraries/tosac_eyes").glob("eyes_invoke.c.o"))
    assert "NPU_QCONFIG=0, NPU_REGIONCFG_0=0" in str(tosac.load(ears).report)


@pytest.fixture(scope="module")
def in_external_flash(tmp_path_factory):
    model = settled(nn.Sequential(nn.Linear(64, 64), OnTheHost(lambda layer, x: layer(x), nn.Linear(64, 2))))
    options = {"formats": PACKAGES, "overrides": KEEP_ON_THE_HOST, "board": "alif-e7-hp-ospi"}
    return saved(build(model, draw((1, 64)), None, npu_compiler=True, **options), tmp_path_factory)


def test_zephyr_wants_a_region_for_each_of_a_kits_sections(in_external_flash, tmp_path):
    with pytest.raises(AssertionError, match=r"(?s)nn_model_ext_flash.*CONFIG_TOSAC_MODEL_WEIGHTS_REGION"):
        with_zephyr(in_external_flash, tmp_path, "TOSAC_MODEL=y", "ETHOS_U=y")
    with pytest.raises(AssertionError, match="CONFIG_TOSAC_MODEL_ARENA_REGION"):
        with_zephyr(in_external_flash, tmp_path, "TOSAC_MODEL_WEIGHTS_REGION=OSPI")
    with_zephyr(in_external_flash, tmp_path, "TOSAC_MODEL_NO_KIT_SECTIONS=y")
    symbols = linked_into(tmp_path, OSPI=0x5000000)
    assert re.search(r"0500\w{4} . model_partition0_weights\n", symbols) and re.search(r"0500\w{4} . table0\n", symbols)


def test_cmsis_and_arduino_keep_a_kits_sections(in_external_flash, tmp_path):
    layers = [in_external_flash / f"cmsis/{name}.clayer.yml" for name in ("model", "model_example")]
    app = with_cmsis(layers, tmp_path, STAND_INS / "piped_driver.c", STAND_INS / "async_driver.c")
    in_the_section = r" nn_model_ext_flash\s+\w+ +model_partition0_weights\n"
    assert re.search(in_the_section, run_tool("objdump", "-t", app, folder=tmp_path))

    source = in_external_flash / "arduino/tosac_model/src/model_data.c"
    run_tool("cc", "-DARDUINO", "-c", source, folder=tmp_path)
    assert re.search(in_the_section, run_tool("objdump", "-t", "model_data.o", folder=tmp_path))


def test_only_arduino_copies_the_weights(ears):
    holders = {each.parent.relative_to(ears).as_posix() for each in ears.rglob("ears_data.*")}
    assert holders == {".", "arduino/tosac_ears/src"}


@pytest.mark.parametrize("wanted", PACKAGES)
def test_other_targets_are_refused_before_the_model_is_read(wanted):
    with pytest.raises(
        tosac.TosacError, match=f"tflite-micro has no {wanted} format: its model runs on an interpreter"
    ):
        tosac.compile(None, None, target="tflite-micro", formats=wanted)

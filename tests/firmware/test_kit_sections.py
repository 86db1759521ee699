"""A named board's linker sections, and Alif's external flash."""

import re

import pytest
import torch
from elftools.elf.elffile import ELFFile
from torch import nn

import tosac
from c_forms import STRICT, run_tool
from several_methods import Talker, talking
from toolkit import KEEP_ON_THE_HOST, OnTheHost, draw, settled
from tosac.targets.boards import find_board

SAMPLES = draw((1, 64), count=2)
ARENA = """
#include "model_data.h"
TOSAC_ALIGNED uint8_t arena[MODEL_ARENA_BYTES] MODEL_ARENA_ATTRIBUTES;
"""


def build(board, **options):
    model = settled(nn.Sequential(nn.Linear(64, 64), OnTheHost(lambda layer, x: layer(x), nn.Linear(64, 2))))
    options |= {"overrides": KEEP_ON_THE_HOST, "activations": "int8", "check": False, "formats": "c"}
    return tosac.compile(model, SAMPLES[0], board=board, calibration=SAMPLES, **options)


def sections_in(folder, *flags):
    """Of the NPU's weights, the CPU's tables and the firmware's arena."""
    (folder / "arena.c").write_text(ARENA)
    command = [*STRICT, *flags, "-mcpu=cortex-m55", "-nostdlib", "-r", *folder.glob("*.c"), "-o", "all.o"]
    run_tool("arm-none-eabi-gcc", *command, folder=folder)
    with (folder / "all.o").open("rb") as file:
        elf = ELFFile(file)
        symbols = elf.get_section_by_name(".symtab").iter_symbols()
        objects = [symbol for symbol in symbols if symbol["st_info"]["type"] == "STT_OBJECT"]
        names = {symbol.name: elf.get_section(symbol["st_shndx"]).name for symbol in objects}
    return [
        " ".join({section for name, section in names.items() if name.endswith(ending)})
        for ending in (("_weights", "_commands"), "table0", "arena")
    ]


@pytest.mark.parametrize(
    ("board", "c_weights", "sections"),
    [
        ("alif-e7-he", "array", ["nn_model", ".rodata", ".bss.NoInit.activation_buf_sram"]),
        ("alif-e8-ospi", "file", ["nn_model_ext_flash", "nn_model_ext_flash", ".bss.NoInit.activation_buf_sram"]),
        ("corstone-320", "array", ["network_model_sec", ".rodata", ".bss.tensor_arena"]),
        ("ra8p1", "array", [".rodata", ".rodata", ".bss"]),
        ({"base": "himax-we2", "sections": {"weights": ".xip"}}, "array", [".xip", ".rodata", ".bss.NoInit"]),
    ],
)
def test_a_board_places_the_model_and_the_arena(board, c_weights, sections, tmp_path):
    build(board, c_weights=c_weights).save(tmp_path)
    assert sections_in(tmp_path) == sections


def test_the_firmware_has_the_last_word(tmp_path):
    build("alif-e7-hp-ospi").save(tmp_path)
    own = [f'-DMODEL_{what}_ATTRIBUTES=__attribute__((section("{what}")))' for what in ("DATA", "CPU_DATA", "ARENA")]
    assert sections_in(tmp_path, *own) == ["DATA", "CPU_DATA", "ARENA"]
    for macro in ("TOSAC_NO_KIT_SECTIONS", "__ZEPHYR__"):
        assert sections_in(tmp_path, f"-D{macro}") == [".rodata", ".rodata", ".bss"]


def test_a_linker_script_that_lacks_the_section_is_refused(tmp_path):
    build("alif-e7-hp").save(tmp_path)

    def link(patterns, *flags):
        script = f"SECTIONS {{ .flash 0x80000000 : {{ *(.text* .rodata* {patterns}) }} }}"
        (tmp_path / "own.ld").write_text(script)
        flags = [*flags, "-mcpu=cortex-m55", "-nostdlib", "-Town.ld", "-Wl,--gc-sections,-e,model_reset"]
        run_tool("arm-none-eabi-gcc", *flags, "-umodel_partition0_weights", "model_data.c", folder=tmp_path)

    link("nn_model")
    link("", "-DTOSAC_NO_KIT_SECTIONS")
    with pytest.raises(AssertionError, match=r"lacks\.nn_model\.so_define\.TOSAC_NO_KIT_SECTIONS"):
        link("")


@pytest.mark.parametrize(("board", "sections"), [("mcxn94x", [".model"]), ("imxrt700", [".modeldata", "NonCacheable"])])
def test_a_linker_script_that_lacks_nxps_sections_is_refused(board, sections, tmp_path):
    """As in NXP's scripts, the model's output section has the very name that an orphan would get."""
    options = {"activations": "int8", "check": False, "formats": "c"}
    tosac.compile(settled(nn.Linear(64, 64)), SAMPLES[0], board=board, calibration=SAMPLES, **options).save(tmp_path)
    (tmp_path / "arena.c").write_text(ARENA.replace("MODEL_ARENA_BYTES", "64"))
    digest = re.search(r"CONVERTED_FROM != (\w+)", (tmp_path / "neutron/model_tflite.c").read_text())[1]
    (tmp_path / "model_converted.h").write_text(f"#define MODEL_CONVERTED_FROM {digest}\n")
    (tmp_path / "model_converted.inc").write_text("1, 2, 3")
    sources = ["arena.c", "-I.", "model_data.c", *tmp_path.glob("neutron/*.c")]

    def link(named, *flags):
        outputs = " ".join(f".{each.strip('.')} : {{ *({each}) }}" for each in named)
        (tmp_path / "own.ld").write_text(f"SECTIONS {{ .text 0x8000 : {{ LONG(0) *(.text* .rodata*) }} {outputs} }}")
        flags = [*flags, "-mcpu=cortex-m33", "-nostdlib", "-Town.ld", "-Wl,--gc-sections,--fatal-warnings,-e,0"]
        run_tool("arm-none-eabi-gcc", *STRICT, *flags, "-umodel_tflite", "-uarena", *sources, folder=tmp_path)

    link(sections)
    link([], "-DTOSAC_NO_KIT_SECTIONS")
    for lacking in sections:
        with pytest.raises(AssertionError, match=rf"lacks\.{lacking}\.so_define\.TOSAC_NO_KIT_SECTIONS"):
            link([each for each in sections if each != lacking])


def test_methods_share_the_sections(tmp_path):
    options = {"formats": "c", "check": False, "activations": "int8"}
    tosac.compile_methods(talking(Talker())[1], board="alif-e8-ospi", **options).save(tmp_path)
    assert sections_in(tmp_path)[::2] == ["nn_model_ext_flash", ".bss.NoInit.activation_buf_sram"]


@pytest.mark.parametrize(
    ("board", "mode", "section"), [("psoc-edge-e84", None, ".cy_socmem_data"), ("alif-e7-hp", "Sram_Only", "ifm")]
)
def test_weights_in_sram_are_never_placed_unasked(board, mode, section, tmp_path):
    build(board, vela=tosac.VelaOptions(memory_mode=mode)).save(tmp_path)
    with pytest.raises(AssertionError, match=f"Define MODEL_DATA_ATTRIBUTES.*kit's is {section}"):
        sections_in(tmp_path)


@pytest.mark.parametrize("board", ["alif-e7-hp", "alif-e7-he", "alif-e8"])
def test_external_flash_is_slower_and_is_advised_where_it_would_help(board):
    assert build(f"{board}-ospi").report.cycles > build(board).report.cycles
    with pytest.raises(tosac.TosacError, match=f"--board {board}-ospi"):
        build({"base": board, "flash": 1000})


def test_a_model_beyond_the_mram_fits_the_external_flash():
    table, index = settled(nn.Embedding(4700, 1024)), torch.tensor([[7]])
    model = nn.Sequential(table, settled(nn.Linear(1024, 1))).eval()
    options = {"calibration": [index], "activations": "int8", "check": False}
    with pytest.raises(tosac.TosacError, match=r"of flash on alif-e7-hp:.*--board alif-e7-hp-ospi"):
        tosac.compile(model, index, board="alif-e7-hp", **options)
    assert tosac.compile(model, index, board="alif-e7-hp-ospi", **options).report.flash_bytes > 4700 * 1024


@pytest.mark.parametrize("board", ["alif-e8", {"base": "himax-we2", "flash": 1000}])
def test_external_flash_is_not_advised_where_the_mram_would_do_or_there_is_none(board):
    with pytest.raises(tosac.TosacError, match="of flash") as caught:
        build(board, flash_budget=1000)
    assert "external" not in str(caught.value)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"base": "alif-e9"}, "no board 'alif-e9'.*Did you mean"),
        ({"base": "alif-e8", "sections": {"weight": "x"}}, "Did you mean weights"),
        ({"base": "alif-e8", "sections": {"arena": 'x")'}}, "no section's name"),
        ({"base": "alif-e8", "sections": "x"}, "wrong at sections"),
    ],
)
def test_a_wrong_base_or_section_says_so(keys, message):
    with pytest.raises(tosac.TosacError, match=message):
        find_board(keys)

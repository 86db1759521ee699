"""The sources as a project builds them: as C++, with CMake, and against a driver that is set up rightly or wrongly."""

import shutil
from pathlib import Path

import pytest
from torch import nn

import tosac
from firmware_rig import STRICT, run_tool
from toolkit import U55, Net, build, draw, settled

USE = """
#include "model_camera.h"
#include "tosac_cpu.h"
static TOSAC_ALIGNED uint8_t arena[MODEL_ARENA_BYTES];
int main(void) { return (uintptr_t)arena % 32 || model_invoke(NULL, arena) != 7; }
"""
DRIVER = """
int ethosu_invoke_v3(void) { return 7; }
"""
PROJECT = """
cmake_minimum_required(VERSION 3.15)
project(firmware C CXX)
add_library(ethosu_core_driver driver.c)
target_include_directories(ethosu_core_driver PUBLIC .)
target_compile_definitions(ethosu_core_driver PUBLIC ETHOSU55 ETHOSU_MACS=128 PRIVATE NPU_REGIONCFG_1=${PORT})
add_subdirectory(bundle)
add_executable(main main.cc)
target_link_libraries(main model)
"""


def save(folder, **options):
    model = settled(Net(lambda layer, x: layer(x).sort().values, nn.Conv2d(3, 4, 3)))
    build(model, draw((1, 3, 8, 8)), U55, npu_compiler=True, formats="c", mean=0, std=1, **options).save(
        folder / "bundle"
    )
    (folder / "main.cc").write_text(USE)


def check_syntax(folder, *flags):
    run_tool("c++", *STRICT[1:], "-std=c++17", "-fsyntax-only", "-Ibundle", *flags, "main.cc", folder=folder)


def test_cmake_makes_one_library_and_passes_on_the_drivers_settings(tmp_path):
    save(tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "driver.c").write_text(DRIVER)
    shutil.copy(Path(__file__).with_name("ethosu_driver.h"), tmp_path)
    run_tool("cmake", "-Bbuild", "-DPORT=0", folder=tmp_path)
    run_tool("cmake", "--build", "build", folder=tmp_path)
    run_tool(tmp_path / "build/main", folder=tmp_path)
    run_tool("cmake", "-Bbuild", "-DPORT=3", folder=tmp_path)
    with pytest.raises(AssertionError, match="compiled for Shared_Sram, where NPU_REGIONCFG_1 selects the SRAM port"):
        run_tool("cmake", "--build", "build", folder=tmp_path)


def test_the_header_refuses_a_driver_that_does_not_match(tmp_path):
    save(tmp_path, vela=tosac.VelaOptions(memory_mode="Sram_Only"))
    assert '#define MODEL_MEMORY_MODE "Sram_Only"' in (tmp_path / "bundle/model_data.h").read_text()
    check_syntax(tmp_path, "-DETHOSU55", "-DETHOSU_MACS=128", "-DNPU_QCONFIG=1", "-DNPU_REGIONCFG_0=0")
    for wrong in ("ETHOSU85", "ETHOSU_MACS=256", "NPU_QCONFIG=2", "NPU_REGIONCFG_0=3", "NPU_REGIONCFG_1=2"):
        with pytest.raises(AssertionError, match="model was compiled for"):
            check_syntax(tmp_path, f"-D{wrong}")
    check_syntax(tmp_path, "-DETHOSU85", "-DTOSAC_SKIP_DRIVER_CHECKS")

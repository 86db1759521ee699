"""A bundle's C on QEMU's Cortex-M55. The driver's call stops at a breakpoint, and the functional model does the job."""

import shutil
import socket
import subprocess
from typing import NamedTuple

import pytest

from corstone import PC, Debugger, symbols_of
from firmware_rig import STRICT, run_job, run_tool, streams_in

FLAGS = ["-mcpu=cortex-m55", "-mfloat-abi=hard", "-O2", "-ffp-contract=off", "-ffunction-sections", "-fdata-sections"]
LINKER_SCRIPT = """
ENTRY(start)
SECTIONS {
    .vectors 0 : { LONG(0x20080000) LONG(start | 1) FILL(0) . = 0x400; }
    .text : { *(.text*) }
    .data 0x60000000 : { *(.rodata* .data* .bss* COMMON) }
    /DISCARD/ : { *(.ARM.exidx*) }
}
"""
MAIN = r"""
#include <string.h>
#include "ethosu_driver.h"
#include "model_data.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CALIBRATION_ROUNDS 1000000u

static TOSAC_ALIGNED uint8_t arena[MODEL_ARENA_BYTES];
static struct ethosu_driver driver = {MODEL_FAST_MEMORY_BYTES};

static uint32_t ticks(void) { return 0xFFFFFF - REGISTER(0xE000E018); }
static uint32_t spent, since;

__attribute__((noipa)) void job(const void *commands, int bytes, uint64_t *bases, const size_t *sizes)
{
    (void)commands, (void)bytes, (void)bases, (void)sizes;
}

int ethosu_invoke_v3(struct ethosu_driver *drv, const void *commands, const int bytes, uint64_t *const bases,
                     const size_t *sizes, const int count, void *user)
{
    (void)drv, (void)count, (void)user;
    spent += (ticks() - since) & 0xFFFFFF;
    job(commands, bytes, bases, sizes);
    since = ticks();
    return 0;
}

__attribute__((noipa)) void finished(int error, uint32_t instructions) { (void)error, (void)instructions; }

__attribute__((noipa)) static void test(void)
{
    const int error = (int)fminf(model_self_test(&driver, arena), 1e9f);
    for (int i = 0; i < MODEL_NUM_INPUTS; i++) {
        memcpy(arena + model_inputs[i].offset, model_test_inputs[i], model_inputs[i].bytes);
    }
    uint32_t rounds = CALIBRATION_ROUNDS;
    const uint32_t first = ticks();
    __asm__ volatile("1: subs %0, #1; bne 1b" : "+r"(rounds) : : "cc");
    since = ticks(), spent = 0;
    const float per_tick = 2.0f * CALIBRATION_ROUNDS / (float)((since - first) & 0xFFFFFF);
    const int status = model_invoke(&driver, arena);
    spent += (ticks() - since) & 0xFFFFFF;
    finished(status ? status : error, (uint32_t)((float)spent * per_tick));
}

void start(void)
{
    REGISTER(0xE000ED88) = 0xF << 20; /* the FPU and Helium */
    REGISTER(0xE000E014) = 0xFFFFFF;  /* SysTick, from the core's clock */
    REGISTER(0xE000E010) = 5;
    test();
    for (;;) {
    }
}
"""


class Outcome(NamedTuple):
    error: int  # the self-test's
    instructions: int  # in one call of model_invoke
    jobs: int


def self_test_on_qemu(compiled, folder):
    if not shutil.which("qemu-system-arm"):
        pytest.skip("needs QEMU: apt install qemu-system-arm")
    compiled.save(folder / "bundle")
    (folder / "main.c").write_text(MAIN)
    (folder / "link.ld").write_text(LINKER_SCRIPT)
    sources = ["main.c", *(folder / "bundle").glob("*.c"), "-Ibundle", "-lm"]
    linking = ["-nostartfiles", "-Tlink.ld", "-Wl,--gc-sections", "-o", "main.elf"]
    run_tool("arm-none-eabi-gcc", *STRICT, *FLAGS, *sources, *linking, folder=folder)
    ours, theirs = socket.socketpair()
    # Each instruction takes a nanosecond.
    command = ["qemu-system-arm", "-M", "mps3-an547", "-display", "none", "-nic", "none", "-S", "-kernel", "main.elf"]
    command += ["-icount", "shift=0,sleep=off", "-serial", "none"]
    command += ["-chardev", f"socket,id=debugger,fd={theirs.fileno()}", "-gdb", "chardev:debugger"]
    options = {"cwd": folder, "pass_fds": [theirs.fileno()], "stderr": subprocess.DEVNULL}
    with ours, theirs, subprocess.Popen(command, **options) as qemu:
        try:
            theirs.close()
            return serve(Debugger(ours), symbols_of(folder / "main.elf"), streams_in(folder / "bundle"))
        finally:
            qemu.kill()


def serve(debugger, symbols, streams):
    jobs = 0
    for name in {"finished", "job"} & symbols.keys():
        debugger.ask(f"Z0,{symbols[name]:x},2")
    while True:
        debugger.ask("c")
        registers = debugger.registers()
        if registers[PC] == symbols["finished"]:
            return Outcome(registers[0], registers[1], jobs)
        commands, (bases, sizes) = debugger.read(*registers[:2]), registers[2:4]
        weights, scratch = ((debugger.word(bases + 8 * n), debugger.word(sizes + 4 * n)) for n in range(2))
        raw = next(
            each for each in streams if (each.command_stream, each.weights) == (commands, debugger.read(*weights))
        )
        debugger.write(scratch[0], run_job(raw, debugger.read(*scratch)))
        debugger.step_over(registers[PC])
        jobs += 1

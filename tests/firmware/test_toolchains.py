"""The shared headers under other compilers and flags than ours."""

import re

import pytest

from c_forms import HELIUM, HELIUM_CLANG, M33, SANITIZED, SHARED_HEADERS, STRICT, build_program, run_c, run_tool

FLOAT_KERNELS = """
#include "tosac_cpu.h"
#include "tosac_dots.h"
#include "tosac_suppression.h"

float x[16];
tosac_sparse matrix;

int main(void)
{
    x[0] = tosac_erf(tosac_tanh(tosac_log1p(tosac_greatest(tosac_sigmoid(x[0]), x[1]))));
    tosac_sparse_dots(matrix, x, x + 8);
    return tosac_overlaps(tosac_box_at(x, 0), tosac_box_at(x, 1), 0.5f) + tosac_key(x[8]);
}
"""
TINY_TRANSFORM = """
#include "tosac_fft.h"

float x[64], y[64];

int main(void)
{
    x[0] = FLT_MIN / 8;
    TOSAC_STAY_SCALAR;
    tosac_fft_later_pass(32, 2, 16, x, x, y);
    TOSAC_STAY_SCALAR;
    return y[0] == 0.0f;
}
"""


def test_every_header_builds_under_the_sanitizers_without_optimization(tmp_path):
    includes = "".join(f'#include "{header}"\n' for header in sorted(SHARED_HEADERS.iterdir()))
    (tmp_path / "all.c").write_text(includes)
    run_tool("gcc", *STRICT, *SANITIZED, "-O0", "-fkeep-inline-functions", "-S", "all.c", folder=tmp_path)


def test_every_header_is_strict_cpp11(tmp_path):
    includes = "".join(f'#include "{header}"\n' for header in sorted(SHARED_HEADERS.iterdir()))
    (tmp_path / "all.cc").write_text(includes)
    run_tool("c++", *STRICT[1:], "-std=c++11", "-fsyntax-only", "all.cc", folder=tmp_path)


@pytest.mark.parametrize(
    "form", [M33.with_flags("-ffreestanding"), HELIUM_CLANG.with_flags("-mcpu=cortex-m33")], ids=repr
)
def test_float_kernels_call_no_library_function(form, tmp_path):
    (tmp_path / "main.c").write_text(FLOAT_KERNELS)
    program = build_program(["main.c"], tmp_path, form)
    symbols = run_tool("arm-none-eabi-nm", program, folder=tmp_path)
    assert " main\n" in symbols
    assert not re.findall(r" (fmaf|fabsf|fminf|fmaxf|copysignf|__fpclassifyf)\n", symbols)


def test_a_portable_transform_keeps_tiny_values_on_a_core_with_helium(tmp_path):
    run_c(TINY_TRANSFORM, tmp_path, HELIUM.with_flags("-DTOSAC_PORTABLE", "-O3"))

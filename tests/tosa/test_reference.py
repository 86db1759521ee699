import numpy as np
import pytest

from tosac.runtime.reference import run_reference
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import DType
from tosac_serializer.tosa import write_tosa


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "int32", "float16", "bfloat16", "float32"])
@pytest.mark.parametrize("data", [3, np.array([[0, 1, -2], [3, 4, 5]]).T], ids=["rank 0", "strided"])
def test_arrays_pass_through_quietly(build, capfd, dtype, data):
    build.IDENTITY(build.input(data, DType(dtype)))
    (output,) = run_reference(write_tosa(build.graph()), build.arrays)
    np.testing.assert_array_equal(output, build.arrays[0], strict=True)
    assert capfd.readouterr() == ("", "")


def test_an_unpredictable_result_is_an_error(build, capfd):
    x = build.input([2**30], DType.INT32)
    build.ADD(x, x)
    with pytest.raises(TosacError, match=r"(?s)UNPREDICTABLE.*overflow"):
        run_reference(write_tosa(build.graph()), build.arrays)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([], "takes 1 inputs, not 0"),
        ([np.zeros(2, np.float32)], r"input x must be int32\[2\], not float32\[2\]"),
        ([np.zeros((1, 2), np.int32)], r"not int32\[1, 2\]"),
    ],
)
def test_inputs_are_checked(build, arrays, message):
    build.ABS(build.input([1, 2], DType.INT32, "x"))
    with pytest.raises(TosacError, match=message):
        run_reference(write_tosa(build.graph()), arrays)


def test_int48_ports_are_refused(build):
    build.IDENTITY(build.input([1], DType.INT48))
    with pytest.raises(TosacError, match="int48"):
        run_reference(write_tosa(build.graph()), build.arrays)

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import tosac.tosa.torch_ops  # noqa: F401
from tosac_schemas.errors import TosacError, TosaValueError
from tosac_schemas.specification import TosaSpecification
from tosac_schemas.tosa import get_registered_tosa_ops, register_fake_tosa_op

INT, FP = TosaSpecification.all_versions_and_profiles()
WIDEST = TosaSpecification.widest()
ops = torch.ops.tosac


def conv(dtype=torch.int8, acc_type=torch.int32, pad=(0, 1, 1, 1)):
    x, weight = torch.empty(1, 8, 8, 3, dtype=dtype), torch.empty(4, 3, 3, 3, dtype=torch.int8)
    operands = torch.empty(4, dtype=acc_type), x.new_zeros(1), weight.new_zeros(1)
    return ops.CONV2D(x, weight, *operands, pad, [2, 1], dilation=[1, 1], acc_type=acc_type)


@pytest.fixture(params=["fake", "meta"])
def dataless(request):
    with FakeTensorMode() if request.param == "fake" else torch.device("meta"):
        yield


def test_every_operator_is_defined():
    assert [name for name in get_registered_tosa_ops(WIDEST) if not hasattr(ops, name)] == []


def test_shapes_and_types_are_inferred(dataless):
    with WIDEST:
        sums = conv()
        scales = (torch.empty(1, dtype=dtype) for dtype in (torch.int32, torch.int8, torch.int32, torch.int8))
        y = ops.RESCALE(sums, *scales, torch.int8)
        assert (y.shape, y.dtype, y.device) == ((1, 4, 8, 4), torch.int8, sums.device)
        assert conv(torch.int16, torch.int64).dtype == torch.int64
        assert ops.CONCAT([y, y, y], 3).shape == (1, 4, 8, 12)
        assert [part.shape for part in ops.RFFT2D(torch.empty(1, 4, 8))] == [(1, 4, 5)] * 2


def test_the_current_specification_decides(dataless):
    with INT, pytest.raises(TosaValueError, match=r"CONV2D: .*needs the int16 extension"):
        conv(torch.int16, torch.int64)
    with INT, pytest.raises(TosaValueError, match="does not fit exactly"):
        conv(pad=(1, 1, 1, 1))
    with FP, pytest.raises(TosaValueError, match=r"no type torch\.float64"):
        ops.ABS(torch.empty(1, dtype=torch.float64))
    with pytest.raises(TosacError, match="no TOSA specification is current"):
        conv()


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("x", [torch.tensor(7), torch.arange(-6, 6).reshape(3, 4).T])
def test_real_tensors_are_computed(dtype, x):
    with WIDEST:
        torch.testing.assert_close(ops.CLAMP(x.to(dtype), -2, 3), x.to(dtype).clamp(-2, 3))


def test_export_records_the_operator_and_refuses_dynamic_shapes():
    class Model(torch.nn.Module):
        def forward(self, x):
            return ops.REDUCE_SUM(x, 1)

    with FP:
        program = torch.export.export(Model(), (torch.ones(2, 3),))
        assert ops.REDUCE_SUM.default in [node.target for node in program.graph.nodes]
        with pytest.raises(TosaValueError, match="dynamic shape"):
            torch.export.export(Model(), (torch.ones(2, 3),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def test_later_registrations_appear():
    @register_fake_tosa_op("REPEAT(Tensor input, *, int times=2) -> Tensor", [FP])
    def repeat(input, times):
        return input.type.with_shape([input.shape[0] * times])

    with FP:
        x = torch.empty(5, device="meta")
        assert (ops.REPEAT(x).shape, ops.REPEAT(x, times=3).shape) == ((10,), (15,))

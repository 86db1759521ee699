"""Fake TOSA operators: functions that check their arguments against a specification and infer their result's type.

An operator's inputs are the specification's tensor operands, in its order. Shape operands are attributes.
"""

from tosac_schemas.tosa import conversion, elementwise, movement, reductions, windows  # noqa: F401 (they register)
from tosac_schemas.tosa.library import (
    FakeOp,
    get_registered_tosa_ops,
    infer,
    make_op,
    observe_registrations,
    register_fake_tosa_op,
)

__all__ = ["FakeOp", "get_registered_tosa_ops", "infer", "make_op", "observe_registrations", "register_fake_tosa_op"]

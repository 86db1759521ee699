"""A fast host simulator for TOSA graphs, bit-exact with the reference model on integers."""

from tosac.simulator import conversion, elementwise, movement, products, reductions, windows  # noqa: F401 (they register)
from tosac.simulator.interpreter import Simulator, simulate_once
from tosac.simulator.kernels import register_kernel
from tosac.simulator.numerics import Unpredictable

__all__ = ["Simulator", "Unpredictable", "register_kernel", "simulate_once"]

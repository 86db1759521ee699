"""ATen operators in terms of mid operators, one function each."""

from tosac.frontend.rules import (  # noqa: F401 (they register)
    activations,
    arithmetic,
    convolution,
    indexing,
    norms,
    pooling,
    products,
    quantized,
    recurrent,
    reductions,
    resizing,
    shapes,
)

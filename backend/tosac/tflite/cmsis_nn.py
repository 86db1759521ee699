"""Forms that TFLite Micro's reference kernels run, and CMSIS-NN's do not. Firmware for a Cortex-M uses the latter.

Some abort, and the others report success and give garbage.
"""

from tosac_schemas.graph import DType, Op

_LONGEST_TRANSPOSED_ROW = 65535 // 7  # Helium gathers eight rows at a time, by 16-bit offsets


def failing_form(op: Op) -> str | None:
    x = op.inputs[0]
    match op.kind:
        case "TRANSPOSE" if x.rank > 4:
            return "a TRANSPOSE of five axes"
        case "TRANSPOSE" if x.dtype is DType.INT8 and _swaps_long_rows(op):
            return "a TRANSPOSE of long rows"
        case "CONV_2D" if x.shape[3] != op.inputs[1].shape[3] and (
            x.dtype is DType.INT16 or op.inputs[1].shape[1] == 1
        ):
            return "a grouped CONV_2D in int16, or with one row of taps"
        case "FULLY_CONNECTED" if (
            x.dtype is DType.INT16 and (grid := op.inputs[1].type.quant) and grid.axis is not None
        ):
            return "a FULLY_CONNECTED in int16 with a scale for each channel"
        case "DEPTHWISE_CONV_2D" if x.dtype is DType.INT8 and x.shape[0] > 1:
            return "a DEPTHWISE_CONV_2D of several images"
        case "MAX_POOL_2D" | "AVERAGE_POOL_2D" if x.shape[0] > 1:
            return "a pool of several images"
        case "PAD" | "PADV2" if x.dtype is DType.INT8 and x.rank < 4:
            return "a PAD of fewer than four axes"
        case "SOFTMAX" if x.dtype is DType.INT16 and x.shape[-1] == 1:
            return "a SOFTMAX of one int16 value"
    return None


def _swaps_long_rows(transpose: Op) -> bool:
    x, perm = transpose.inputs
    return perm.data.tolist() in ([1, 0], [0, 1, 3, 2]) and max(x.shape[-2:]) > _LONGEST_TRANSPOSED_ROW

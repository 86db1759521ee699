import numpy as np
import pytest

from tosac_schemas.graph import DType, Graph, TensorType, Value, constant
from tosac_schemas.specification import TosaSpecification
from tosac_schemas.tosa import make_op

INT8, INT16, INT32 = DType.INT8, DType.INT16, DType.INT32


class Builder:
    """`builder.ADD(a, b)` appends an operator and gives its first output. `arrays` holds the inputs' data."""

    def __init__(self):
        self.spec = TosaSpecification.widest()
        self.inputs, self.arrays, self.ops = [], [], []

    def input(self, data, dtype, name=""):
        self.arrays.append(np.asarray(data, dtype.numpy))
        self.inputs.append(Value(TensorType(self.arrays[-1].shape, dtype), name))
        return self.inputs[-1]

    def __getattr__(self, kind):
        def emit(*inputs, origin=None, **attrs):
            self.ops.append(make_op(self.spec, kind, inputs, attrs, origin))
            return self.ops[-1].outputs[0]

        return emit

    def rescale(self, x, out_dtype, multiplier, shift, input_zp=0, output_zp=0, **attrs):
        scale32 = attrs.setdefault("scale32", x.dtype is not DType.INT48)
        scale = constant(np.ravel(multiplier), INT32 if scale32 else INT16), constant(np.ravel(shift), INT8)
        zero_points = constant([input_zp], x.dtype), constant([output_zp], out_dtype)
        return self.RESCALE(x, *scale, *zero_points, out_dtype=out_dtype, per_channel=np.ndim(shift) > 0, **attrs)

    def graph(self, *outputs):
        return Graph(tuple(self.inputs), tuple(self.ops), outputs or self.ops[-1].outputs)


class RandomNetwork(Builder):
    """A chain of random layers over one image, in which every integer is in range."""

    def __init__(self, seed, dtype, layers=6):
        super().__init__()
        self.rng, self.dtype = np.random.default_rng(seed), dtype
        x = self.input(self.data(dtype, self.pick(1, 2), *self.pick(3, 9, 3)), dtype)
        kinds = [self.conv, self.conv, self.deconv, self.pool, self.resize, self.residual, self.activation, self.move]
        self.results = []
        for _ in range(layers):
            x = self.rng.choice([*kinds, self.attention])(x)
            if max(x.shape) > 16:
                x = self.SLICE(x, start=(0, 0, 0, 0), size=np.minimum(x.shape, 11))
            self.results.append(x)

    def pick(self, least, greatest, count=None):
        return self.rng.integers(least, greatest, count, endpoint=True).tolist()

    def data(self, dtype, *shape):
        if dtype.is_float:
            return self.rng.normal(0, 0.5, shape)
        return self.pick(*((-7, 7) if dtype is DType.INT4 else dtype.limits), shape)

    def zero_point(self, dtype):
        return constant([self.pick(-128, 127) if dtype is INT8 else 0], dtype)

    def narrow(self, x, bits):
        """Back to the activations' type, from values about `bits` wider."""
        if self.dtype.is_float:
            return x
        count = x.shape[-1] if self.pick(0, 1) else None
        top = 15 if x.dtype is DType.INT48 else 31
        rounding = "DOUBLE_ROUND" if top == 31 and self.pick(0, 1) else "SINGLE_ROUND"
        multiplier, shift = self.pick(2 ** (top - 1), 2**top - 1, count), self.pick(top + bits - 1, top + bits, count)
        output_zp = self.zero_point(self.dtype).data[0] // 4
        return self.rescale(x, self.dtype, multiplier, shift, 0, output_zp, rounding_mode=rounding)

    def fit(self, x, extents, stride):
        """Random pads, and `x` grown or cropped so that the window fits exactly."""
        pad = [self.pick(0, extent - 1) for extent in extents for _ in range(2)]
        spare = [x.shape[i + 1] + pad[2 * i] + pad[2 * i + 1] - extents[i] for i in range(2)]
        grow = [-left if left < 0 else -left % step for left, step in zip(spare, stride, strict=True)]
        fill = constant(self.data(self.dtype, 1), self.dtype)
        return self.PAD(x, fill, padding=(0, 0, grow[0], 0, 0, grow[1], 0, 0)), pad

    def weighted(self, emit, x, shape, channels, **geometry):
        acc_type = {INT8: INT32, INT16: DType.INT48}.get(self.dtype, self.dtype)
        weight_type = {INT8: (INT8, DType.INT4)[self.pick(0, 1)], INT16: INT8}.get(self.dtype, self.dtype)
        weight = constant(self.data(weight_type, *shape), weight_type)
        bias = constant(self.data(self.dtype, channels if self.pick(0, 3) else 1), acc_type)
        y = emit(x, weight, bias, self.zero_point(x.dtype), self.zero_point(weight_type), acc_type=acc_type, **geometry)
        return self.narrow(y, weight_type.bits + 2)

    def conv(self, x):
        kernel, stride, dilation, count = self.pick(1, 3, 2), self.pick(1, 3, 2), self.pick(1, 2, 2), self.pick(1, 3)
        x, pad = self.fit(x, [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)], stride)
        geometry, depth = {"pad": pad, "stride": stride, "dilation": dilation}, x.shape[3]
        if self.pick(0, 1):
            return self.weighted(self.DEPTHWISE_CONV2D, x, (*kernel, depth, count), depth * count, **geometry)
        return self.weighted(self.CONV2D, x, (count + 2, *kernel, depth), count + 2, **geometry)

    def deconv(self, x):
        kernel = self.pick(1, 4, 2)
        out_pad = [self.pick(-((size - 1) // 2), 2) for size in kernel for _ in range(2)]
        shape = (4, *kernel, x.shape[3])
        return self.weighted(self.TRANSPOSE_CONV2D, x, shape, 4, out_pad=out_pad, stride=self.pick(1, 3, 2))

    def pool(self, x):
        kernel, stride = self.pick(1, 4, 2), self.pick(1, 2, 2)
        x, pad = self.fit(x, kernel, stride)
        if self.pick(0, 1):
            return self.MAX_POOL2D(x, kernel=kernel, stride=stride, pad=pad)
        zero_points = self.zero_point(x.dtype), self.zero_point(x.dtype)
        acc_type = x.dtype if x.dtype.is_float else INT32
        return self.AVG_POOL2D(x, *zero_points, kernel=kernel, stride=stride, pad=pad, acc_type=acc_type)

    def resize(self, x):
        scale, offset, border = [], [], []
        for size in x.shape[1:3]:
            new = self.pick(2, 12)
            scale += [2 * new, 2 * size]
            offset.append(size - new)
            border.append(new - size)
        y = self.RESIZE(x, scale=scale, offset=offset, border=border, mode=("NEAREST", "BILINEAR")[self.pick(0, 1)])
        return y if y.dtype is x.dtype else self.narrow(y, 8)

    def residual(self, x):
        wide = x if x.dtype.is_float else self.rescale(x, INT32, 2**30, 24, self.zero_point(x.dtype).data[0])
        total = self.REDUCE_SUM(self.REVERSE(wide, axis=self.pick(0, 3)), axis=self.pick(0, 3))
        return self.narrow((self.ADD, self.SUB, self.MAXIMUM)[self.pick(0, 2)](wide, total), 8)

    def activation(self, x):
        if self.pick(0, 1):
            least, greatest = np.sort(self.data(x.dtype, 2)).astype(x.dtype.numpy).tolist()
            return self.CLAMP(x, min_val=least, max_val=greatest)
        if x.dtype is INT16:
            return self.narrow(self.TABLE(x, constant(self.pick(-16000, 16000, 513), INT16)), 7)
        return self.TABLE(x, constant(self.data(INT8, 256), INT8)) if x.dtype is INT8 else self.TANH(x)

    def move(self, x):
        joined = self.CONCAT(
            x, self.NEGATE(x, self.zero_point(x.dtype), self.zero_point(x.dtype)), axis=self.pick(1, 3)
        )
        return self.TRANSPOSE(joined, perms=(0, *self.rng.permutation([1, 2, 3])))

    def attention(self, x):
        rows = self.RESHAPE(x, shape=(x.shape[0] * x.shape[1], *x.shape[2:]))
        y = self.MATMUL(rows, self.TRANSPOSE(rows, perms=(0, 2, 1)), self.zero_point(x.dtype), self.zero_point(x.dtype))
        return self.RESHAPE(self.narrow(y, x.dtype.bits + 1), shape=(*x.shape[:3], x.shape[2]))


@pytest.fixture
def build():
    return Builder()


@pytest.fixture
def random_network():
    """A function from a seed and an activation type to a graph, which outputs every layer, and its inputs."""

    def make(seed, dtype, layers=6):
        network = RandomNetwork(seed, dtype, layers)
        return network.graph(*network.results), network.arrays

    return make

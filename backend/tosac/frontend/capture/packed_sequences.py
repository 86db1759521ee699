"""Packed sequences. Export cannot follow their lengths even where those are constants, so this mode does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tosac_schemas.errors import TosacError

_FACTORIES = ("tensor", "as_tensor", "full", "ones", "arange")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
AT_RUN_TIME = (
    "The model packs sequences whose lengths are only known at run time, and an NPU runs one fixed graph. Run the "
    "layer on the padded batch and pick each result by its length, or give the lengths as a list of numbers."
)


def handles_packed_sequences(function: Any, args: Sequence[Any]) -> bool:
    """Whether this call of PyTorch makes, unpacks or runs on one."""
    name = getattr(function, "__name__", "")
    if name in _RECURRENT:  # Its second argument is either the first state or the batch's size at each step.
        return isinstance(args[1], Tensor) and not args[1].is_floating_point()
    return name in ("_pack_padded_sequence", "_pad_packed_sequence")


def follow_lengths(model: nn.Module) -> None:
    """Puts `forward` under `ConstantLengths`. That slows every call down, so it is only for models that need it."""
    forward = model.forward

    @functools.wraps(forward)
    def following_lengths(*args: Any, **kwargs: Any) -> Any:
        with ConstantLengths():
            return forward(*args, **kwargs)

    vars(model)["forward"] = following_lengths


class ConstantLengths(TorchFunctionMode):
    """Beside each traced tensor of integers that no input affects, it computes the real one."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[Tensor, Tensor]] = {}  # The traced one is kept too, so that its id stays its own.

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        if name == "_pack_padded_sequence":
            return self._pack(*args)
        if name == "_pad_packed_sequence":
            return self._unpack(*args)
        if handles_packed_sequences(function, args):
            return self._recur(function, *args)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not (all(id(x) in self._known for x in tensors) if tensors else name in _FACTORIES):
            writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            if writes and tensors and id(tensors[0]) in self._known:
                self._known.clear()
            return function(*args, **kwargs)
        real_args, real_kwargs = tree_map_only(Tensor, lambda x: self._known[id(x)][1], (args, kwargs))
        real = _untraced(lambda: function(*real_args, **real_kwargs))
        if name in ("item", "tolist", "__int__", "__index__", "__bool__"):
            return real
        if name == "zeros":  # a layer's first state, which a tensor gives the batch size of
            return function(real.shape, **kwargs)
        traced = function(*args, **kwargs)
        for pair in zip(tree_leaves(traced), tree_leaves(real), strict=True):
            if isinstance(pair[1], Tensor) and not pair[1].is_floating_point():
                self._known[id(pair[0])] = pair
        return traced

    def _numbers(self, x: Tensor) -> list[int]:
        if id(x) not in self._known:
            raise TosacError(AT_RUN_TIME)
        return list(_untraced(self._known[id(x)][1].tolist))

    def _constant(self, numbers: Sequence[int]) -> Tensor:
        traced = torch.tensor(numbers)
        self._known[id(traced)] = traced, _untraced(lambda: torch.tensor(numbers))
        return traced

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        sizes = _transposed(self._numbers(lengths))
        return _packed(x.transpose(0, 1) if batch_first else x, sizes), self._constant(sizes)

    def _unpack(self, rows: Tensor, sizes: Tensor, batch_first: bool, fill: float, total: int) -> tuple[Tensor, Tensor]:
        padded = _padded(rows, self._numbers(sizes), fill, total)
        return padded.transpose(0, 1) if batch_first else padded, self._constant(_transposed(self._numbers(sizes)))

    def _recur(self, function: Any, rows: Tensor, batch_sizes: Tensor, start: Any, *options: Any) -> tuple[Tensor, ...]:
        """Sequences of one length run together, as an ordinary batch."""
        sizes = self._numbers(batch_sizes)
        padded, lengths, runs = _padded(rows, sizes), _transposed(sizes), []
        for length in dict.fromkeys(lengths):
            group = slice(lengths.index(length), lengths.index(length) + lengths.count(length))
            own_start = start[:, group] if isinstance(start, Tensor) else [each[:, group] for each in start]
            steps, *ends = function(padded[:length, group], own_start, *options, False)
            runs.append((torch.constant_pad_nd(steps, (0, 0, 0, 0, 0, len(sizes) - length)), *ends))
        steps, *ends = (torch.cat(column, 1) for column in zip(*runs, strict=True))
        return _packed(steps, sizes), *ends


def _untraced(function: Callable[[], Any]) -> Any:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        return function()


def _transposed(counts: Sequence[int]) -> list[int]:
    """From the sequences' lengths to the batch's size at each step, and back."""
    return [sum(count > step for count in counts) for step in range(max(counts))]


def _packed(x: Tensor, sizes: Sequence[int]) -> Tensor:
    if sizes[-1] == x.shape[1]:
        return x[: len(sizes)].flatten(0, 1)
    return torch.cat([x[step, :size] for step, size in enumerate(sizes)])


def _padded(rows: Tensor, sizes: Sequence[int], fill: float = 0.0, total: int = 0) -> Tensor:
    def longer(x: Tensor, count: int) -> Tensor:
        return torch.constant_pad_nd(x, (*[0] * (2 * x.ndim - 1), max(count - len(x), 0)), fill)

    if sizes[-1] == sizes[0]:
        return longer(rows.unflatten(0, (len(sizes), -1)), total)
    return longer(torch.stack([longer(step, sizes[0]) for step in rows.split(list(sizes))]), total)

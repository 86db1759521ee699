"""Tensors whose number of rows depends on the data, as after a mask or a suppression. Each has room for the most."""

import math
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload

from tosac.frontend.importing.calls import CpuBuilder, as_expr, by_schema
from tosac.frontend.importing.plain import TypedExpr, import_plain, replaced
from tosac.ir.compose import gather, in_range
from tosac.ir.expr import Expr, concat
from tosac.ir.held import Held, Rows
from tosac.ir.primitives import Kind
from tosac_schemas.errors import require
from tosac_schemas.graph import DType

_SELECTING = {"torchvision.nms.default", "aten.nonzero.default", "aten.nonzero_numpy.default", "aten.where.default"}
_SELECTING |= {"aten.unique_consecutive.default"}
_DIVIDING = ("floor_divide", "div", "remainder", "fmod")
_KEEP_ROWS = {"to", "_to_copy", "type_as", "clone", "contiguous", "alias", "detach", "linear", "view", "reshape"}
_KEEP_ROWS |= {"copy", "flatten", "zeros_like", "ones_like", "full_like", "empty_like"}
_MIXES_ROWS = "it works across rows whose number depends on the data"


def _leaves(arguments: Any) -> list[Any]:
    found: list[Any] = []
    replaced(arguments, found.append)
    return found


def _is_a_mask(index: Any) -> bool:
    return isinstance(index, TypedExpr | Rows | torch.Tensor) and index.dtype == torch.bool


def takes(op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> bool:
    by_mask = str(op) in ("aten.index.Tensor", "aten.masked_select.default") and any(map(_is_a_mask, _leaves(args[1])))
    return by_mask or str(op) in _SELECTING or any(isinstance(leaf, Rows) for leaf in _leaves([args, kwargs]))


def import_rows(builder: CpuBuilder, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> list[Held | None]:
    def typed(leaf: Any) -> Any:
        return TypedExpr(as_expr(builder, leaf), leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf

    x, *rest = replaced(by_schema(op, args, kwargs)[0], typed)
    match str(op), rest:
        case "torchvision.nms.default", [scores, most_overlap]:
            candidates = _expr(scores).builder.constant(np.ones(_expr(scores).shape), DType.BOOL)
            candidates = scores.mask() if isinstance(scores, Rows) else candidates
            kept = _expr(x).op(
                Kind.NMS, _expr(scores), candidates, count=candidates.shape[0], most_overlap=most_overlap
            )
            return [_kept(kept)]
        case "aten.nonzero.default" | "aten.nonzero_numpy.default" | "aten.where.default", []:
            columns = _coordinates(_places(x), _expr(x).shape)
            if op._opname != "nonzero":
                return list(columns)
            return [Rows(concat([each.padded.reshape(-1, 1) for each in columns], 1), columns[0].count, torch.int64)]
        case "aten.masked_select.default", [mask] if _expr(mask).shape == _expr(x).shape:
            return [_pick(x, _places(mask), _expr(mask).rank)]
        case "aten.index.Tensor", [[mask]] if _is_a_mask(mask):
            return [_pick(x, _places(mask), _expr(mask).rank)]
        case ("aten.index.Tensor", [[Rows() as places]]) | ("aten.index_select.default", [0, Rows() as places]):
            return [_pick(x, places, 1)]
        case "aten.slice.Tensor", [0, None | 0, end, 1] if end is None or (isinstance(end, int) and end > 0):
            return [_first(x, end)]
        case "aten.index.Tensor", [[Rows(), Rows(), *_] as axes] if isinstance(x, TypedExpr):
            return [_pick(x, _flat_places(axes, x.expr.shape), len(axes))]
        case "aten.argsort.default" | "aten.sort.default", [_, descending] if x.padded.rank == 1:
            order = _order(x, descending)
            return [order] if op._opname == "argsort" else [_pick(x, order, 1), order]
        case "aten.max.default", [] if x.padded.dtype.is_float:
            return [x.filled(-math.inf).reshape(-1).reduce(Kind.AMAX, [0]).reshape()]
        case "aten.sum.default" | "aten.sum.dim_IntList" | "aten.mean.default" | "aten.mean.dim", _ if _spans_rows(
            x, rest
        ):
            return [_total(x, op._opname == "mean", *rest)]
        case "aten.sym_size.int", [0]:
            return [x.count]
        case "aten.unique_consecutive.default", [False, False, None] if isinstance(x, TypedExpr):
            flat = x.expr.reshape(-1)
            repeats = flat.eq(flat.pad({0: (1, -1)})) & (flat.builder.constant(range(flat.shape[0]), DType.INT32) > 0)
            return [_pick(TypedExpr(flat, x.dtype), _places(TypedExpr(~repeats, torch.bool)), 1)]
    return _row_by_row(builder, op, args, kwargs)


def _order(x: Rows, descending: bool) -> Rows:
    least, greatest = (-math.inf, math.inf) if x.padded.dtype.is_float else x.padded.dtype.limits
    keys = x.filled(least if descending else greatest)
    return Rows(keys.op(Kind.ARGSORT, count=keys.shape[0], descending=descending), x.count, torch.int64)


def _spans_rows(x: Any, arguments: list[Any]) -> bool:
    return isinstance(x, Rows) and (not any(arguments[:1]) or any(dim % x.padded.rank == 0 for dim in arguments[0]))


def _total(x: Rows, is_mean: bool, dims: list[int] | None = None, keepdim: bool = False) -> Expr:
    terms = x.filled(0).cast(x.padded.dtype if x.padded.dtype.is_float else x.padded.builder.long)
    axes = {terms.axis(dim) for dim in dims or range(terms.rank)}
    total = terms.reduce(Kind.SUM, axes)
    total = total / (x.count * math.prod(terms.shape[axis] for axis in axes - {0})) if is_mean else total
    return total if keepdim else total.reshape(*(size for axis, size in enumerate(terms.shape) if axis not in axes))


def _flat_places(axes: list[Any], shape: tuple[int, ...]) -> Rows:
    require(all(isinstance(each, Rows) and each.padded.shape == axes[0].padded.shape for each in axes), _MIXES_ROWS)
    flat = axes[0].count.constant(0)
    for places, size in zip((each.filled(0) for each in axes), shape, strict=False):
        index = in_range(places, -size, size - 1)
        flat = flat * size + (index < 0).where(index + size, index)
    return Rows(flat, axes[0].count, torch.int64)


def _expr(x: Any) -> Expr:
    require(isinstance(x, Rows | TypedExpr), _MIXES_ROWS)
    found: Expr = x.padded if isinstance(x, Rows) else x.expr
    return found


def _how_many(mask: Expr) -> Expr:
    return mask.cast(DType.INT32).reduce(Kind.SUM, [0]).reshape()


def _kept(indices: Expr) -> Rows:
    return Rows(indices, _how_many(indices >= 0), torch.int64)


def _places(x: TypedExpr | Rows) -> Rows:
    """Where the flattened tensor is not zero."""
    mask = (x.filled(0) if isinstance(x, Rows) else x.expr).cast(DType.BOOL).reshape(-1)
    size, running = mask.shape[0], mask.cast(DType.INT32).op(Kind.SCAN, reduction=Kind.SUM)
    # Each place is written to its rank among those chosen, and the others to a spare row.
    ranks, numbers = mask.where(running - 1, size).reshape(1, -1), running.constant(np.arange(size)).reshape(1, -1, 1)
    places = running.constant(np.zeros((1, size + 1, 1))).op(Kind.SCATTER, ranks, numbers)
    return Rows(places.reshape(-1).narrow(0, 0, size), _how_many(mask), torch.int64)


def _coordinates(places: Rows, shape: tuple[int, ...]) -> list[Rows]:
    found, rest = [], places.padded
    for axis in range(len(shape)):
        stride = rest.constant([math.prod(shape[axis + 1 :])])
        found.append(rest.op(Kind.INT_DIV, stride))
        rest = rest - found[-1] * stride
    return [Rows(each, places.count, torch.int64) for each in found]


def _pick(x: TypedExpr | Rows, places: Rows, axes: int) -> Rows:
    """At places along the first `axes` axes, taken as one."""
    source, indices = _expr(x).reshape(-1, *_expr(x).shape[axes:]), places.filled(0)
    length = x.count if isinstance(x, Rows) else source.shape[0]
    return Rows(gather(source, 0, (indices < 0).where(indices + length, indices)), places.count, x.dtype)


def _first(x: Rows, count: int | None) -> Rows:
    if count is None or count >= x.padded.shape[0]:
        return x
    maker = x.padded.builder.producers.get(x.padded.value)
    if maker and maker.kind == Kind.NMS:  # It can stop there.
        operands = (Expr(x.padded.builder, value) for value in maker.inputs)
        return _kept(x.padded.builder.emit(Kind.NMS, *operands, **{**maker.attrs, "count": count}))
    return Rows(x.padded.narrow(0, 0, count), x.count.clamp(high=count), x.dtype)


def _row_by_row(builder: CpuBuilder, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> list[Held | None]:
    operands = [leaf for leaf in _leaves([args, kwargs]) if isinstance(leaf, Rows)]
    require(operands and len({each.padded.shape[0] for each in operands}) == 1, _MIXES_ROWS)
    first, rank = operands[0], max(each.padded.rank for each in operands)

    def padded(leaf: Any) -> Any:
        if not isinstance(leaf, Rows):
            return leaf
        # An integer that means nothing might be an index out of range, or a divisor of zero.
        harmless = 1 if op._opname in _DIVIDING else 0 if op._opname in ("gather", "index") else None
        return TypedExpr(leaf.padded if harmless is None else leaf.filled(harmless), leaf.dtype)

    found = import_plain(builder, op, *replaced(args, padded), **replaced(kwargs, padded))
    results = [each for each in found if each is None or isinstance(each, TypedExpr)]
    require(len(results) == len(found), "it makes complex rows whose number depends on the data")
    names = [argument.name for argument in op._schema.arguments]
    dims = _leaves(dict(zip(names, by_schema(op, args, kwargs)[0], strict=False)).get("dim"))
    if op._opname == "index" and len(operands) == 1 and len(args[1]) == 2 and args[1][0] is None and args[0] is first:
        dims = [1]
    adds_an_axis = op._opname in ("stack", "unsqueeze")
    along_other_axes = dims and all(isinstance(dim, int) and dim % (rank + adds_an_axis) for dim in dims)
    is_pointwise = (torch.Tag.pointwise in op.tags or op._opname in _DIVIDING) and all(
        each.padded.rank == rank for each in operands
    )
    is_pointwise = is_pointwise and all(result and result.expr.rank == rank for result in results)
    require(op.namespace == "aten" and (is_pointwise or along_other_axes or op._opname in _KEEP_ROWS), _MIXES_ROWS)
    require(all(not result or result.expr.shape[:1] == first.padded.shape[:1] for result in results), _MIXES_ROWS)
    return [result and Rows(result.expr, first.count, result.dtype) for result in results]

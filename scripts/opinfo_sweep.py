"""Sweep PyTorch's own operator samples through a target. Each must be right, or stay on the CPU with a reason.

    python scripts/opinfo_sweep.py [--samples 6] [--shard 0/2] [--target tosa-1.0+fp] [NAME ...]

Needs `expecttest`. Partitions run on the TOSA reference model. Exits 1 if any sample is wrong or crashes.
"""

import argparse
import collections
import logging
import random
import traceback
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import tosac


class Call(torch.nn.Module):
    """Calls an operator with the sample's tensors as inputs or, after the first, as buffers."""

    def __init__(self, op, sample, as_weights):
        super().__init__()
        self.op = op
        self.leaves, self.spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        places = [index for index, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]
        self.places = places[:1] if as_weights else places
        self.inputs = tuple(self.leaves[index].clone() for index in self.places)
        for index in places[len(self.places) :]:
            self.register_buffer(f"weight{index}", self.leaves[index].clone())
        self.leaves = [None if index in places else leaf for index, leaf in enumerate(self.leaves)]

    def forward(self, *tensors):
        given = dict(zip(self.places, tensors, strict=True))
        leaves = [given.get(index, getattr(self, f"weight{index}", leaf)) for index, leaf in enumerate(self.leaves)]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return self.op(*args, **kwargs)


def verdict(info, sample, as_weights, target):
    try:
        model = Call(info.op, sample, as_weights).eval()
        program = torch.export.export(model, model.inputs)
        first, second = (pytree.tree_leaves(model(*(x.clone() for x in model.inputs))) for _ in range(2))
    except Exception:
        return "not exported", ""
    try:
        compiled = tosac.compile(program, target=target, check=False)
    except tosac.TosacError as error:
        return "refused", str(error)
    except Exception:
        return "CRASH", traceback.format_exc(-2)
    try:
        actual = pytree.tree_leaves(compiled.on("reference")(*model.inputs))
    except Exception:
        return "CRASH", traceback.format_exc(-2)
    report = compiled.report
    is_random = any("random" in op.reason for op in report.host_ops)
    if not is_random and "empty" not in info.name and agree(first, second) is None and (how := agree(first, actual)):
        return "WRONG", how
    if report.host_ops or len(report.partitions) != 1:
        return "host", "; ".join(f"{op.op}: {op.reason}" for op in report.host_ops)
    return "whole", ""


def agree(expected, actual):
    """None if they do, and otherwise how they differ."""
    expected, actual = pytree.tree_map_only(torch.Tensor, torch.Tensor.to_dense, (expected, actual))
    finite = [x.nan_to_num(0, 0, 0) for x in expected if torch.is_tensor(x) and x.is_floating_point() and x.numel()]
    largest = max((float(x.abs().max()) for x in finite), default=0)
    try:
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5 * largest + 1e-5, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return " ".join(str(error).split())[:200]
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=6, help="for each operator; 0 takes all")
    parser.add_argument("--shard", default="0/1")
    parser.add_argument("--target", default="tosa-1.0+fp")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    shard, shards = map(int, args.shard.split("/"))
    samples_by_verdict, whole_operators = collections.Counter(), 0
    for info in op_db[shard::shards]:
        name = ".".join(filter(None, (info.name, info.variant_test_name)))
        if (args.names and name not in args.names) or torch.float32 not in info.supported_dtypes("cpu"):
            continue
        torch.manual_seed(args.seed)
        samples = list(info.sample_inputs("cpu", torch.float32))
        if args.samples:
            samples = random.Random(args.seed).sample(samples, min(args.samples, len(samples)))
        found = [verdict(info, sample, index % 2, args.target) for index, sample in enumerate(samples)]
        counts = collections.Counter(kind for kind, _ in found)
        samples_by_verdict += counts
        whole_operators += counts.keys() - {"not exported"} == {"whole"}
        details = {kind: detail for kind, detail in found if detail}
        print(name, dict(counts), *(f"{kind}: {detail}" for kind, detail in details.items()), flush=True)
    print(dict(samples_by_verdict), f"{whole_operators} operators are wholly delegated in every sample")
    raise SystemExit(bool(samples_by_verdict["WRONG"] or samples_by_verdict["CRASH"]))


if __name__ == "__main__":
    main()

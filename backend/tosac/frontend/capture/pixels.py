"""Make a program take a camera's bytes: uint8 NHWC pixels in place of a normalized NCHW image."""

import copy
import math
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from tosac.frontend.capture.interface import signature_of
from tosac.frontend.capture.isolation import quiet_tracing
from tosac.frontend.capture.normalization import FORMULA, PerChannel, normalization
from tosac_schemas.errors import TosacError

aten = torch.ops.aten


def with_pixel_input(program: ExportedProgram, mean: PerChannel, std: PerChannel) -> ExportedProgram:
    """A copy that starts with (pixels / 255 - mean) / std.

    The graph is edited, because tracing a wrapper would lose the model's module names and source lines.
    """
    tensors = signature_of(program).tensors
    images = [t for t in tensors if t.dtype.is_floating_point and len(t.shape) == 4 and t.shape[1] in (1, 3, 4)]
    if len(images) != 1:
        raise TosacError(
            "pixel_input needs exactly one float input of the shape [batch, 1, 3 or 4 channels, height, width], "
            f"but the model takes {', '.join(map(str, tensors))}."
        )
    if mean is None or std is None:
        raise TosacError(
            "pixel_input normalizes the image in the graph, so it needs the mean= and std= (--mean and --std) "
            f"that the model was trained with. {FORMULA}"
        )
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in program.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].name = node.name  # FX would rename "input", and the signature would lose it
    placeholders = graph.find_nodes(op="placeholder")
    pixels = next(node for node in placeholders if node.name == images[0].name)
    image, readers = pixels.meta["val"], list(pixels.users)
    batch, channels, height, width = image.shape
    means, deviations = normalization(mean, std, channels)

    def call(op: Any, *args: Any, **kwargs: Any) -> Node:
        node = graph.create_node("call_function", op, args, kwargs, "pixel_input")
        node.meta["val"] = op(*map_arg(args, lambda source: source.meta["val"]), **kwargs)
        node.meta["nn_module_stack"] = {"pixel_input": ("pixel_input", "pixel_input")}  # what reports call it
        return node

    def per_channel(values: Any) -> Node:
        return call(aten.cat.default, [call(aten.full.default, [1], float(v), dtype=image.dtype) for v in values])

    with quiet_tracing(), image.fake_mode, graph.inserting_before(placeholders[-1].next):
        pixels.meta = {"val": torch.empty(batch, height, width, channels, dtype=torch.uint8)}
        x = call(aten._to_copy.default, pixels, dtype=image.dtype)
        # Padding must be zero after this shift, so it folds only into an unpadded layer. As a pass of its own, it
        # takes half the cycles and a fifth of the memory if each position holds a run of pixels and not just one.
        run = math.gcd(width, 16) if means.any() and not all(map(_is_unpadded_convolution, readers)) else 1
        x = call(aten.reshape.default, x, [batch, height, width // run, run * channels])
        x = call(aten.sub.Tensor, x, per_channel([*255 * means] * run))
        x = call(aten.reshape.default, x, [batch, height, width, channels])
        x = call(aten.div.Tensor, x, per_channel(255 * deviations))
        x = call(aten.clone.default, call(aten.permute.default, x, [0, 3, 1, 2]), memory_format=torch.contiguous_format)
        for reader in readers:
            reader.replace_input_with(pixels, x)
        signature = copy.deepcopy(program.graph_signature)
        for spec in signature.output_specs:
            if spec.arg.name == pixels.name:
                spec.arg.name = x.name
        kept = program.state_dict, program.range_constraints, program.module_call_graph
        named: dict[str, Any] = {"constants": program.constants, "verifiers": program.verifiers}
        return ExportedProgram(program.graph_module, graph, signature, *kept, **named)


def as_normalized_image(pixels: torch.Tensor, mean: PerChannel, std: PerChannel) -> torch.Tensor:
    """What the original model takes in place of these pixels."""
    means, deviations = map(torch.from_numpy, normalization(mean, std, pixels.shape[3]))
    return ((pixels / 255 - means) / deviations).permute(0, 3, 1, 2).contiguous()


def _is_unpadded_convolution(node: Node) -> bool:
    padding = node.args[4] if len(node.args) > 4 else node.kwargs.get("padding")
    return "conv2d" in str(node.target) and padding in (None, "valid", [0], [0, 0])

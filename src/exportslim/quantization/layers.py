"""The layers of a program: each weight, with the products and lookups that read it."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from exportslim.graph.editor import Editor
from exportslim.graph.journal import module_of
from exportslim.graph.nodes import arguments, dtype_of, name_of, rank_of, shape_of, source_of
from exportslim.ops.families import PERMUTES, order_of
from exportslim.ops.half import fits_float16, is_widening
from exportslim.quantization.methods import Method

_CONVOLUTIONS = frozenset({"conv1d", "conv2d", "conv3d", "convolution"})
_TRANSPOSED_CONVOLUTIONS = frozenset({"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"})
# The names of the input, the weight and the bias. These products take their weight transposed.
_MATMULS = {"addmm": ("mat1", "mat2", "self"), "mm": ("self", "mat2", ""), "matmul": ("self", "other", "")}
_ARGUMENTS = {
    **dict.fromkeys({"linear", *_CONVOLUTIONS, *_TRANSPOSED_CONVOLUTIONS}, ("input", "weight", "bias")),
    **_MATMULS,
    "embedding": ("indices", "weight", ""),
}
_AFFINE = {"layer_norm": ("weight", "bias"), "rms_norm": ("weight",), "mul": ("other",)}


@dataclass(frozen=True, eq=False)
class Site:
    """One call in float32 that reads a weight, which may be stored in 16 bits.

    The weight's first axis is that of the result's channels, or of rows.
    """

    node: Node
    input: Node
    weight_node: Node
    weight: Tensor
    bias: Tensor | None

    @property
    def is_lookup(self) -> bool:
        return name_of(self.node) == "embedding"

    @property
    def is_convolution(self) -> bool:
        return name_of(self.node) in _CONVOLUTIONS

    @property
    def groups(self) -> int:
        return arguments(self.node)["groups"] if self.is_convolution else 1


@dataclass(eq=False)
class Layer:
    """A weight that is quantized as one, so that tied and shared weights stay one copy."""

    sites: list[Site] = field(default_factory=list)

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(name_for(site.node) for site in self.sites))

    @property
    def weight(self) -> Tensor:
        return self.sites[0].weight

    @property
    def matrix(self) -> Tensor:
        return self.weight.flatten(1)

    @functools.cached_property
    def fits_float16(self) -> bool:
        return fits_float16(self.matrix)

    @property
    def products(self) -> list[Site]:
        return [site for site in self.sites if not site.is_lookup]

    @property
    def is_convolution(self) -> bool:
        return self.sites[0].is_convolution


def name_for(node: Node) -> str:
    return module_of(node) or node.name


def find_layers(methods: Iterable[Method]) -> tuple[list[Layer], dict[Node, str]]:
    """Return the layers that can be quantized, and why each other call with a constant weight cannot."""
    layers: list[Layer] = []
    refused: dict[Node, str] = {}
    for editor, node in ((method.editor, node) for method in methods for node in method.nodes):
        if (found := site_of(editor, node)) is None:
            continue
        if isinstance(found, str):
            refused[node] = found
            continue
        layer = next((each for each in layers if _share_a_weight(each.sites[0], found)), None)
        if layer is None:
            layers.append(layer := Layer())
        layer.sites.append(found)
    return layers, refused


def site_of(editor: Editor, node: Node) -> Site | str | None:
    """Return the site, or why the node's weight must stay as it is, or None if it has no weight."""
    name = name_of(node)
    if name not in _ARGUMENTS:
        return None
    args, (source, weight_node, bias_node) = arguments(node), operands_of_layer(node)
    weight, bias = _stored(editor, weight_node), editor.constant(_before_widening(bias_node))
    if weight is None or not weight.is_floating_point() or not weight.numel():
        return None
    assert isinstance(source, Node) and isinstance(weight_node, Node)
    if editor.is_external(_before_widening(_before_transposing(weight_node))):
        return "its weight is tagged for a data file, where it may be swapped: tag it after quantizing"
    if dtype_of(node) != torch.float32:
        return f"it computes in {dtype_of(node)}: export model.float() to quantize it"
    if name in _TRANSPOSED_CONVOLUTIONS or args.get("transposed"):
        return "transposed convolutions are not quantized"
    if name in _CONVOLUTIONS and rank_of(source) != weight.dim():
        return "its input has no batch axis"
    if name not in _CONVOLUTIONS and weight.dim() != 2:
        return "its weight is not a matrix"
    weight = weight.detach().t() if name in _MATMULS else weight.detach()
    if bias_node is not None and (bias is None or bias.shape != weight.shape[:1]):
        return "its bias is not one constant for each channel"
    if args.get("alpha", 1) != 1 or args.get("beta", 1) != 1:
        return "it scales its product or its bias"
    if not (weight.amin().isfinite() and weight.amax().isfinite()):
        return "its weights are not all finite"
    return Site(node, source, weight_node, weight, None if bias is None else bias.detach().float())


def operands_of_layer(node: Node) -> tuple[Node | None, ...]:
    """Return the input, the weight and the bias, which are all None for a call of another kind."""
    keys = _ARGUMENTS.get(name_of(node))
    return tuple(map(arguments(node).get, keys)) if keys else (None,) * 3


def takes_weight_transposed(node: Node) -> bool:
    return name_of(node) in _MATMULS


def _stored(editor: Editor, weight: Node | None) -> Tensor | None:
    """Return a weight as it is stored, past its cast from 16 bits and a transpose of that."""
    source = _before_transposing(weight)
    tensor = editor.stored(_before_widening(source))
    return tensor if tensor is None or source is weight else tensor.t()


def _before_widening(x: Node | None) -> Node | None:
    return source_of(x) if x is not None and is_widening(x) else x


def _before_transposing(x: Node | None) -> Node | None:
    is_transpose = x is not None and name_of(x) in PERMUTES and list(order_of(x)) == [1, 0]
    return source_of(x) if x is not None and is_transpose and is_widening(source_of(x)) else x


def affine_arguments(editor: Editor, node: Node) -> list[str]:
    """Return the names of the constants by which the node last scales, and then shifts, each channel."""
    names = _AFFINE.get(name_of(node), ())
    if name_of(node) == "mul" and editor.constant(node.args[0]) is not None:
        names = ("self",)
    values = [editor.constant(arguments(node)[name]) for name in names]
    fits = all(
        x is not None and x.dtype == torch.float32 and list(x.shape) == shape_of(node)[-1:] for x in values
    )
    return list(names) if fits else []


def _share_a_weight(a: Site, b: Site) -> bool:
    """By value, since folding a transpose copies a tied weight."""
    if (a.weight.shape, a.weight.dtype, a.groups) != (b.weight.shape, b.weight.dtype, b.groups):
        return False
    return torch.equal(a.weight[0], b.weight[0]) and torch.equal(a.weight, b.weight)

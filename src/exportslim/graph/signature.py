"""A program's lifted inputs and the tensors behind them, kept in step with its graph."""

import copy
import dataclasses
import hashlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import GraphModule, Node

from exportslim.errors import InputError
from exportslim.graph import origins, private
from exportslim.graph.nodes import name_of, placeholders, returned
from exportslim.spooling import LARGE, WORTH_A_FILE, spooled

STATE_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)

_BLOCK = 1 << 22


def is_plain(value: Any) -> bool:
    """Whether this is a dense tensor with data, of no subclass that could compute differently."""
    ordinary = type(value) in (torch.Tensor, torch.nn.Parameter)
    return ordinary and value.layout is torch.strided and value.is_cpu and not value.is_quantized


def check_is_program(value: object) -> None:
    if not isinstance(value, ExportedProgram):
        raise InputError(
            f"Expected an ExportedProgram, not {type(value).__name__}. "
            "Make one with torch.export.export(model, example_inputs)."
        )


def bytes_by_element(tensor: torch.Tensor) -> torch.Tensor:
    """Return a row of bytes for each element, in order."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A tensor of one element or none is contiguous whatever its strides, which a cast of bits minds.
    return dense.as_strided([dense.numel(), 1], [1, 1]).view(torch.uint8)


def blocks_of_bytes(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Yield the bytes of the elements in order. A strided tensor is copied only a block at a time."""
    rows = max(_BLOCK * len(tensor) // tensor.nbytes, 1) if tensor.nbytes > _BLOCK else None
    for block in tensor.detach().split(rows) if rows else [tensor]:
        yield numpy.from_dlpack(bytes_by_element(block).flatten()).data


def fingerprint_of(tensor: torch.Tensor) -> str:
    """Return a digest of a tensor's dtype, shape and elements."""
    digest = hashlib.sha256(f"{tensor.dtype}{tensor.shape}".encode())
    for block in blocks_of_bytes(tensor):
        digest.update(block)
    return digest.hexdigest()[:16]


def external_tag_of(placeholder: Node) -> str | None:
    """Return the tag that ExecuTorch's ``delegate_external_constants_pass_unlifted`` gave a weight."""
    return (placeholder.meta.get("custom") or {}).get("delegate_constant_tag")


def tagged_external(program: ExportedProgram) -> set[str]:
    """Return the names of the weights that are tagged for a data file."""
    inputs = zip(placeholders(program.graph), program.graph_signature.input_specs, strict=True)
    return {spec.target for node, spec in inputs if spec.target and external_tag_of(node) is not None}


class Signature:
    def __init__(
        self,
        program: ExportedProgram,
        module: GraphModule,
        written_elsewhere: Collection[str],
        external: Collection[str],
    ):
        self._program, self._module = program, module
        self.specs = dict(zip(placeholders(module.graph), program.graph_signature.input_specs, strict=True))
        self._stored: dict[str, Any] = {**program.state_dict, **program.constants}
        self._by_name = {spec.target: node for node, spec in self.specs.items()}
        self.outputs = list(program.graph_signature.output_specs)
        results = {spec.target for spec in self.outputs}
        self._written = self._with_tied({*results, *written_elsewhere})
        self._external = self._with_tied({*tagged_external(program), *external})
        self.stored_bytes = sum(t.nbytes for node in self.specs if (t := self.constant(node)) is not None)

    def _with_tied(self, names: Collection[str | None]) -> set[str]:
        """Return these names, and those of the tensors that share their memory."""
        storages = {name: private.storage_id(t) for name, t in self._stored.items() if is_plain(t)}
        named = {storage for name, storage in storages.items() if name in names}
        return {name for name, storage in storages.items() if storage in named}

    def stored(self, placeholder: Node) -> torch.Tensor | None:
        """Return the tensor behind a parameter, a constant, or a buffer that nothing writes."""
        spec = self.specs.get(placeholder)
        if spec is None or spec.kind not in STATE_KINDS or spec.target in self._written:
            return None
        return tensor if is_plain(tensor := self._stored[str(spec.target)]) else None

    def is_external(self, placeholder: Node) -> bool:
        spec = self.specs.get(placeholder)
        return spec is not None and spec.target in self._external and spec.target not in self._written

    def constant(self, placeholder: Node) -> torch.Tensor | None:
        """Return the stored tensor, unless it is external."""
        return None if self.is_external(placeholder) else self.stored(placeholder)

    def add(self, tensor: torch.Tensor, exclusive: bool) -> Node:
        """Return the placeholder of a new constant.

        Its name comes from its content, so methods agree on it. In a large model it is mapped from a file.
        """
        name = f"folded_{fingerprint_of(tensor)}"
        if name in self._by_name and not exclusive and name not in self._external:
            return self._by_name[name]
        while name in self._by_name:
            name += "_again"
        self.stored_bytes += tensor.nbytes
        if self.stored_bytes >= LARGE and tensor.nbytes >= WORTH_A_FILE and self._is_new_memory(tensor):
            tensor = spooled(tensor)
        return self._insert(InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(f"c_{name}"), name), tensor)

    def _is_new_memory(self, tensor: torch.Tensor) -> bool:
        held = (private.storage_id(x) for x in self._stored.values() if is_plain(x))
        is_ordinary = is_plain(tensor) and not (tensor.is_conj() or tensor.is_neg())
        return is_ordinary and private.storage_id(tensor) not in held

    def add_external(self, spec: InputSpec, tensor: torch.Tensor) -> Node:
        """Return the placeholder of another program's external weight, whose name is its key in the file."""
        self._external.add(name := str(spec.target))
        if name in self._by_name:
            return self._by_name[name]
        return self._insert(InputSpec(InputKind.CONSTANT_TENSOR, spec.arg, name), tensor.detach())

    def _insert(self, spec: InputSpec, tensor: torch.Tensor) -> Node:
        graph, name = self._module.graph, str(spec.target)
        follower = next(n for n in graph.nodes if n not in self.specs or self._is_user_input(n))
        with graph.inserting_before(follower):
            node = graph.placeholder(spec.arg.name)
        node.target = node.name
        self.specs[node] = _renamed(spec, node)
        self._stored[name], self._by_name[name] = tensor, node
        return node

    def add_buffer(self, name: str, tensor: torch.Tensor, beside: Node, persistent: bool = False) -> Node:
        """Return the placeholder of a new buffer. A persistent one is in the program's ``state_dict``."""
        with self._module.graph.inserting_before(beside):
            node = self._module.graph.placeholder(f"b_{name}".replace(".", "_"))
        node.target = node.name
        self.specs[node] = InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, persistent)
        self._stored[name], self._by_name[name] = tensor, node
        return node

    def merge_as_buffer(self, placeholders: Sequence[Node], name: str) -> None:
        """Make one buffer of the placeholders that hold one written tensor."""
        kept = max(placeholders, key=lambda node: len(node.users))
        old_names = {str(self.specs[node].target) for node in placeholders}
        tensor = self._stored[str(self.specs[kept].target)]
        for node in placeholders:
            if node is not kept:
                node.replace_all_uses_with(kept)
                self.remove(node)
        del self._stored[str(self.specs[kept].target)], self._by_name[str(self.specs[kept].target)]
        is_persistent = name in self._program.state_dict
        self.specs[kept] = InputSpec(InputKind.BUFFER, TensorArgument(kept.name), name, is_persistent)
        self._stored[name], self._by_name[name] = tensor, kept
        self._written = (self._written - old_names) | {name}
        self.outputs = [
            dataclasses.replace(spec, target=name) if spec.target in old_names else spec
            for spec in self.outputs
        ]

    def reset_buffer(self, placeholder: Node, tensor: torch.Tensor) -> None:
        """Give a written buffer another first value, which may have another shape."""
        self._stored[str(self.specs[placeholder].target)] = tensor

    def first_value(self, placeholder: Node) -> torch.Tensor:
        return self._stored[str(self.specs[placeholder].target)]

    def remove(self, placeholder: Node) -> None:
        if (constant := self.constant(placeholder)) is not None:
            self.stored_bytes -= constant.nbytes
        name = str(self.specs.pop(placeholder).target)
        del self._stored[name], self._by_name[name]
        self._module.graph.erase_node(placeholder)

    def program(self) -> ExportedProgram:
        """Return the edited program, which shares weights and owns the state that it writes."""
        old, graph = self._program, self._module.graph
        stored = self._stored | origins.copied({name: self._stored[name] for name in self._written})
        inputs = [_renamed(self.specs[node], node) for node in placeholders(graph)]
        state = dict.fromkeys(old.state_dict)
        for spec, node in zip(inputs, placeholders(graph), strict=True):
            is_new = spec.kind is InputKind.CONSTANT_TENSOR and spec.target not in old.constants
            if is_new and _takes_in_a_norm(node):
                spec.kind, name = InputKind.PARAMETER, str(spec.target)
                stored[name] = torch.nn.Parameter(stored[name], requires_grad=False)
                state[name] = None
            elif spec.kind is InputKind.BUFFER and spec.persistent:
                state[str(spec.target)] = None
        outputs = map(_renamed, self.outputs, returned(graph))
        # Signatures of submodules name inner nodes, which rewriting does not keep.
        calls = [copy.deepcopy(c) if not c.fqn else ModuleCallEntry(c.fqn) for c in old.module_call_graph]
        program = ExportedProgram(
            root=self._module,
            graph=graph,
            graph_signature=ExportGraphSignature(inputs, list(outputs)),
            state_dict={name: stored[name] for name in state if name in stored},
            range_constraints=dict(old.range_constraints),
            module_call_graph=calls,
            example_inputs=old.example_inputs,
            constants={name: value for name, value in stored.items() if name not in state},
            verifiers=old.verifiers,
        )
        private.copy_input_guards(old, program)
        return program

    def _is_user_input(self, node: Node) -> bool:
        return self.specs[node].kind is InputKind.USER_INPUT


def _takes_in_a_norm(weight: Node) -> bool:
    """Whether the weight's convolution feeds a batch norm.

    Quantization folds the norm into it, and needs its weights to be parameters.
    """
    convolutions = (user for user in weight.users if name_of(user).startswith("conv"))
    return any("batch_norm" in name_of(reader) for user in convolutions for reader in user.users)


def _renamed(spec: Any, value: object) -> Any:
    name = value.name if isinstance(value, Node) else spec.arg.name
    return dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=name))

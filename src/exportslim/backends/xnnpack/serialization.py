"""Writing a subgraph with the installed ExecuTorch's own schema and serializer."""

import dataclasses
import hashlib
import importlib.metadata
import math
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import serialize_xnnpack_binary
from torch.torch_version import TorchVersion

from exportslim.backends.private import WORTH_DEFERRING, deferred_bytes
from exportslim.backends.xnnpack import private
from exportslim.backends.xnnpack.subgraph import (
    HALF_FILTERS,
    UNBOUNDED,
    Affine,
    DataFile,
    Dynamic,
    Operation,
    Scales,
    Subgraph,
    Value,
)
from exportslim.graph import sizes
from exportslim.graph.signature import blocks_of_bytes, bytes_by_element

_NO_VALUE = 2**32 - 1
_BY_NAME = 2**64 - 1  # in place of an offset, for bytes that are in the file's named data
_INPUT, _OUTPUT = 1, 2
_ALIGNMENT = 16


def lacking_kinds() -> frozenset[str]:
    """Return the operations that only later releases than the installed one have."""
    lacking = {kind for kind in ("ApproxGelu",) if not hasattr(schema, f"XNN{kind}")}
    is_old = TorchVersion(importlib.metadata.version("executorch")) < "1.6"
    return frozenset(lacking | {HALF_FILTERS} if is_old else lacking)


def serialized(subgraph: Subgraph) -> tuple[bytes, Any]:
    """Return the delegate's blob, and the ``NamedDataStoreOutput`` that holds its weights."""
    writer = _Writer(subgraph)
    return serialize_xnnpack_binary(writer.graph, bytearray()), writer.store.get_named_data_store_output()


class _Writer:
    def __init__(self, subgraph: Subgraph):
        self.store = private.named_data_store()
        externals = [*subgraph.inputs, *subgraph.outputs]
        unused = schema.ConstantDataOffset(0, 0)  # index 0 stands for no data
        self.graph = schema.XNNGraph("0", [], [], len(externals), [], [], [unused])
        self._ids: dict[Value, int] = {}
        self._first_uses: dict[str, str] = {}  # by the digest of the bytes
        for position, value in enumerate(externals):
            is_input = position < len(subgraph.inputs)
            self._define(value, position, _INPUT if is_input else _OUTPUT)
            (self.graph.input_ids if is_input else self.graph.output_ids).append(self._ids[value])
        for operation in subgraph.operations:
            self._add(operation)

    def _add(self, operation: Operation) -> None:
        for value in (*operation.inputs, operation.output):
            if value not in self._ids:
                self._define(value, use=_description(operation))
        kind = getattr(schema, f"XNN{operation.kind}")
        slots = [field.name for field in dataclasses.fields(kind) if field.name.endswith("_id")]
        slots.remove("output_id")
        operands = dict.fromkeys(slots, _NO_VALUE) | dict(
            zip(slots, map(self._ids.get, operation.inputs), strict=False)
        )
        fields = {"flags": 0, **operation.attributes, **operands, "output_id": self._ids[operation.output]}
        bounds = [f"{bound:+}" if math.isinf(bound) else float(bound) for bound in operation.bounds]
        clamped = None if operation.bounds == UNBOUNDED else schema.OutputMinMax(*bounds)
        self.graph.xnodes.append(schema.XNode(kind(**fields), operation.debug_handle, clamped))

    def _define(self, value: Value, position: int = _NO_VALUE, flags: int = 0, use: str = "") -> None:
        self._ids[value] = len(self._ids)
        data = self._stored(value.load, value.data_file, use) if value.load else 0
        dims = [sizes.hint(size) for size in value.shape]
        datatype = schema.XNNDatatype[f"xnn_datatype_{_datatype_of(value)}"]
        tensor = schema.XNNTensorValue(datatype, len(dims), dims, data, position, flags, self._ids[value])
        if value.quantization is not None:
            tensor = schema.XNNQuantizedTensorValue(tensor, self._parameters(value))
        self.graph.xvalues.append(schema.XValue(tensor))

    def _parameters(self, value: Value) -> Any:
        quantization = value.quantization
        if isinstance(quantization, Affine):
            return schema.PerTensorQuant(*quantization)
        if isinstance(quantization, Dynamic):
            return schema.PerTokenDynamicQuant(quantization.axes)
        assert quantization
        scales, dtype = quantization.values, torch.bfloat16 if quantization.group_size else torch.float32
        where = {
            "scale_buffer_idx": self._stored(lambda: scales.to(dtype), value.data_file, "scales"),
            "num_scales": scales.numel(),
        }
        if quantization.group_size:
            return schema.PerChannelGroupQuant([], quantization.axis, quantization.group_size, **where)
        return schema.PerChannelQuant([], quantization.axis, **where)

    def _stored(self, load: Callable[[], torch.Tensor], data_file: DataFile | None, use: str) -> int:
        """Return the index of a constant. The store keeps equal bytes once, whatever their keys.

        A large one is loaded again when the file is written, so no copy of it waits until then.

        The runtime caches a packed weight under its key, so a key also says how the weight is packed. Within
        one delegate it finds that key by the address of the bytes. So where equal bytes have another use,
        they get a suffix that no kernel reads, and with it an address of their own.
        """
        tensor, hashed, suffix = load(), hashlib.sha256(), b""
        for block in blocks_of_bytes(tensor):
            hashed.update(block)
        size, name = tensor.nbytes, data_file.name if data_file else None
        # Bytes that are found by name may be swapped for any others, so they always get the suffix.
        if name or self._first_uses.setdefault(hashed.hexdigest(), use) != use:
            hashed.update(suffix := hashlib.sha256(use.encode()).digest())
        digest = hashed.hexdigest()
        if size + len(suffix) < WORTH_DEFERRING:
            data = b"".join([*blocks_of_bytes(tensor), suffix])
        else:
            data = deferred_bytes(
                lambda: chain(blocks_of_bytes(load()), [suffix]), size + len(suffix), hashed.digest()
            )
        key = f"{name}:{_digest(use.encode())[:16]}" if name else _digest(f"{digest} {use}".encode())[:32]
        self.store.add_named_data(key, data, _ALIGNMENT, data_file.tag if data_file else None)
        self.graph.constant_data.append(schema.ConstantDataOffset(_BY_NAME, size, key))
        return len(self.graph.constant_data) - 1


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def _description(operation: Operation) -> str:
    """Return all that decides how XNNPACK packs an operation's weights.

    The bias is left out, since the cache appends its key to the filter's.
    """
    parts: list[object] = [operation.kind, operation.attributes]
    for value in (*operation.inputs[:2], operation.output):
        quantization = value.quantization
        if isinstance(quantization, Scales):
            parts.append(_digest(bytes_by_element(quantization.values).numpy().data))
        else:
            parts.append(quantization)
        parts += [value.dtype, list(value.shape) if value.load else None]
    return repr(parts)


def _datatype_of(value: Value) -> str:
    quantization, bits = value.quantization, value.dtype.itemsize * 8
    if isinstance(quantization, Scales):
        is_narrow = quantization.bits == 4
        return "qbint4" if quantization.group_size else "qcint4" if is_narrow else f"qcint{bits}"
    if isinstance(quantization, Dynamic):
        return "qdint8"
    return f"qint{bits}" if quantization else f"fp{bits}"

"""Tensors and plain values in any nest of containers, as named tensors and with no pickle."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dcfast.engine.task import Tensors

SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "size": torch.Size}
FACTORIES: dict[str, type] = {kind.__name__: kind for kind in (dict, list, int, float)}
DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Unstorable(Exception):
    """Its text names the type of the value."""


class StateCodec:
    """The nest is JSON, whose bytes are one more tensor. A parameter is stored as its name."""

    def __init__(self, parameters: Mapping[str, Tensor], device: torch.device, prefix: str) -> None:
        self._parameters, self._device, self._prefix = parameters, device, prefix
        self._names = {id(parameter): name for name, parameter in parameters.items()}

    def can_pack(self, value: Any) -> bool:
        try:
            self._encode(value, {})
        except (Unstorable, RecursionError):
            return False
        return True

    def pack(self, value: Any) -> Tensors:
        found: dict[Tensor, int] = {}
        nest = self._encode(value, found)
        places = [
            # Rounding follows the layout, and some optimisers keep their counts on the host.
            (torch.empty_like(tensor, device="meta").stride(), tensor.device == self._device)
            for tensor in found
        ]
        text = json.dumps({"nest": nest, "places": places})
        packed = {str(n): tensor.detach().to("cpu", copy=True) for tensor, n in found.items()}
        packed["nest"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        return {self._prefix + name: tensor for name, tensor in packed.items()}

    def unpack(self, packed: Mapping[str, Tensor]) -> Any:
        record = json.loads(packed[f"{self._prefix}nest"].numpy().tobytes())
        tensors = []
        for number, (stride, on_device) in enumerate(record["places"]):
            stored = packed[f"{self._prefix}{number}"]
            device = self._device if on_device else "cpu"
            tensors.append(stored.new_empty_strided(stored.shape, stride, device=device))
            tensors[-1].copy_(stored)
        return self._decode(record["nest"], tensors)

    def _encode(self, value: Any, found: dict[Tensor, int]) -> Any:
        """A plain value as it is, and any other as a list that starts with its kind."""
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return [kind, value.tolist(), value.dtype.str, value.shape]
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._names:
            return ["parameter", self._names[id(value)]]
        if isinstance(value, Tensor) and value.layout == torch.strided:
            return ["tensor", found.setdefault(value, len(found))]
        if isinstance(value, torch.dtype):
            return ["dtype", str(value)]
        if isinstance(value, torch.Generator):
            return ["generator", value.get_state().tolist(), value.device.type == "cpu"]
        if isinstance(value, dict):
            factory = getattr(value, "default_factory", None)
            if factory is None or factory in FACTORIES.values():
                pairs = [self._encode(pair, found) for pair in value.items()]
                return ["dict", pairs, factory and factory.__name__]
        if isinstance(value, deque):
            return ["deque", self._encode(list(value), found), value.maxlen]
        for name, container in SEQUENCES.items():
            if type(value) is container:
                return [name, [self._encode(item, found) for item in value]]
        raise Unstorable(type(value).__name__)

    def _decode(self, code: Any, tensors: list[Tensor]) -> Any:
        match code:
            case ["array", values, dtype, shape]:
                return np.array(values, dtype).reshape(shape)
            case ["scalar", value, dtype, _]:
                return np.dtype(dtype).type(value)
            case ["parameter", name]:
                return self._parameters[name]
            case ["tensor", number]:
                return tensors[number]
            case ["dtype", name]:
                return DTYPES[name]
            case ["generator", state, on_host]:
                generator = torch.Generator("cpu" if on_host else self._device)
                return generator.set_state(torch.tensor(state, dtype=torch.uint8))
            case ["dict", pairs, factory]:
                entries = dict(self._decode(pair, tensors) for pair in pairs)
                return defaultdict(FACTORIES[factory], entries) if factory else entries
            case ["deque", items, length]:
                return deque(self._decode(items, tensors), length)
            case [kind, items]:
                return SEQUENCES[kind]([self._decode(item, tensors) for item in items])
        return code

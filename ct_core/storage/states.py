"""The state of all that a run keeps, in a form that `torch.load` reads without running code."""

import copy
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ct_core.nets import Network
from ct_core.support import BadInputError

_PLAIN = (bool, int, float, complex, str, type(None), torch.dtype, torch.Size)
_LONGEST_INTEGER = 2000  # bits
_TAG = "ticks-to-flows type"  # marks a dict that stands for a value of another type


def state_of(name: str, thing: Any) -> Any:
    """A CPU copy of the state of `thing`. Raises `BadInputError` if it cannot be stored."""
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        thing = thing.state_dict()
    elif isinstance(thing, np.random.Generator):
        thing = thing.bit_generator.state
    elif isinstance(thing, torch.Generator):
        thing = thing.get_state()
    elif not isinstance(thing, np.ndarray | Tensor | dict | list):
        raise BadInputError(
            f"cannot keep {name}, of type {type(thing).__name__}: it must have state_dict() and "
            "load_state_dict(), or be an array, a tensor, a random generator, a dict or a list"
        )
    return _storable(name, thing)


def load_state(thing: Any, stored: Any) -> None:
    """Put what `state_of` gave back into `thing`, in place."""
    state = as_it_was(stored)
    if isinstance(thing, Network):
        thing.load_seed(state)
    elif hasattr(thing, "load_state_dict"):
        thing.load_state_dict(state)
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = state
    elif isinstance(thing, torch.Generator):
        thing.set_state(state)
    elif isinstance(thing, dict):
        thing.clear()
        thing.update(state)
    elif isinstance(thing, list):
        thing[:] = state
    elif thing.shape != state.shape:
        raise ValueError(f"its shape is {tuple(thing.shape)}, and was {tuple(state.shape)}")
    else:
        (thing.detach() if isinstance(thing, Tensor) else thing)[...] = state


def has_finite_weights(thing: Any) -> bool:
    """A plain module's buffers do not count, as a mask may well hold -inf."""
    if not isinstance(thing, nn.Module):
        return True
    weights = thing.state_dict().values() if isinstance(thing, Network) else thing.parameters()
    return all(weight.isfinite().all() for weight in weights)


def as_it_was(stored: Any) -> Any:
    """A stored state, with its NumPy arrays and deques made again."""
    if type(stored) in (list, tuple):
        return type(stored)(map(as_it_was, stored))
    if type(stored) not in (dict, OrderedDict):
        return stored
    match stored.get(_TAG):
        case "array":
            return stored["value"].numpy().copy()
        case "scalar":
            return stored["value"].numpy()[()]
        case "deque":
            return deque(as_it_was(stored["value"]), stored["maxlen"])
        case "bytes":
            return bytes.fromhex(stored["value"])
        case "integer":
            return int(stored["value"], 16)
        case "pairs":
            return dict(as_it_was(stored["value"]))
    restored = copy.copy(stored)  # a network's state has its probe as an attribute
    restored.update((key, as_it_was(value)) for key, value in stored.items())
    return restored


def _storable(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {_TAG: kind, "value": torch.from_numpy(np.array(value, order="C"))}
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    # Pickle writes b"" and a very long integer in ways that a default `torch.load` refuses.
    if type(value) is bytes:
        return {_TAG: "bytes", "value": value.hex()}
    if type(value) is int and value.bit_length() > _LONGEST_INTEGER:
        return {_TAG: "integer", "value": hex(value)}
    if type(value) in _PLAIN:
        return value
    if isinstance(value, deque):
        return {_TAG: "deque", "value": _storable(name, list(value)), "maxlen": value.maxlen}
    if type(value) in (list, tuple):
        return type(value)(_storable(name, item) for item in value)
    if isinstance(value, Mapping):
        pairs = [(_key(name, key), _storable(f"{name}[{key!r}]", x)) for key, x in value.items()]
        try:
            items = dict(pairs)
        except TypeError:  # a key has become a tagged dict
            return {_TAG: "pairs", "value": pairs}
        return Counter(items) if isinstance(value, Counter) else items  # a scheduler has one
    raise BadInputError(
        f"cannot keep {name}, of type {type(value).__name__}: a checkpoint holds tensors, arrays "
        "of numbers, numbers, text, and plain dicts, lists and tuples of these"
    )


def _key(name: str, key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(_key(name, part) for part in key)
    return _storable(f"a key of {name}", key.item() if isinstance(key, np.generic) else key)

"""Teaches `flax.serialization` this package's pytrees, without importing Flax."""

import copy
import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

import jax
import numpy as np

from jax_embag._formats.quantized import QuantizedTable
from jax_embag._raw.vocabulary import Vocabulary

_MODULE = "flax.serialization"


def register_with_flax() -> None:
    """Registers the classes now if Flax has been imported, and otherwise when it is."""
    if _MODULE in sys.modules:
        _register(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _RegisterOnImport())


class _RegisterOnImport:
    """An import hook that calls `_register` as soon as `flax.serialization` has been imported."""

    def find_spec(self, name: str, *args: Any, **kwargs: Any) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        others = (x for x in sys.meta_path if x is not self and hasattr(x, "find_spec"))
        spec = next(filter(None, (x.find_spec(name, *args, **kwargs) for x in others)), None)
        if spec is not None:
            loader: Any = copy.copy(spec.loader)  # A loader may serve other modules too.
            loader.exec_module = functools.partial(_import_and_register, loader.exec_module)
            spec.loader = loader
        return spec


def _import_and_register(exec_module: Callable[[object], None], flax: object) -> None:
    exec_module(flax)
    _register(flax)


def _register(flax: Any) -> None:
    for cls in QuantizedTable, Vocabulary:
        handlers = (functools.partial(x, flax) for x in (_to_state_dict, _from_state_dict))
        flax.register_serialization_state(cls, *handlers, override=True)


def _to_state_dict(flax: Any, value: Any) -> Any:
    """Stores the static fields too: packed bytes of one shape fit several bits and widths."""
    return flax.to_state_dict(vars(value))


def _from_state_dict(flax: Any, target: Any, state: object) -> Any:
    stored = None
    if isinstance(state, dict) and state.keys() == vars(target).keys():
        stored = type(target)(**flax.from_state_dict(vars(target), state))
    if _form(stored) != _form(target):
        raise ValueError(
            f"At {flax.current_path()}, the target is {target}, but the checkpoint holds "
            f"{stored or 'something else'}. Restore it into a target like the one that was saved."
        )
    return stored


def _form(tree: object) -> object:
    """What a checkpoint and its target must agree on: structure, static fields and shapes."""
    return jax.tree.structure(tree), [np.shape(x) for x in jax.tree.leaves(tree)]

"""Lets `jax.export` serialize functions that take or return this package's pytrees."""

import json
from typing import TypeVar

import jax

Class = TypeVar("Class", bound=type)


def exportable(cls: Class) -> Class:
    """Registers a pytree class whose static data is a tuple of strings, numbers or None."""
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jax_embag.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode() if static else b"",
        deserialize_auxdata=lambda stored: tuple(json.loads(bytes(stored) or b"[]")),
    )
    return cls

"""Makes the public classes and functions report the module that users import them from."""

import inspect
import sys


def set_public_module(module: str) -> None:
    """Sets `__module__` for each name in the module's `__all__`.

    Reprs, tracebacks and pickles then say `jax_embag.Bags`, which stays valid when files move.
    """
    namespace = vars(sys.modules[module])
    for public in (namespace[name] for name in namespace["__all__"]):
        if inspect.ismodule(public):
            continue
        # doctest skips a method whose module differs from that of its class.
        for member in map(inspect.unwrap, vars(public).values()):
            if inspect.isfunction(member) and member.__module__ == public.__module__:
                member.__module__ = module
        public.__module__ = module

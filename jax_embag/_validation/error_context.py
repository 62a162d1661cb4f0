"""Says in an error's message which feature, or which part of a batch, it is about."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Puts "In <place>: " before the message of a plain IndexError, TypeError or ValueError."""
    try:
        yield
    except (IndexError, TypeError, ValueError) as error:
        if type(error) in (IndexError, TypeError, ValueError):
            error.args = (f"In {place}: {error}",)
        raise


def naming_feature(name: str) -> contextlib.AbstractContextManager[None]:
    return naming(f"the feature {name!r}")

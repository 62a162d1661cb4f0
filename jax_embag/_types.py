"""Names for the types that cross modules."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = np.ndarray[Any, Any]
Arrays: TypeAlias = Sequence[jax.Array]
AnyArray: TypeAlias = jax.Array | HostArray
# Lists, and anything else that NumPy can read, are accepted wherever an array is.
ArrayInput: TypeAlias = jax.typing.ArrayLike | Sequence[Any]

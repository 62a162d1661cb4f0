"""Lists a lookup's ids as the entries of its table's gradient."""

import jax.numpy as jnp
import numpy as np

from jax_embag._base.types import Array, Arrays, DType
from jax_embag._ffi.platforms import Call, height_operand
from jax_embag._formats import segments
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._primitives.bag_kernel import call_on_bags
from jax_embag._primitives.kernel import Kernel, Operand, Result

_INT32, _UINT32 = np.dtype(np.int32), np.dtype(np.uint32)


def coo_keys(ids: Array, valid: Array) -> Array:
    """A `CooGrad`'s keys: each valid id plus one, and 0 for any other."""
    return jnp.where(valid, ids.astype(np.uint32) + 1, 0).ravel()


class _ListEntries(Kernel[Arrays]):
    """Returns a `CooGrad`'s keys, its bag ids, and its positions for `max` or weights if any.

    The caller must fold the bags' scales into the weights, and give the divisors the weights' type.
    """

    multiple_results = True
    num_constant_operands = 1

    def result_types(self, bags: BagCSR, weights: Operand, *, for_max: bool) -> list[Result]:
        extra = [_INT32] if for_max else _weight_types(bags, weights)
        return [Result((bags.ids.size,), dtype) for dtype in (_UINT32, _INT32, *extra)]

    def reference(self, bags: BagCSR, weights: Operand, *, for_max: bool) -> Arrays:
        keys, bag_ids = coo_keys(bags.ids, bags.valid_mask()), segments.bag_ids(bags).ravel()
        in_bag = (bag_ids < bags.num_bags) & bags.offsets_are_valid()
        bag_ids = jnp.where(in_bag, bag_ids, -1)
        if for_max:
            return [keys, bag_ids, jnp.where(in_bag, segments.position_in_bag(bags).ravel(), 0)]
        if not _weight_types(bags, weights):
            return [keys, bag_ids]
        divisors = 1.0 if bags.divisors is None else segments.take(bags.divisors, bag_ids)
        adds = in_bag & (divisors != 0)
        factors = (1 if weights is None else weights.ravel()) / jnp.where(adds, divisors, 1)
        return [keys, jnp.where(adds, bag_ids, -1), jnp.where(adds, factors, 0)]

    def native(self, call: Call, bags: BagCSR, weights: Operand, *, for_max: bool) -> Arrays:
        keys, bag_ids, extra = [*call.results, None][:3]
        results = [keys, bag_ids, *((None, extra) if for_max else (extra, None))]
        height = height_operand(bags.num_rows)
        return call_on_bags(call, bags, weights, bags.divisors, height, results=results)


def _weight_types(bags: BagCSR, weights: Operand) -> list[DType]:
    return [x.dtype for x in (weights, bags.divisors) if x is not None][:1]


class _DropEntries(Kernel[Array]):
    """Zeroes a `CooGrad`'s keys in place if the int32 flag is set, and otherwise touches none.

    With a `where` on 65,536 keys, one workload's step took about 3% longer on two Zen 3 cores.
    """

    cpu_only = True
    native_on_automatic_mesh = False

    def result_types(self, keys: Array, _: Array) -> list[Result]:
        return [Result.like(keys)]

    def reference(self, keys: Array, flag: Array) -> Array:
        return jnp.where(flag != 0, 0, keys)

    def native(self, call: Call, keys: Array, flag: Array) -> Arrays:
        return call(keys, flag, in_place=[0])


_drop_entries = _DropEntries("drop_entries")
list_entries = _ListEntries("list_entries")


def drop_entries(keys: Array, flag: Array) -> Array:
    """Zeroes the keys if the flag is set. For few keys, XLA's `where` is faster than the kernel."""
    many = isinstance(keys.size, int) and keys.size >= 2**15
    return (_drop_entries if many else _drop_entries.reference)(keys, flag)

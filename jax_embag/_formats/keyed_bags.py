"""The bags of several features as one batch."""

import dataclasses
from collections import Counter
from collections.abc import Iterable

import jax

from jax_embag._base.types import PyTree
from jax_embag._formats import sequences
from jax_embag._formats.bags import Bags, checked_offsets, stored_ids
from jax_embag._formats.export_registry import exportable
from jax_embag._formats.raw_ids import RawIds


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, init=False)
class KeyedBags:
    """The bags of F features for B samples, laid out as in TorchRec's `KeyedJaggedTensor`.

    It is a pytree of two or three arrays however many features there are, so `jit` takes it far
    faster than a dict of `Bags`. `keyed[name]` gives one feature's `Bags`, also under `jit`. Its
    arrays of ids and weights are as long as the whole batch's.

    Attributes:
        names: the features, in any order. They are static.
        bags: F·B bags, feature after feature. Features in "max" mode ignore its weights. If it is
            in parts, each part holds every feature, for its share of the samples.

    Examples:
        >>> import jax_embag as je
        >>> keyed = je.KeyedBags(["seen", "genre"], je.Bags.from_lengths([7, 9, 2], [2, 0, 0, 1]))
        >>> keyed.names
        ('seen', 'genre')
        >>> print(keyed["genre"].indices[:1], keyed["genre"].offsets)
        [2] [0 0 1]
    """

    names: tuple[str, ...]
    bags: Bags

    def __init__(self, names: Iterable[str], bags: Bags) -> None:
        if not isinstance(bags, Bags):
            raise TypeError(
                f"bags must be a Bags, but got {type(bags).__name__}. To pack a dict of lists, "
                "use pack_features."
            )
        vars(self).update(names=checked_names(names), bags=bags)

    def __getitem__(self, name: str) -> Bags:
        if name not in self.names:
            raise KeyError(f"There is no feature {name!r}; the features are {list(self.names)}.")
        arrays = checked_offsets(self.bags), stored_ids(self.bags), self.bags.weights
        count = bags_per_feature(self)
        offsets, ids, weights = sequences.select(*arrays, self.names.index(name) * count, count)
        return Bags(RawIds(ids) if isinstance(self.bags.indices, RawIds) else ids, offsets, weights)

    __iter__ = None  # Python would otherwise iterate by asking for the features 0, 1, and so on.

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], tuple[str, ...]]:
        return [(jax.tree_util.GetAttrKey("bags"), self.bags)], self.names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], children: Iterable[PyTree]) -> "KeyedBags":
        keyed, (bags,) = object.__new__(cls), children
        vars(keyed).update(names=names, bags=bags)
        return keyed


def bags_per_feature(keyed: KeyedBags) -> int:
    """The number of bags that each feature has, in each part."""
    *parts, num_offsets = keyed.bags.offsets.shape
    count, extra = divmod(num_offsets - 1, len(keyed.names))
    if extra:
        raise ValueError(
            f"The KeyedBags has {num_offsets - 1} bags{' in each part' if parts else ''}, which "
            f"its {len(keyed.names)} features cannot share equally. Give each feature a bag for "
            "every sample."
        )
    return count


def checked_names(names: Iterable[str]) -> tuple[str, ...]:
    ordered = isinstance(names, Iterable) and not isinstance(names, str | set | frozenset | range)
    listed = tuple(names) if ordered else ()
    if not listed or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"The features' names must be a list of one or more strings: {names!r}.")
    name, count = Counter(listed).most_common(1)[0]
    if count > 1:
        raise ValueError(f"The feature {name!r} is named {count} times. Name each once.")
    return tuple(map(str, listed))

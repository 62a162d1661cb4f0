"""The sources of a matrix's scales and divisors. None of them is differentiated."""

from jax_embag._backends import native, pure
from jax_embag._primitives import shards
from jax_embag._primitives.kernel import Kernel
from jax_embag._primitives.roles import Role

id_norms = Kernel(
    "id_norms", (Role.TABLE,), (Role.PER_ID,), pure.id_norms, native.id_norms, shards.norm_of_norms
)
id_counts = Kernel(
    "id_counts", (), (Role.PER_ID,), pure.id_counts, native.id_counts, mixes_bags=True
)
bag_sizes = Kernel("bag_sizes", (), (Role.PER_BAG,), pure.bag_sizes, native.bag_sizes)

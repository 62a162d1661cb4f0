"""A stacked step on 26 tables of one width takes at most 40 launches and memsets on a GPU.

The emulation counts those of our handlers, and XLA's GPU compiler shows its own.
"""

import re

import jax
import numpy as np
import pytest

import jax_embag as je
from tests.cuda import emulated, offline
from tests.sparse.support import make_step

HANDLERS, XLA = 32, 8
NAMES, SAMPLES = [f"{i:02}" for i in range(26)], 2048
STACK = je.TableStack({name: je.TableSpec(2000 + int(name), 4) for name in NAMES})
TX = je.optim.rowwise_adagrad(0.1)
IDS = np.arange(SAMPLES, dtype=np.int32)[:, None] % 2000
BATCHES = {
    "one-hot": dict.fromkeys(NAMES, IDS),
    "ragged": dict.fromkeys(NAMES, je.Bags.from_lengths(IDS.repeat(2), [1, 3] * (SAMPLES // 2))),
    "keyed": je.pack_features(dict.fromkeys(NAMES, IDS.repeat(2, axis=1))),
}
each_batch = pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
step = make_step(lambda p, batch: (STACK.lookup(p, batch, concatenate=True) ** 2).sum(), TX)


def start():
    params = STACK.stack({name: np.ones((2000 + int(name), 4), np.float32) for name in NAMES})
    return jax.block_until_ready((params, TX.init(params)))


@each_batch
@pytest.mark.kernels
@pytest.mark.skipif(not emulated.LIBRARY, reason="`make test-emulated` runs it")
def test_the_handlers_launches(batch):
    carried = start()
    emulated.hosting.take_launch_count()
    jax.block_until_ready(jax.jit(step)(*carried, batch))
    assert 0 < emulated.hosting.take_launch_count() <= HANDLERS


@each_batch
@pytest.mark.inspects
@pytest.mark.skipif(not offline.ENABLED, reason="`make test-gpu-compiler` runs it")
def test_xlas_own_launches(batch):
    text = offline.compiled(step, *start(), batch, donate_argnums=(0, 1)).as_text()
    operations = re.findall(
        r"^ +(?:ROOT )?%\S+ = .*? ([a-z-]+)\(", text.partition("\nENTRY")[2], re.M
    )
    free = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "custom-call"}
    launched = [name for name in operations if name not in free]
    assert set(launched) <= {"fusion", "copy"}
    assert 0 < len(launched) <= XLA

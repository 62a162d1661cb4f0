"""examples/sharded.py, in two processes that talk over gloo."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support import output_of


def train(*options):
    sizes = "--rows", "10000", "--steps", "50"
    output = output_of("examples/sharded.py", *sizes, *map(str, options), JAX_PLATFORMS="cpu")
    return output, [float(x) for x in re.findall(r"(?:loss|norm:) (\S+)", output)]


def test_two_processes_train_to_one_devices_result():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = "--cpu-devices", 2, "--coordinator", address, "--processes", 2, "--process"
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda number: train(*shared, number), range(2)))
    _, (first, last, norm) = train("--cpu-devices", 1)
    assert last < first / 4
    for output, figures in results:
        assert "2500 on each of 4 devices" in output
        np.testing.assert_allclose(figures, [first, last, norm], rtol=1e-4, atol=1e-6)

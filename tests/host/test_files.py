"""What `HostTables` leaves in its files when a process stops, and how another resumes."""

import itertools
import shutil
import signal
import sys
import threading

import numpy as np
import pytest

import jax_embag as je
from tests.host.support import MAX_ROWS, assert_same, batches, stepper, tables, train, trained_whole
from tests.support import assert_equal, output_of, run_python

TX = je.optim.adam(0.1)


def opened(folder, tx=TX):
    """The tables in the folder, which start as `tables()`."""
    for name, table in tables().items():
        if not (folder / f"{name}.npy").exists():
            np.save(folder / f"{name}.npy", table)
    params = {name: np.load(folder / f"{name}.npy", mmap_mode="r+") for name in MAX_ROWS}
    return je.HostTables(params, tx, max_rows=MAX_ROWS, directory=folder / "state")


def assert_resumes(folder, steps):
    host = opened(folder)
    assert host.steps == steps
    assert_same(train(host, TX, itertools.islice(batches(), steps, None)), trained_whole(TX))


def failing_batches():
    yield from batches(3)
    raise OSError("no more data")


@pytest.mark.parametrize("ahead", [0, 1, 4])
@pytest.mark.parametrize("stop", ["break", "error", "batches"])
def test_a_loop_that_stops_keeps_every_step(stop, ahead, tmp_path):
    def run(host):
        given = failing_batches() if stop == "batches" else batches()
        for number, arguments in enumerate(host.stream(given, ahead)):
            if number == 3 and stop == "error":
                raise OSError("no more room")
            host.put(*stepper(TX)(*arguments))
            if number == 2 and stop == "break":
                break
        raise OSError("no more steps")

    with pytest.raises(OSError, match="no more"):
        run(opened(tmp_path))
    assert_resumes(tmp_path, 3)


def test_a_stream_that_a_variable_holds_is_saved_by_arrays(tmp_path):
    host = opened(tmp_path)
    stream = host.stream(batches())
    host.put(*stepper(TX)(*next(stream)))
    host.arrays()
    assert_resumes(tmp_path, 1)


def test_a_directory_that_another_has_trained_must_be_opened_again(tmp_path):
    first, second = opened(tmp_path), opened(tmp_path)
    train(first, TX, batches(3))
    with pytest.raises(ValueError, match="Open it again"):
        train(second, TX, batches(3))
    assert_resumes(tmp_path, 3)


@pytest.mark.parametrize("view", [lambda x: x, np.asarray, lambda x: np.asarray(x[1:])])
def test_a_file_that_would_not_get_the_steps_is_refused(view, tmp_path):
    np.save(tmp_path / "item.npy", tables()["item"])
    table = view(np.load(tmp_path / "item.npy", mmap_mode="c"))
    with pytest.raises(ValueError, match="would not reach its file"):
        je.HostTables({"item": table}, TX, max_rows=4, directory=tmp_path)


STOPPING = """
import os, pathlib, sys
from tests.host.test_files import TX, batches, opened, stepper
host = opened(pathlib.Path(sys.argv[1]))
stream = host.stream(batches())  # The name keeps it open.
for _ in range(3):
    host.put(*stepper(TX)(*next(stream)))
if sys.argv[2] == "kill":
    print(host.steps, flush=True)
    os.kill(os.getpid(), 9)
raise KeyError("stopped")
"""


def test_a_process_that_fails_keeps_every_step(tmp_path):
    result = run_python("-c", STOPPING, tmp_path, "raise")
    assert result.stderr.endswith("KeyError: 'stopped'\n")
    assert_resumes(tmp_path, 3)


def test_the_state_of_a_killed_process_is_refused(tmp_path):
    result = run_python("-c", STOPPING, tmp_path, "kill")
    assert (result.returncode, result.stdout) == (-signal.SIGKILL, "3\n")
    with pytest.raises(ValueError, match="was killed while it trained"):
        opened(tmp_path)
    shutil.rmtree(tmp_path / "state")
    assert_same(opened(tmp_path).arrays()[0], trained_whole(TX, 3)[0])


def test_a_copy_made_after_arrays_resumes(tmp_path):
    (folder := tmp_path / "live").mkdir()
    host = opened(folder)
    for arguments in host.stream(batches()):
        host.put(*stepper(TX)(*arguments))
        if host.steps == 2:
            with pytest.raises(ValueError, match="is being written"):
                opened(folder)
            host.arrays()
            shutil.copytree(folder, tmp_path / "copy")
    assert_resumes(tmp_path / "copy", 2)


def test_a_step_that_cannot_be_read_raises_and_takes_its_followers_with_it(tmp_path):
    host, gate = opened(tmp_path), threading.Event()

    def run():
        for number, arguments in enumerate(host.stream(batches(), ahead=2)):
            params, state = stepper(TX)(*arguments)
            if number == 3:
                host._thread.submit(gate.wait)  # The write then starts after the deletion.
            host.put(params, state)
            if number == 3:
                params["item"].delete()
                gate.set()

    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        run()
    assert_resumes(tmp_path, 3)


def test_a_state_that_does_not_belong_is_refused(tmp_path):
    train(opened(tmp_path), TX, batches(2))
    with pytest.raises(ValueError, match="these tables and this optimizer need"):
        opened(tmp_path, je.optim.adagrad(0.1))
    with pytest.raises(ValueError, match="are not as they were after the 2 steps"):
        je.HostTables(tables(), TX, max_rows=MAX_ROWS, directory=tmp_path / "state")
    path = tmp_path / "state" / "state_2.npy"
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match=r"state_2\.npy, which is damaged"):
        opened(tmp_path)


CAPPED = """
import pathlib, re, resource, sys
import jax, numpy as np, jax_embag as je
from tests.sparse.support import make_step
folder, tx = pathlib.Path(sys.argv[1]), je.optim.adam(0.5)
step = jax.jit(make_step(lambda p, ids, _: p["t"][ids["t"]].sum(), tx))

def run(table, directory):
    host = je.HostTables({"t": table}, tx, max_rows=3, directory=directory)
    for arguments in host.stream([({"t": [0, len(table) // 2, len(table) - 1]}, None)]):
        host.put(*step(*arguments))

run(np.zeros((9, 1024), "f4"), None)  # XLA then has its threads.
used = 1024 * int(re.search(r"VmData:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
cap = used + 2**28
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
run(np.lib.format.open_memmap(folder / "t.npy", "w+", "f4", (cap // 1024, 1024)), folder / "state")
"""


@pytest.mark.cpu_kernels
@pytest.mark.skipif(sys.platform != "linux", reason="this system is not Linux")
def test_a_table_of_four_times_the_memory_cap_trains(tmp_path):
    output_of("-c", CAPPED, tmp_path)
    table = np.load(tmp_path / "t.npy", mmap_mode="r")
    np.testing.assert_allclose(table[[0, len(table) // 2, -1]], -0.5, rtol=1e-4)
    assert_equal(table[1], np.zeros(1024))

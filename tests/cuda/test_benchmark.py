"""What the benchmark does only on a GPU, with stand-ins for the GPU's part."""

import types

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("flax")

from benchmarks import kernels, machine  # noqa: E402
from benchmarks.contenders import Task  # noqa: E402
from benchmarks.report import Report  # noqa: E402
from benchmarks.workloads import Workload  # noqa: E402


@pytest.mark.parametrize(
    ("version", "gpu", "flagged"),
    [
        ("0.10.1", True, False),
        ("0.10.2", True, True),
        ("0.11.0.dev20260701", True, True),
        ("0.11.1", True, False),
        ("0.10.2", False, False),
    ],
)
def test_a_baseline_with_a_slow_scatter_is_flagged(monkeypatch, version, gpu, flagged):
    monkeypatch.setattr(machine, "on_gpu", lambda: gpu)
    monkeypatch.setattr(machine.importlib.metadata, "version", lambda _: version)
    tables = [Report("step", [{peer: 1.0}]) for peer in ("plain JAX / stacked", "torch")]
    with_jax, without = (str(table.flagged(machine.baseline_flaw())) for table in tables)
    assert (f"NOT A FAIR BASELINE: jaxlib {version}" in with_jax) == flagged
    assert without == str(tables[1])


def test_a_profile_gives_each_kernels_cost_for_one_call(monkeypatch):
    events = []

    def call(_):
        for name, device, microseconds in [
            ("cudaLaunchKernel", "CPU", 500),
            ("Memset (Device)", "CUDA", 2),
            ("void embag::cuda::MergeKernel<int>(int)", "CUDA", 10),
            ("void embag::cuda::MergeKernel<float>(float)", "CUDA", 30),
        ]:
            span = torch.autograd.profiler_util.Interval(len(events), len(events) + microseconds)
            kind = getattr(torch.autograd.DeviceType, device)
            events.append(types.SimpleNamespace(name=name, device_type=kind, time_range=span))

    class Profiler(types.SimpleNamespace):
        def __enter__(self):
            events.clear()
            return types.SimpleNamespace(events=lambda: events)

        def __exit__(self, *_):
            pass

    monkeypatch.setattr(kernels, "on_gpu", lambda: True)
    monkeypatch.setattr(torch.profiler, "profile", Profiler)
    assert kernels.profile(call) == {"Memset": (1, 0.002), "MergeKernel": (2, 0.04)}
    with pytest.raises(RuntimeError, match="saw no kernel"):
        kernels.profile(lambda _: None)


def test_the_kernels_suite_compares_each_librarys_fastest_form(monkeypatch):
    costs = {
        "jax_embag": {"PoolAs": kernels.Cost(1, 3.0), "Memset": kernels.Cost(2, 1.0)},
        "torch/int32": {"bags": kernels.Cost(1, 6.0)},
        "torch/int64": {"bags": kernels.Cost(1, 7.0)},
    }
    contenders = {name: types.SimpleNamespace(call=name) for name in costs}
    monkeypatch.setattr(kernels.bags, "contenders_for", lambda *_: contenders)
    monkeypatch.setattr(kernels.bags, "least_bytes", lambda *_: 2e9)
    monkeypatch.setattr(kernels, "profile", costs.get)
    ours, totals = kernels.run([Workload(9, 4, 2, 2)], [], [Task.FORWARD], rate=1000)
    assert ours.rows[0] == {"Kernel": "PoolAs", "Launches": 1, "ms": 3.0, "Share": "75%"}
    assert [*totals.rows[0].values()] == ["9 x 4, 2 x 2: forward", 4.0, 6.0, 1.5, "50%"]

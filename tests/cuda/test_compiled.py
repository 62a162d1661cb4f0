"""What nvcc made of the kernels, from the report and the PTX that `make` keeps."""

import collections
import functools
import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import no_driver, output_of

REPORT = Path(sys.prefix) / "report"
pytestmark = pytest.mark.skipif(
    os.environ.get("JAX_EMBAG_CUDA") != "ON", reason="needs `make test` with JAX_EMBAG_CUDA=ON"
)

# Parts of the names of the kernels that read aligned rows, with S for their shape, and how many
# loads of 16 bytes each must have at least.
SHAPES = ["Half, float, 8", "BFloat16, float, 8", "float, float, 4", "double, double, 2"]
ON_TABLES = {
    "PoolAs<S": 4,
    "FillSlots<SumReducer<S": 4,
    "WriteRowsAs<S": 4,
    "FillSlots<GroupReducer<S": 4,
    "MaxAs<S": 2,
    "FillSlots<MaxReducer<S": 2,
    "DotsAs<S": 2,
    "NormsAs<S": 1,
}
ON_RUNS = {
    "FillSlots<RunReducer<S": 4,
    "StepRows<IdentityRule, S": 5,
    "StepPacks<IdentityRule, S": 5,
    "StepPacks<AdagradRule<{0}>, S": 6,
    "StepPacks<AdamRule<{0}>, S": 7,
    "StepPacks<FtrlRule<{0}>, S": 7,
    "StepRows<RowwiseAdagradRule<{0}>, S": 5,
    "StepRows<RowwiseAdamRule<{0}>, S": 6,
}
HOT = [
    *((name, shape, loads) for name, loads in ON_TABLES.items() for shape in SHAPES),
    *((name, shape, loads) for name, loads in ON_RUNS.items() for shape in SHAPES[2:]),
    *((name, "", 1) for name in ("CopyAs<8>", "JoinAs<8>", "PutAs<8>")),
]


def readable(symbols):
    names = subprocess.run(["c++filt"], input="\n".join(symbols), capture_output=True, text=True)
    return re.sub(r"(embag|cuda|\(anonymous namespace\))::", "", names.stdout).splitlines()


@pytest.fixture(scope="module")
def ptx():
    """The code of each of our kernels, by its name."""
    text = "".join(path.read_text() for path in sorted(REPORT.glob("*.ptx")))
    symbols, bodies = zip(*re.findall(r"\.entry (\w+)\((.*?)\n}\n", text, re.DOTALL), strict=True)
    named = zip(readable(symbols), bodies, strict=True)
    return {name: body for name, body in named if "cub::" not in name}


Usage = collections.namedtuple("Usage", "stored loaded registers")


@pytest.fixture(scope="module")
def usage(ptx):
    """The bytes that each of our kernels spills, and its registers."""
    pattern = (
        r"Function properties for (\w+)\n.* (\d+) bytes spill stores, (\d+) bytes spill loads\n"
        r".*Used (\d+) registers"
    )
    found = re.findall(pattern, (REPORT / "build.log").read_text())
    # The log grows with each build, and the last report of a kernel is the current one.
    reported = dict(zip(readable(x[0] for x in found), found, strict=True))
    return {name: Usage(*map(int, reported[name][1:])) for name in ptx}


def test_no_kernel_of_ours_spills(usage):
    assert [name for name, used in usage.items() if used.stored or used.loaded] == []


@pytest.mark.parametrize(("name", "shape", "loads"), HOT)
def test_aligned_rows_are_read_16_bytes_at_a_time(ptx, name, shape, loads):
    part = re.sub(r"\bS$", f"Shape<{shape}>", name.format(shape.split(",")[0]))
    bodies = [body for name, body in ptx.items() if re.search(rf"\b{re.escape(part)}", name)]
    assert bodies
    for body in bodies:
        assert len(re.findall(r"ld\.global(?:\.nc)?\.(?:v4\.\w32|v2\.\w64)", body)) >= loads
        assert not re.search(r"ld\.global(?:\.nc)?\.(?:v\d\.)?\w16", body)
        assert ".local" not in body


@functools.cache
def machine_code(source):
    """The disassembly of each kernel in one of the files in `ffi/cuda/ops`, by its name."""
    (tool,) = (x for x in importlib.metadata.files("nvidia-cuda-nvdisasm") if x.name == "nvdisasm")
    text = subprocess.check_output([tool.locate(), min(REPORT.glob(f"{source}*.cubin"))], text=True)
    parts = re.split(r"\n\.text\.(\w+):", text)
    return dict(zip(readable(parts[1::2]), parts[2::2], strict=True))


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_a_sum_asks_for_four_rows_and_the_next_ids_before_it_uses_a_row(shape):
    """The order in the PTX says nothing: ptxas may move each load down to its use."""
    kernels = [code for name, code in machine_code("pool").items() if f"Shape<{shape}>" in name]
    assert len(kernels) == 2
    for code in kernels:
        waiting, rows, ids = set(), 0, 0
        for line in code[code.index("LDG.E.128") :].splitlines():
            registers = [int(number) for number in re.findall(r"\bR(\d+)", line)]
            if waiting.intersection(registers[1:]):
                break
            if "LDG.E.128" in line:
                waiting, rows, ids = (
                    waiting | set(range(registers[0], registers[0] + 4)),
                    rows + 1,
                    0,
                )
            else:
                ids += "LDG" in line
        assert (rows, ids >= 8) == (4, True)  # There are loads for four ids of each width.


@pytest.mark.parametrize(
    ("name", "threads"),
    [
        ("PoolAs<Shape<float, float, 4>", 1280),
        ("PoolAs<Shape<BFloat16, float, 8>", 1024),
        ("WriteRowsAs<Shape<float, float, 4>", 1536),
        ("StepPacks<IdentityRule, Shape<float, float, 4>", 1536),
        ("StepPacks<AdamRule<float>, Shape<float, float, 4>", 1280),
        ("StepRows<RowwiseAdagradRule<float>, Shape<float, float, 4>", 1280),
    ],
)
def test_registers_leave_room_for_many_threads(usage, name, threads):
    (registers,) = (used.registers for kernel, used in usage.items() if f" {name}" in kernel)
    assert registers * threads <= 65_536


def test_no_integer_is_negated_for_a_minimum_or_maximum(ptx):
    """ptxas 13.0 can drop such a negation when it joins two maxima into one instruction."""
    for name, body in ptx.items():
        negated = set(re.findall(r"\sneg\.s32\s+(%r\d+)", body))
        compared = re.findall(r"\s(?:min|max)\.[su]32\s+%r\d+, (\S+), (\S+);", body)
        assert not negated & {operand for pair in compared for operand in pair}, name


def test_the_benchmark_has_a_short_name_for_each_kernel():
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    from benchmarks.kernels import short_name

    text = "".join((REPORT / f"{source}.ptx").read_text() for source in ("step_runs", "sort"))
    symbols = "\n".join(re.findall(r"\.entry (\w+)", text))
    signatures = subprocess.check_output(["c++filt"], input=symbols, text=True).splitlines()
    names = {*map(short_name, signatures)}
    assert names >= {
        "StepRows",
        "FillSlots",
        "MakeKeys",
        "MergeKernel",
        "DeviceRadixSortOnesweepKernel",
    }
    assert all(name.isidentifier() for name in names)


def test_the_only_atomic_is_an_or(ptx):
    atomics = {x for body in ptx.values() for x in re.findall(r"\s(?:atom|red)\.(\S+)", body)}
    assert atomics == {"global.or.b32"}


def test_the_module_needs_no_library_of_nvidias():
    code = """
import jax_embag as je, jax_embag._cuda as module
print(je.backend_info().platforms["cuda"], module.__file__)
"""
    kernels, path = output_of("-c", code).split()
    assert kernels == "native"
    assert not re.search(
        r"libcud", subprocess.check_output(["ldd", path], text=True).replace(path, "")
    )


@no_driver
def test_the_probe_names_a_driver_that_is_too_old(tmp_path):
    source = 'extern "C" int cuDriverGetVersion(int* version) { return *version = 11040, 0; }'
    build = "c++", "-shared", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"
    subprocess.run(build, input=source, text=True, check=True)
    code = "from jax_embag import _cuda; print(_cuda.probe_device(0))"
    fault = output_of("-c", code, LD_LIBRARY_PATH=str(tmp_path))
    assert re.match(r"CUDA driver version is insufficient .* the driver supports 11\.4", fault)

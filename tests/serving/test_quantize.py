"""Making a `QuantizedTable`, and its bytes in both peers' layouts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from jax_embag._ops.refine_scales import fit_grid
from tests.serving.support import BITS, exact_table, squared_errors
from tests.sharding.support import Placement
from tests.support import T, assert_close, assert_equal, temporary_bytes

from_packed = je.QuantizedTable.from_packed
each_size = pytest.mark.parametrize("bits", BITS)


def varied(rng, width=24):
    """Rows of many scales and means, with constant and tiny ones among them."""
    table = rng.standard_t(4, (600, width)) * 10 ** rng.uniform(-9, 2, (600, 1))
    table[::3] += rng.normal(size=(200, 1))
    table[:3] = [[0], [0.1], [-7]]
    return table.astype(np.float32)


def prepacked(table, bits, *search):
    torch = pytest.importorskip("torch")
    name = f"embedding_bag_{'byte' if bits == 8 else f'{bits}bit'}_prepack"
    return getattr(torch.ops.quantized, name)(torch.tensor(table), *search)


@each_size
def test_without_refining_the_bytes_are_pytorchs(bits, rng):
    table = varied(rng)
    want = prepacked(table, bits)
    assert_equal(je.quantize(table, bits, refine=False).to_packed(), want)
    assert_equal(from_packed(want, bits).to_packed(), want)


@each_size
@pytest.mark.parametrize("alignment", [1, 16])
def test_the_layout_of_fbgemms_inference(bits, alignment, rng):
    torch = pytest.importorskip("torch")
    ops = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    spec = "table", 600, 32, ops.SparseType(f"int{bits}"), ops.EmbeddingLocation.HOST
    layer = ops.IntNBitTableBatchedEmbeddingBagsCodegen(
        [spec], device="cpu", output_dtype=ops.SparseType.FP32, row_alignment=alignment
    )
    layer.fill_random_weights()
    ((stored, _),) = layer.split_embedding_weights(split_scale_shifts=False)
    packed = je.quantize(varied(rng, 32), bits).to_packed("tbe")
    stored[:, : packed.shape[1]] = torch.tensor(packed)
    theirs = layer(torch.arange(600, dtype=torch.int32), torch.arange(601, dtype=torch.int32))
    if alignment > 1:
        with pytest.raises(ValueError, match="Pass the table's width as features"):
            from_packed(stored, bits, layout="tbe")
    ours = from_packed(stored, bits, features=32 if alignment > 1 else None, layout="tbe")
    np.testing.assert_allclose(ours.dequantize(), theirs, rtol=1e-6, atol=1e-12)
    assert_equal(ours.to_packed("tbe"), packed)


@each_size
@pytest.mark.parametrize("alignment", [2, 4, 16, 128])
def test_aligned_rows_are_never_read_as_a_wider_table(bits, alignment, rng):
    table, floats = exact_table(rng, 9, 33, bits)
    rows = table.to_packed("tbe")
    rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % alignment)])
    assert_equal(from_packed(rows, bits, features=33, layout="tbe").dequantize(), floats)
    with pytest.raises(ValueError, match="Pass the table's width"):
        from_packed(rows, bits, layout="tbe")


@each_size
def test_rows_too_narrow_for_float16_get_the_nearest_values(bits):
    """Each lies within half a step, and no float16 step is finer than 2⁻²⁴."""
    ends = [(0, top) for top in np.geomspace(1e-9, 1e-2, 60)] + [
        (-2e-6, 1e-6),
        (0, 3e-6),
        (0, 1e-5),
    ]
    table = np.array([np.linspace(*x, 64) for x in ends], np.float32)
    stored = from_packed(je.quantize(table, bits).to_packed("tbe"), bits, layout="tbe")
    steps = np.ptp(table, axis=1) / (2**bits - 1)
    # At 8 bits it has been rounded twice, and a fit may clip the ends.
    assert (np.abs(stored.dequantize() - table).max(1) <= 1.1 * steps + 2**-25).all()


def test_a_narrow_row_far_from_zero_keeps_its_steps_in_fbgemms_layout():
    table = np.linspace(100.02, 100.03, 64, dtype=np.float32)[None]
    stored = from_packed(je.quantize(table).to_packed("tbe"), 8, layout="tbe")
    assert np.abs(stored.dequantize() - table).max() < 1e-4  # The nearest offset is 0.02 away.


@pytest.mark.parametrize("bits", [4, 2])
def test_refining_matches_pytorchs_widest_search(bits, rng):
    for table in rng.normal(size=(400, 64)), rng.standard_t(3, (400, 256)), rng.random((400, 16)):
        table = table.astype(np.float32)
        theirs = from_packed(prepacked(table, bits, True, 200, 0.5), bits)
        ours, peer = (squared_errors(x, table).sum() for x in (je.quantize(table, bits), theirs))
        assert np.sqrt(ours / peer) <= 1.01


@each_size
@pytest.mark.parametrize("width", [1, 7, 64])
def test_refining_makes_no_row_worse(bits, width, rng):
    table = varied(rng, width)
    plain, refined = (je.quantize(table, bits, refine=x) for x in (False, True))
    assert (refined.shape, refined.bits) == (table.shape, bits)
    assert refined.nbytes == plain.nbytes == 600 * (-(-width * bits // 8) + (8 if bits == 8 else 4))
    before, after = squared_errors(plain, table), squared_errors(refined, table)
    noise = width * (1e-7 * np.abs(table).max(1)) ** 2  # of decoding in float32
    assert (after <= 1.001 * before + noise).all()
    assert width == 1 or after.sum() < before.sum()


@each_size
@pytest.mark.parametrize("width", [0, 1, 5, 32])
def test_bytes_decode_and_survive_both_layouts(bits, width, rng):
    table, floats = exact_table(rng, 9, width, bits)
    assert_equal(table.dequantize(), floats)
    for layout in "torch", "tbe":
        again = from_packed(table.to_packed(layout), bits, features=width, layout=layout)
        assert_equal(again.to_packed(), table.to_packed())
    assert je.quantize(floats, bits).shape == (9, width)
    assert je.quantize(floats[:0], bits).dequantize().shape == (0, width)


def test_a_rows_fit_does_not_depend_on_its_block(rng):
    table = rng.normal(size=(300, 500)).astype(np.float32)
    assert_equal(je.quantize(table[-2:], 4).to_packed(), je.quantize(table, 4).to_packed()[-2:])


def test_any_way_to_hold_a_table_of_several_blocks(rng, tmp_path):
    def quantize(table):
        return je.quantize(table, 4, refine=False)  # The fit sees only a block's float32 copy.

    table = rng.normal(size=(1100, 500)).astype(jnp.bfloat16)
    floats = table.astype(np.float32)
    want = quantize(floats)
    np.save(tmp_path / "table.npy", floats)
    changed = np.load(tmp_path / "table.npy", mmap_mode="c")
    changed[:] = floats[::-1]  # These pages are not the file's, and must not be dropped.
    mapped = np.load(tmp_path / "table.npy", mmap_mode="r")
    for held in table, jnp.asarray(table), floats.astype(float, order="F"), mapped, changed[::-1]:
        assert_equal(quantize(held).to_packed(), want.to_packed())


def test_a_constant_is_quantized_under_jit(rng):
    constant = jnp.asarray(rng.normal(size=(300, 500)), jnp.bfloat16)
    got = jax.jit(lambda: je.quantize(constant, 4))()
    assert_equal(got.to_packed(), je.quantize(constant, 4).to_packed())


def test_a_pytorch_table_of_several_blocks(rng):
    torch = pytest.importorskip("torch")
    floats = rng.normal(size=(1100, 500)).astype(jnp.bfloat16).astype(np.float32)
    tensor = torch.tensor(floats, dtype=torch.bfloat16, requires_grad=True)
    assert_equal(*(je.quantize(x, 4, refine=False).to_packed() for x in (tensor, floats)))


@pytest.mark.parametrize("layout", ["batch", "rows", "rows and columns"])
def test_a_split_table_stays_split_by_rows(layout, rng):
    table, place = varied(rng), Placement(layout, "explicit")
    with jax.set_mesh(place.mesh):
        got = je.quantize(place.table(table), 4)
    assert got.packed.sharding.spec[:1] == place.table_spec[:1]
    assert_close(got.dequantize(), je.quantize(table, 4).dequantize())


def with_row(*row):
    table = np.zeros((2**17 + 5, 2))
    table[-2] = row
    return table


PACKED = np.zeros((3, 10), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: je.quantize(T, 3), "bits must be 8, 4 or 2"),
        (lambda: je.quantize(with_row(0, np.nan), refine=False), "Row 131075 runs from nan"),
        (lambda: je.quantize(with_row(0, 1e300), refine=False), "Row 131075 .* to inf"),
        (lambda: je.quantize([[-3e38, 3e38]]), "Row 0 .* finite in float32"),
        (lambda: je.quantize([[0.0, 1], [-1e5, 0]], 4), "Row 1 .* finite in float16"),
        (lambda: je.quantize([[0, 1e6]], 2), "Row 0 .* finite in float16"),
        (lambda: je.quantize([[0, 1e8]]).to_packed("tbe"), "Row 0 .* overflow the float16"),
        (lambda: je.quantize(je.quantize(T)), "already quantized"),
        (lambda: jax.jit(je.quantize)(T), "runs on the host"),
        (lambda: from_packed(PACKED, 8, features=4), r"uint8\[rows, 12\], but got uint8\[3, 10\]"),
        (lambda: from_packed(PACKED, 8, features=4, layout="tbe"), "a row has 8 bytes"),
        (lambda: from_packed(PACKED[:, :7], 8), r"uint8\[rows, D \* 8 / 8 \+ 8\]"),
        (lambda: from_packed(PACKED.astype(np.int8), 4), r"uint8\[rows, D \* 4 / 8 \+ 4\]"),
        (lambda: from_packed(PACKED[0], 2), r"but got uint8\[10\]"),
        (lambda: from_packed(PACKED, 2, layout="onnx"), "layout must be one of"),
        (lambda: je.embedding(PACKED, [0]), "use QuantizedTable.from_packed"),
        (lambda: je.embedding(je.QuantizedTable(PACKED, 8, 3), [0]), "a row has 11 bytes"),
        (lambda: je.renorm_rows(je.quantize(T), [0], 1.0), "call dequantize"),
    ],
)
def test_bad_input_says_why(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("width", [3, 64, 1000])
def test_the_fit_needs_little_temporary_memory(width):
    """Each thread of XLA's pool may keep that much, and a large machine has hundreds.

    `quantize` runs on the host and cannot be lowered, so this compiles its private program.
    """
    rows = np.zeros((2**17 // width, width), np.float32)
    assert temporary_bytes(lambda rows: fit_grid(rows, 4), rows) < 2**18

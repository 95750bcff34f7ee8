"""Properties of the kernels' tile ranges and orders, compiled for the host."""

import ctypes
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_flash._attention.mask_bounds import make_mask_bounds
from jax_flash._attention.split_kv.call import compute_fast_divisor
from jax_flash._core.shapes import search_sorted
from jax_flash._cuda.parameters import BatchStrides
from jax_flash._gemm import group_ranges
from tests import reference

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    library = tmp_path_factory.mktemp("host") / "arithmetic.so"
    source = Path(__file__).with_name("host_arithmetic.cc")
    flags = "-std=c++20", "-shared", "-fPIC", "-ftrapv", "-Icsrc/kernels"
    subprocess.run(["g++", *flags, source, "-o", library], cwd=ROOT, check=True)
    return ctypes.CDLL(library)


positions = st.integers(-50, 50) | st.sampled_from([-(2**31), 2**31 - 1])
bounds = st.none() | st.integers(-1, 50) | st.just(2**31 - 1)
options = st.fixed_dictionaries(
    {
        "causal": st.booleans(),
        "window": st.tuples(bounds, bounds),
        "q_offset": st.none() | positions,
        "q_lengths": positions,
        "kv_lengths": positions,
    }
)


@given(st.integers(1, 40), st.integers(1, 40), options, st.integers(1, 9), st.booleans())
def test_key_range_matches_reference_mask(host, q_length, kv_length, options, block, transpose):
    mask_bounds = np.array(make_mask_bounds((), q_length, kv_length, **options)[0])
    mask = reference.compute_mask(1, q_length, kv_length, **options)[0]
    mask = np.pad(mask.T if transpose else mask, [(0, block), (0, 0)])
    for begin in range(len(mask) - block):
        intervals = np.zeros((2, 2), np.int32)
        host.get_key_ranges(mask_bounds.ctypes, transpose, begin, begin + block, intervals.ctypes)
        rows = mask[begin : begin + block]
        assert [list(range(*pair)) for pair in intervals] == [
            list(np.flatnonzero(x)) for x in (rows.any(0), rows.all(0))
        ]


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 30))
def test_tile_order_is_topological_permutation(host, batch_head_count, tiles, batch_heads_per_section):
    coords = np.zeros((batch_head_count * tiles, 2), np.int32)
    host.list_tile_order(
        batch_head_count, tiles, min(batch_heads_per_section, batch_head_count), coords.ctypes
    )
    work_indices = np.full((batch_head_count, tiles), -1)
    work_indices[*coords.T] = np.arange(len(coords))
    assert work_indices.min() == 0
    assert (np.diff(work_indices, axis=0) > 0).all()
    assert (np.diff(work_indices, axis=1) > 0).all()


@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), max_size=4))
def test_broadcast_indices_match_numpy(host, axes):
    batch_shape, operand = [size for size, _ in axes], [size if present else 1 for size, present in axes]
    index = BatchStrides.from_shapes(operand, batch_shape)
    padding = 4 - len(index.sizes)
    fields = np.array([*index.sizes, *[1] * padding, *index.strides, *[0] * padding], np.int32)
    expected = np.broadcast_to(np.arange(np.prod(operand, dtype=int)).reshape(operand), batch_shape).ravel()
    assert [host.get_broadcast_index(fields.ctypes, i) for i in range(expected.size)] == expected.tolist()


@given(st.integers(0, 2**29), st.integers(0, 9000), st.integers(1, 4))
def test_group_tiles_partition_rows_evenly(host, begin, size, n_tile_count):
    coords = np.zeros((200, 3), np.int32)
    coords = coords[: host.list_group_tiles(begin, begin + size, n_tile_count, coords.ctypes)]
    covered = np.zeros((size, n_tile_count), int)
    for first, end, column in coords:
        covered[first - begin : end - begin, column] += 1
    heights = coords[:, 1] - coords[:, 0]
    assert (covered == 1).all()
    assert len(coords) == -(-size // 192) * n_tile_count
    assert not size or (heights.max() <= 192 and np.ptp(heights) < 32)


@given(st.lists(st.integers(-2, 4), min_size=12, max_size=12))
def test_group_ranges_cover_rows_for_arbitrary_ids(ids):
    bounds = np.asarray(
        jax.jit(group_ranges.make_ranges_from_ids, static_argnums=1)(np.array(ids, np.int32), 4)
    )
    assert (np.diff(bounds) >= 0).all() and bounds.min() == 0 and bounds.max() <= 12
    assert {row for first, _, _, end in bounds for row in range(first, end)} == set(range(12))


@given(st.integers(0, 2**28), st.integers(0, 2**28), st.lists(st.integers(1, 2**20), min_size=1, max_size=9))
def test_kv_splits_partition_keys_on_block_boundaries(host, begin, size, costs):
    keys, parts = ctypes.c_int64(begin + (begin + size << 32)), np.zeros((2, len(costs), 2), np.int32)
    host.list_split_ranges(keys, len(costs), 16, parts[0].ctypes)
    host.list_partition_ranges(
        keys, np.cumsum([0, *costs], dtype=np.int32).ctypes, len(costs), 16, parts[1].ctypes
    )
    for ranges in parts:
        starts, ends = ranges[ranges[:, 0] < ranges[:, 1]].T
        assert [*starts, begin + size] == [begin, *ends]
        assert not ((starts - begin) % 16).any()


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 10**6)), min_size=1, max_size=40),
    st.integers(0, 300),
)
def test_split_count_fits_workspace(host, sequences, capacity):
    tiles, keys = np.array(sequences).T
    load = np.array([tiles.sum(), (tiles * keys).sum(), 0], np.float32)
    load.view(np.int32)[2] = keys.max()
    cost_model = np.array([132, 8, 256, capacity], np.int32)
    allowed = [n for n in range(1, 513) if host.is_allowed(cost_model.ctypes, load.ctypes, n)]
    assert allowed[0] == 1
    for split_count in allowed:
        splits = -(-keys // -(-keys.max() // split_count))
        assert (tiles * splits)[splits > 1].sum() <= capacity


@given(st.integers(1, 2**29), st.integers(0, 2**29 - 1))
def test_fast_divisor_is_exact(page_size, key):
    reciprocal, shift = compute_fast_divisor(page_size).values()
    assert reciprocal < 2**31
    for dividend in key, max(key // page_size * page_size - 1, 0):
        assert 4 * dividend * reciprocal >> 32 + shift == dividend // page_size


@pytest.mark.parametrize("size", [1, 1000, 8191, 8192])
def test_search_sorted_matches_numpy(size):
    rng = np.random.default_rng(0)
    ordered, bounds = np.sort(rng.integers(0, 3000, size)), rng.integers(-5, 3005, 5000)
    np.testing.assert_array_equal(jax.jit(search_sorted)(ordered, bounds), np.searchsorted(ordered, bounds))

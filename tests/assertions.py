"""The comparisons that the tests share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_flash as jf
from tests import reference
from tests.harness import jit_on_cpu, make_attention_vjp, run_kernels
from tests.inputs import sample_normal

_run_reference = jit_on_cpu(make_attention_vjp(reference.masked_attention))


def assert_accurate(name, actual, exact, low_precision):
    """Assert at most twice the error of `low_precision`, in the 2-norm and in the maximum norm."""
    epsilon = float(jnp.finfo(actual.dtype).eps)
    actual, exact, low_precision = (np.asarray(x, np.float64) for x in (actual, exact, low_precision))
    assert actual.shape == exact.shape, name
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(actual[~finite], exact[~finite], name)
    actual, exact, low_precision = actual[finite], exact[finite], low_precision[finite]
    for norm in (np.linalg.norm, lambda x: np.abs(x).max(initial=0)):
        # `low_precision` may be exact by chance, but output rounding and float32 sums have errors.
        rounding = epsilon / 2 * norm(exact) + 1e-5 * norm(np.ones_like(exact))
        errors = norm(actual - exact), norm(low_precision - exact)
        assert errors[0] <= 2 * errors[1] + rounding, f"{name}: {errors}"


def check_attention(q, k, v, *, attend=jf.attention, traced=False, scale=None, **options):
    """Compare both passes with the reference, with NaN in all padding, and return the results."""
    (batch_size, q_length, head_count, head_dim), kv_length = q.shape, k.shape[1]
    mask = reference.compute_mask(batch_size, q_length, kv_length, **options)
    cotangents = (
        sample_normal(3, batch_size, q_length, head_count, v.shape[3], dtype=q.dtype),
        sample_normal(4, *q.shape[:3], dtype="float32"),
    )

    def compute_expected(dtype):
        operands = [x.astype(dtype) for x in (q, k, v)]
        arguments = *operands, *cotangents, mask, head_dim**-0.5 if scale is None else scale
        return _run_reference(*arguments)

    def poison_padding(x, name):
        length = np.broadcast_to(options.get(name, x.shape[1]), batch_size)
        x = x.copy()
        x[np.arange(x.shape[1]) >= length[:, None]] = np.nan
        return x

    operands = [
        poison_padding(x, "kv_lengths" if i in (1, 2) else "q_lengths")
        for i, x in enumerate((q, k, v, *cotangents))
    ]
    options["scale"] = scale
    dynamic = {name: options.pop(name) for name in list(options) if traced and name != "causal"}
    attend = functools.partial(attend, **options, return_lse=True)
    actual = run_kernels(
        make_attention_vjp(lambda q, k, v, dynamic: attend(q, k, v, **dynamic)), *operands, dynamic
    )
    exact, low_precision = compute_expected(jnp.float32), compute_expected(q.dtype)
    for name in exact:
        assert_accurate(name, actual[name], exact[name], low_precision[name])
    for name, is_attended in {
        "out": mask.any(2),
        "dq": mask.any(2),
        "dk": mask.any(1),
        "dv": mask.any(1),
    }.items():
        assert actual[name].dtype == q.dtype
        assert not np.asarray(actual[name])[~is_attended].any(), (
            f"{name} is not zero where everything is masked"
        )
    return actual


def _get_median_magnitudes(magnitudes):
    """Return the median of the non-zero entries along the last axis, or 0 where there are none."""
    ordered = np.sort(magnitudes, -1)
    size = ordered.shape[-1]
    middle = size - 1 - np.count_nonzero(ordered, -1, keepdims=True) // 2
    return np.take_along_axis(ordered, middle, -1)


def assert_same(actual, expected, *, by_entry=True):
    """Assert equality up to the order of summation. Infinities must match, and NaN never does.

    An entry may move by two roundings of itself, and by four of a typical entry of its row or of the array.
    One large entry therefore does not hide errors in the others.

    Without `by_entry`, it may move by two roundings of the largest entry. That is for results whose
    intermediate values are rounded differently, so that an entry which cancels keeps no digit.
    """
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if not x.size:
            continue
        epsilon = 2 * float(jnp.finfo(x.dtype).eps)
        x, y = (np.atleast_1d(np.asarray(array, np.float64)) for array in (x, y))
        magnitudes = np.where(np.isfinite(y), np.abs(y), 0)
        typical = np.maximum(_get_median_magnitudes(magnitudes), _get_median_magnitudes(magnitudes.ravel()))
        # In float32, the rounding of long sums exceeds that of the result.
        entry_tolerance = (
            max(epsilon, 5e-5) * (magnitudes + 2 * typical) if by_entry else np.full_like(y, np.inf)
        )
        tolerance = np.minimum(entry_tolerance, max(epsilon, 1e-5) * magnitudes.max())
        with np.errstate(invalid="ignore"):
            is_close = (x == y) | (np.abs(x - y) <= tolerance)
        index = tuple(np.argwhere(~is_close)[:1].ravel())
        assert is_close.all(), (
            f"{np.count_nonzero(~is_close)} of {x.size} entries differ; at {index}, "
            f"{x[index]} is not within {tolerance[index]} of {y[index]}"
        )


def compute_relative_error(actual, exact):
    actual, exact = np.asarray(actual, np.float64), np.asarray(exact, np.float64)
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)

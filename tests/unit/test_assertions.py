"""The comparisons that the other tests rely on reject wrong results."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.assertions import assert_same


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([100, 0, 2.5], [100, 1, 1]),
        ([np.nan, 1], [np.nan, 1]),
        ([np.inf, 1], [-np.inf, 1]),
        ([1e30, 1], [np.inf, 1]),
        ([[100, 100], [1, 1], [1, 1.25]], [[100, 100], [1, 1], [1, 1]]),
        ([1e-20, 0], [0, 0]),
    ],
)
def test_assert_same_rejects_wrong_entries(actual, expected):
    with pytest.raises(AssertionError, match="entries differ"):
        assert_same(np.array(actual, jnp.bfloat16), np.array(expected, jnp.bfloat16))


def test_assert_same_accepts_one_rounding():
    assert_same(
        np.array([100.5, 1, -np.inf], jnp.bfloat16), np.array([100, 1 + 2**-7, -np.inf], jnp.bfloat16)
    )

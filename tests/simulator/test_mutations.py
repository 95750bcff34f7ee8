"""`make mutations` is too slow for every run, but its list must keep up with the kernels."""

import pytest

from build_tools import racecheck
from build_tools.mutations import MUTATIONS, mutate_headers
from jax_flash._cuda import kernel


@pytest.mark.parametrize("mutation", MUTATIONS.values(), ids=list(MUTATIONS))
def test_mutation_applies(mutation):
    assert mutate_headers(mutation)[mutation.header] != kernel.load_headers()[mutation.header]


def test_racecheck_replacements_apply():
    assert racecheck.patch_headers() != kernel.load_headers()

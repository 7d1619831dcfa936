import numpy as np
import pytest

from ede_converters.calibration.validation import find_distinct_rows, split_fit_and_test
from ede_core.stoppers.cross_validation import generate_folds


def test_duplicates_match_across_signed_zeros_nans_and_precision():
    rows = np.array([[0.0, np.nan, 0.1], [-0.0, -np.nan, np.float32(0.1)], [0.1, np.nan, 0.0]])
    first_indices, distinct_indices = find_distinct_rows(rows)
    assert (
        sorted(first_indices) == [0, 2] and distinct_indices[0] == distinct_indices[1] != distinct_indices[2]
    )


def test_binary_rows_have_no_hash_collisions():
    rows = (np.arange(2**14)[:, None] >> np.arange(14) & 1).astype(np.float32)
    assert len(find_distinct_rows(rows)[0]) == len(rows)


@pytest.mark.parametrize(("rare_count", "expected_test_size"), [(299, 299), (430, 299), (600, 473)])
def test_small_class_fills_test_before_fit(rare_count, expected_test_size):
    strata = np.repeat([0, 1], [5000, rare_count])
    fit_indices, test_indices = split_fit_and_test(strata, np.arange(len(strata)), 0.01, 0.95, seed=0)
    assert strata[test_indices].sum() == expected_test_size
    assert sorted([*fit_indices, *test_indices]) == list(range(len(strata)))


def test_folds_keep_groups_whole_and_test_each_row_once():
    groups = np.arange(200) // 4
    held_out = []
    for fit_indices, test_indices in generate_folds(groups, groups % 2, seed=0):
        assert not set(groups[fit_indices]) & set(groups[test_indices])
        assert (groups[test_indices] % 2).mean() == 0.5
        held_out += test_indices.tolist()
    assert sorted(held_out) == list(range(200))

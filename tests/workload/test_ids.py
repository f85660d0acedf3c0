import numpy as np
import pytest

from coldrow.errors import InvalidArgumentError
from coldrow.workload.ids import IdSampler, fold_ids


@pytest.mark.parametrize("exponent", [0, 0.5, 1, 1.05, 3])
def test_ids_follow_the_distribution_of_their_table(exponent):
    rows, draws = [1, 7, 1000], 200_000
    sampler, tables = IdSampler(rows, exponent), np.tile(np.arange(3), draws)
    ids = sampler.draw(tables, np.random.default_rng(0))
    for table, count in enumerate(rows):
        by_rank = sampler.scatter(np.full(count, table), np.arange(count))
        seen = np.bincount(ids[tables == table], minlength=count)[by_rank]
        weights = np.arange(1.0, count + 1) ** -exponent
        expected = draws * weights / weights.sum()
        assert seen.sum() == draws
        assert (np.abs(seen - expected) <= 5 * np.sqrt(expected) + 3).all()


def test_scattering_is_a_permutation():
    rng = np.random.default_rng(1)
    for rows in [1, 2, 3, 4, 1023, 1024, 1025, *rng.integers(1, 100_000, 30)]:
        sampler = IdSampler([rows], 1.05, [rng.integers(2**32)])
        assert np.array_equal(np.sort(sampler.scatter(np.zeros(rows, int), np.arange(rows))), np.arange(rows))


@pytest.mark.parametrize("rows", [4_000_000, 5_000_000_000, 2**62 + 1])
def test_hot_rows_are_scattered_over_a_huge_table(rows):
    sampler, tables = IdSampler([rows], 1.05), np.zeros(10_000, int)
    hot = sampler.scatter(tables, np.arange(len(tables)))
    assert np.histogram(hot, 10, (0, rows))[0].min() > 850
    assert len(np.unique(hot // 32)) > 9400  # Neighbours in rank do not share pages.
    ids = sampler.draw(tables, np.random.default_rng(2))
    assert 0 <= ids.min() < ids.max() < rows


@pytest.mark.parametrize("exponent", [-1, 11, float("nan")])
def test_a_bad_exponent_is_refused(exponent):
    with pytest.raises(InvalidArgumentError, match="Zipf exponent"):
        IdSampler([10], exponent)


def test_folding_is_unsigned_and_keeps_the_padding_id():
    ids, count = fold_ids(np.array([0, 9, 10, -1, -2, 2**63 - 1]), 10)
    assert (ids.tolist(), count) == ([0, 9, 0, -1, (2**64 - 2) % 10, (2**63 - 1) % 10], 3)

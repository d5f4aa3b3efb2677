import csv
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrack import pass_all_k, pass_at_k, score_rollouts


def test_one_pass_in_five():
    assert [pass_at_k(5, 1, k) for k in (1, 2, 5)] == [0.2, 0.4, 1.0]


@given(st.integers(1, 3000).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n), st.integers(1, n))))
def test_both_match_exact_fractions(counts):
    n, c, k = counts
    assert pass_at_k(n, c, k) == pytest.approx(float(1 - Fraction(math.comb(n - c, k), math.comb(n, k))), rel=1e-12)
    assert pass_all_k(n, c, k) == pytest.approx(float(Fraction(math.comb(c, k), math.comb(n, k))), rel=1e-9, abs=1e-300)


def test_a_tiny_chance_at_a_huge_n_keeps_its_digits():
    assert pass_at_k(10**12, 1, 1000) == 1e-9


def test_arrays_broadcast():
    assert pass_at_k([[4], [5]], [0, 1], 2).tolist() == [[0.0, 0.5], [0.0, 0.4]]


@pytest.mark.parametrize(("n", "c", "k"), [(3, 1, 4), ([5, 3], 1, 4), (3, 4, 1), (3, -1, 1), (3, 1, 0), (3, 0.5, 1)])
@pytest.mark.parametrize("estimator", [pass_at_k, pass_all_k])
def test_impossible_counts_are_errors(estimator, n, c, k):
    with pytest.raises(ValueError, match=r"needs|whole"):
        estimator(n, c, k)


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_every_published_cruxeval_figure(data):
    published = {(r["model"], r["temperature"], r["task"]): r for r in rows(data / "cruxeval_published.csv")}
    runs = rows(data / "cruxeval_counts.csv")
    assert len(runs) == 122
    for run in runs:
        counts = np.array([int(run[f"c{i}"]) for i in range(800)])
        scores = score_rollouts(np.arange(int(run["n"])) < counts[:, None], k=[1, 5])
        expected = published[run["model"], run["temperature"], run["task"]]
        for k in (1, 5):
            assert 100 * scores[f"pass@{k}"] == pytest.approx(float(expected[f"file_pass_at_{k}"]), abs=1e-9)


def test_every_published_tau_bench_figure(data):
    n, c = np.array([[int(row["n"]), int(row["c"])] for row in rows(data / "taubench_gpt4o_airline.csv")]).T
    assert [round(pass_all_k(n, c, k).mean(), 3) for k in (1, 2, 3, 4)] == [0.420, 0.273, 0.220, 0.200]

"""Unbiased estimates from ``c`` passes among ``n`` rollouts of one prompt."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from raytrack.metrics.plain import to_numpy

# Up to this many factors, exact integers are as quick as logarithms.
_EXACT_TERMS = 128


def pass_at_k(n: Any, c: Any, k: Any) -> Any:
    """The chance that at least one of ``k`` rollouts passes. Scalars give a float, arrays an array.

    Args:
        n: How many rollouts of the prompt were drawn.
        c: How many of them passed.
        k: From 1 to ``n``.

    >>> pass_at_k(5, 1, 2)
    0.4
    """
    return _each(lambda n, c, k: _hit_and_miss(n, c, k)[0], n, c, k)


def pass_all_k(n: Any, c: Any, k: Any) -> Any:
    """The chance that all of ``k`` rollouts pass. Scalars give a float, arrays an array.

    Args:
        n: How many rollouts of the prompt were drawn.
        c: How many of them passed.
        k: From 1 to ``n``.

    >>> pass_all_k(4, 3, 2)
    0.5
    """
    return _each(lambda n, c, k: _hit_and_miss(n, n - c, k)[1], n, c, k)


def rollout_variance(n: Any, c: Any, k: int) -> Any:
    """How much ``pass_at_k`` of this prompt would vary if its rollouts were drawn again.

    Unbiased from ``n = 2k``. Below that it is the jackknife, which errs high, and at ``n = k``, where
    one prompt says nothing of its own spread, it is the largest variance that a pass or fail can have.
    """
    return _each(_variance, n, c, k)


def _variance(n: int, c: int, k: int) -> float:
    if n == k:
        return 0.25
    miss = _hit_and_miss(n, c, k)[1]
    if n >= 2 * k:
        return max(0.0, miss**2 - _hit_and_miss(n, c, 2 * k)[1])
    left_out = [(count, _hit_and_miss(n - 1, rest, k)[1]) for count, rest in ((c, c - 1), (n - c, c)) if count]
    return (n - 1) / n * sum(count * (value - miss) ** 2 for count, value in left_out)


def _hit_and_miss(n: int, c: int, k: int) -> tuple[float, float]:
    """The chances that ``k`` of ``n`` include one of ``c``, and that they do not, each to full precision."""
    # The chance is symmetric in c and k, so the smaller one sets the number of factors.
    terms, other = sorted((c, k))
    if n - other < terms:
        return 1.0, 0.0
    if terms <= _EXACT_TERMS:
        ways, misses = math.perm(n, terms), math.perm(n - other, terms)
        return (ways - misses) / ways, misses / ways
    if terms * other > 800 * n:  # The miss is below exp(-800), which is zero as a float.
        return 1.0, 0.0
    log_miss = float(np.log1p(-other / (n - np.arange(terms))).sum())
    return -math.expm1(log_miss), math.exp(log_miss)


def _each(estimate: Callable[[int, int, int], float], n: Any, c: Any, k: Any) -> Any:
    """Check the counts, and apply ``estimate`` to each prompt's."""
    n, c, k = np.broadcast_arrays(_counts("n", n), _counts("c", c), _counts("k", k))
    for wrong, rule in ((k < 1, "k >= 1"), (n < k, "n >= k"), ((c < 0) | (c > n), "0 <= c <= n")):
        if wrong.any():
            index = int(wrong.argmax())
            problem = f"pass@k needs {rule}, got n={n.flat[index]}, c={c.flat[index]}, k={k.flat[index]}"
            if n.ndim:
                problem += f" for prompt {index}"
            raise ValueError(problem)

    # Prompts share few distinct counts, so each distinct triple is worked out once.
    columns = [n.ravel(), c.ravel(), k.ravel()]
    _, first, inverse = np.unique(_row_codes(columns), return_index=True, return_inverse=True)
    distinct = [column[first].tolist() for column in columns]
    estimates = np.array(list(map(estimate, *distinct)))
    result = estimates[inverse].reshape(n.shape)
    if result.ndim:
        return result
    return float(result)


def _row_codes(columns: list[np.ndarray]) -> np.ndarray:
    """Give each row of some integer columns one number, which is the same only for equal rows."""
    codes = np.zeros(columns[0].size, np.int64)
    for column in columns:
        if not column.size:
            continue
        width = int(np.ptp(column)) + 1
        if width == 1:
            continue
        if width < 2**20:
            digits = column - column.min()
        else:  # Three such columns could overflow, so their ranks stand in.
            _, digits = np.unique(column, return_inverse=True)
        codes = codes * (int(digits.max()) + 1) + digits
    return codes


def _counts(name: str, value: Any) -> np.ndarray:
    array = to_numpy(value)
    whole_floats = array.dtype.kind == "f" and np.isfinite(array).all() and (array == array.round()).all()
    if array.dtype.kind not in "biu" and not whole_floats:
        raise ValueError(f"{name} must hold whole numbers, got {value!r:.80}")
    return array.astype(np.int64)

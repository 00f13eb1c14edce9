"""Rows of `jaxerm certify` that have the same features.

They may be copies of one draw, as after oversampling, or separate draws of discrete features. The
data cannot tell which. Counting copies separately voids a bound, so each is counted once.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxerm._core.arrays import is_sparse
from jaxerm.certify import Certificate, binomial_upper


def without_counters(X: Any, size: int) -> Any:
    """Drop each column that numbers the first `size` rows, which would make their copies differ."""
    kept = np.ones(X.shape[1], bool)
    for j in np.flatnonzero(np.ravel((X[:size] != 0).sum(0)) >= size - 1):
        column = X[:size, [j]]
        values = np.sort(np.ravel(column.toarray() if is_sparse(column) else column))
        kept[j] = np.any(np.diff(values) != 1)
    return X[:, np.flatnonzero(kept)] if 0 < kept.sum() < len(kept) else X


def distinct_rows(keys: Sequence[bytes], size: int, seed: int) -> np.ndarray:
    """Choose one of each set of equal rows, at random so that their labels stay unbiased.

    Rows from `size` on are a test file's, and are chosen only if no earlier row equals them.
    """
    shuffled = np.random.default_rng([seed, 1]).permutation(len(keys))
    chosen: dict[bytes, int] = {}
    for row in shuffled[np.argsort(shuffled >= size, kind="stable")].tolist():
        chosen.setdefault(keys[row], row)
    return np.sort(list(chosen.values()))


def allowing_for(
    certificate: Certificate, wrong: np.ndarray, total: int, delta: float
) -> Certificate:
    """Raise a bound b if the classifier does worse than b on the repeats, which it was not given.

    Repeats that are separate draws make up a share s of the distribution, which b gives too little
    weight. With e the upper confidence limit of their error, the result is b + s max(e - b, 0).
    That is an allowance and not a proof, which would need the rows to be known as independent.

    Args:
        certificate: A bound from the distinct rows.
        wrong: Whether each repeat is misclassified.
        total: The number of rows, repeats included.
        delta: The probability that e is too low.
    """
    limit = float(binomial_upper(int(wrong.sum()), len(wrong), delta))
    added = len(wrong) / total * np.maximum(limit - certificate.value, 0)
    terms = certificate.terms | {"added_for_repeats": added}
    return certificate.replace(value=certificate.value + added, terms=terms)

"""Two-sided significance tests. SciPy's `stats` takes a second to import, so it is loaded late."""

import statistics
from collections.abc import Sequence

from tsr_jax.evaluation.metrics import Mask

SIGNIFICANCE_LEVEL = 0.05


def compute_welch_p_value(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Welch's t-test. None if it is undefined: a sample has one value, or neither varies."""
    if min(len(first), len(second)) < 2 or len(set(first)) == len(set(second)) == 1:
        return None
    from scipy import stats

    moments = [(statistics.mean(x), statistics.stdev(x), len(x)) for x in (first, second)]
    return float(stats.ttest_ind_from_stats(*moments[0], *moments[1], equal_var=False).pvalue)


def compute_mcnemar_p_value(first_is_correct: Mask, second_is_correct: Mask) -> float:
    """McNemar's exact test, for two models on the same images."""
    discordant = first_is_correct[first_is_correct != second_is_correct]
    if not len(discordant):
        return 1.0
    from scipy import stats

    return float(stats.binomtest(int(discordant.sum()), len(discordant)).pvalue)

"""Saying which fits of a study failed, what that does to its numbers, and what to do."""

import numpy as np

from jaxerm._core.checks import is_traced
from jaxerm._fitting import Status
from jaxerm._studies._result import Study

_KEPT = "They stay in the means, and their duality gaps are in `optimization_error`."
_CAUSES = {
    Status.NO_MINIMIZER: "had no minimiser, because the loss on the sample keeps falling along a "
    "direction that nothing penalises. The means there are NaN. Use larger samples, a ball, or a "
    "penalty on every feature.",
    Status.INVALID_INPUT: "had a sample with a NaN, an infinite entry or a target that the loss "
    "cannot take. The means there are NaN. Mend the distribution's `sample`.",
    Status.MAX_STEPS: f"did not converge within max_steps. {_KEPT} Raise max_steps or tol.",
    Status.STALLED: f"did not converge, because rounding stopped their progress. {_KEPT} "
    "Raise tol, or regularize more.",
}


def failed_fits(study: Study) -> list[str]:
    """Describe each kind of failure that occurs among the replicates of a concrete study."""
    if study.replicate_status is None or is_traced(study.replicate_status):
        return []
    statuses, sizes = np.asarray(study.replicate_status), np.asarray(study.sizes)
    notes = []
    for status, cause in _CAUSES.items():
        if (counts := (statuses == status).sum(1)).any():
            where = ", ".join(f"{n:,}" for n in sizes[counts > 0])
            total = study.replicates * np.count_nonzero(counts)
            notes.append(f"At n = {where}, {counts.sum():,} of {total:,} fits {cause}")
    return notes


def missing_optimum(study: Study) -> list[str]:
    """Say why a concrete study has no excess, if the population's optimum is the cause."""
    if is_traced(study.optimum, study.excess, study.risk):
        return []
    if np.isnan(study.optimum):
        return ["The excess is NaN, because the population's problem has no minimiser."]
    if (np.isnan(study.excess) & ~np.isnan(study.risk)).any():
        return [
            "The excess is NaN where the population's optimum, which was found only to within "
            f"{study.optimum_gap:.3g}, is less accurate than the simulation."
        ]
    return []

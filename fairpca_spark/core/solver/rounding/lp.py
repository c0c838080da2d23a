"""The linear program of Samadi et al. (2018), which lowers the rank of X to at most k + G - 1."""

import numpy as np

from fairpca_spark.core.solver.objectives import Objective
from fairpca_spark.core.solver.sdp.relaxation import RelaxedProjector

_TIE_BREAK_WEIGHT = 1e-9  # The weight of `preference` relative to the objective, and so about the most that it costs.


def find_vertex_eigenvalues(projector: RelaxedProjector, variances: np.ndarray, objective: Objective) -> np.ndarray:
    """Return the best eigenvalues for `projector`'s eigenvectors. Group g has `variances`[g, j] along the j-th."""
    unit_count = projector.unit_count
    fractional_count, fractional_trace = projector.rank - unit_count, objective.k - unit_count
    if fractional_trace in (0, fractional_count):
        return (np.arange(projector.rank) < objective.k).astype(float)
    units = objective.compute_units(variances @ projector.eigenvalues)
    gains = variances[:, unit_count:] / units[:, None]
    scores = (variances[:, :unit_count].sum(axis=1) - objective.offsets) / units
    mean_gains = gains.mean(axis=1)
    gains, scores = gains - mean_gains[:, None], scores + fractional_trace * mean_gains
    # The solver's tolerances are absolute, so scale the program by the gains of the fractional directions.
    gain_scale = objective.compute_gain_scale(gains, units, _TIE_BREAK_WEIGHT)
    gains, scores = gains / gain_scale, np.minimum((scores - scores.min()) / gain_scale, 4 * fractional_count)
    # Of equally good vertices, take the one that keeps most variance, and then the one with the earliest vectors.
    preference = gains.mean(axis=0) + 1e-3 * np.exp(-np.arange(fractional_count) / fractional_count)

    from scipy.optimize import linprog  # Slow to import, and most fits do not need it.

    result = linprog(
        np.append(-preference, -1 / _TIE_BREAK_WEIGHT),
        A_ub=np.column_stack([-gains, np.ones(len(gains))]),
        b_ub=scores,
        A_eq=np.append(np.ones(fractional_count), 0)[None],
        b_eq=[fractional_trace],
        bounds=[(0, 1)] * fractional_count + [(None, None)],
        method="highs-ds",
        options={"primal_feasibility_tolerance": 1e-10},
    )
    return np.append(np.ones(unit_count), result.x[:-1]) if result.success else projector.eigenvalues

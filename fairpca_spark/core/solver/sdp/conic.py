"""The `sdp` solver: the paper's program as written, in cvxpy."""

import warnings

import numpy as np

from fairpca_spark.core.errors import FairPCAError
from fairpca_spark.core.solver.objectives import GeometricMeanObjective, Objective
from fairpca_spark.core.solver.sdp.relaxation import Relaxation, RelaxedProjector

MAX_FEATURES = 400
_MAX_CLARABEL_FEATURES = 32
"""An interior-point step costs n^6. Past this size SCS is faster."""


def solve_conic(covariances: np.ndarray, objective: Objective) -> Relaxation:
    import cvxpy as cp  # takes a second to import

    group_count, n, _ = covariances.shape
    # The solvers' tolerances are absolute, so each constraint and the objective are scaled to about 1.
    value_unit = (objective.best_variances.max() if objective.offsets.any() else objective.best_variances.min()) or 1.0
    units = np.maximum(objective.best_variances, value_unit)
    projection = cp.Variable((n, n), symmetric=True)
    variances = (covariances.reshape(group_count, -1) / units[:, None]) @ cp.vec(projection, order="C")
    if isinstance(objective, GeometricMeanObjective):
        lower_bounds = cp.Variable(group_count)
        value = cp.sum(cp.log(lower_bounds)) / group_count
    else:
        value = cp.Variable()
        lower_bounds = value * (value_unit / units) + objective.offsets / units
    variance_constraint = variances >= lower_bounds
    program = cp.Problem(
        cp.Maximize(value),
        [variance_constraint, projection >> 0, projection << np.eye(n), cp.trace(projection) == objective.k],
    )
    attempts: list[dict[str, object]] = [{"solver": cp.SCS, "eps": 1e-9, "max_iters": 20_000}]
    if n <= _MAX_CLARABEL_FEATURES:
        attempts.insert(0, {"solver": cp.CLARABEL, "tol_gap_abs": 1e-10, "tol_gap_rel": 1e-10, "tol_feas": 1e-10})
    for options in attempts:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Solution may be inaccurate")  # `gap` reports the inaccuracy.
                program.solve(**options)
        except cp.SolverError:
            continue
        if projection.value is not None:
            break
    else:
        raise FairPCAError("cvxpy could not solve the semidefinite program. Use --solver auto.")
    weights = np.maximum(variance_constraint.dual_value, 1e-300) / units
    weights /= weights.sum()
    top_sum = np.linalg.eigvalsh(np.tensordot(weights, covariances, 1))[-objective.k :].sum()
    return Relaxation(
        RelaxedProjector.from_matrix(np.asarray(projection.value), snap_tolerance=1e-7),
        weights,
        objective.compute_bound(weights, top_sum),
    )

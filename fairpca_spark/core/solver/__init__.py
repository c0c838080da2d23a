"""Fair PCA of the groups' matrices: solve the semidefinite relaxation, round it, and measure the result."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from fairpca_spark.core.options import OBJECTIVES, ROUNDINGS
from fairpca_spark.core.solver import validation
from fairpca_spark.core.solver.covariances import GroupCovariances
from fairpca_spark.core.solver.graded_solution import refine_solution
from fairpca_spark.core.solver.linalg.ties import order_columns
from fairpca_spark.core.solver.objectives import Objective
from fairpca_spark.core.solver.rounding.basis import round_to_basis
from fairpca_spark.core.solver.sdp.backends import create_backend, solve_full_rank
from fairpca_spark.core.solver.solution import Solution, build_solution


def solve(
    matrices: Iterable[ArrayLike],
    k: int,
    objective: str = "loss",
    solver: str = "auto",
    rounding: str = "exact",
    *,
    normalize: bool = False,
    shares: ArrayLike | None = None,
    names: Sequence[str] | None = None,
    check: bool = True,
) -> Solution:
    """Return the projection onto `k` dimensions that optimises `objective` over the groups, with a dual bound.

    Args:
        matrices: for each group, A'A / rows, where A contains its centred rows. One matrix gives plain PCA.
        objective: `loss`, `error`, `variance` or `nash`.
        solver: `auto`, `sdp` (cvxpy) or `mw` (multiplicative weights).
        rounding: `exact` gives k columns, `extra` the fewest found that reach the bound, `lp` those of the paper's LP.
        normalize: divide each matrix by its trace. Every result is then in those units.
        shares: the groups' shares of the rows, equal by default. They only order the columns by pooled variance.
        names: the groups' names in error messages.
        check: False skips the test that the matrices are finite, symmetric and positive semidefinite, for those that
            are so by construction. It takes a Cholesky factorisation, which can cost more than the solution.
    """
    return solve_each(
        matrices, [k], objective, solver, rounding, normalize=normalize, shares=shares, names=names, check=check
    )[0]


def solve_each(
    matrices: Iterable[ArrayLike],
    ks: Iterable[int],
    objective: str = "loss",
    solver: str = "auto",
    rounding: str = "exact",
    *,
    normalize: bool = False,
    shares: ArrayLike | None = None,
    names: Sequence[str] | None = None,
    check: bool = True,
) -> list[Solution]:
    """Return the result of `solve` for each of `ks`, in order, sharing the work between them."""
    matrices, ks = list(matrices), list(ks)
    validation.validate_choice("objective", objective, OBJECTIVES)
    validation.validate_choice("rounding", rounding, ROUNDINGS)
    labels = validation.format_group_labels(len(matrices), names)
    arrays = validation.to_square_arrays(matrices, labels)
    row_shares = validation.normalize_shares(shares, len(arrays))
    for k in ks:
        validation.validate_solvable(len(arrays[0]), k, solver)
    for array, label in zip(arrays, labels, strict=True):
        if check:
            validation.validate_entries(array, label)
        validation.validate_variance(np.trace(array), objective, label)
    if not ks:
        return []
    solve_groups = partial(_solve_groups, objective_name=objective, solver=solver, rounding=rounding, shares=row_shares)
    groups = GroupCovariances.from_matrices(arrays, normalize)
    solutions = {
        solution.k: refine_solution(solution, groups, row_shares, solve_groups)
        for solution in solve_groups(groups, sorted(set(map(int, ks)), reverse=True))
    }
    return [solutions[k] for k in ks]


def _solve_groups(
    groups: GroupCovariances, ks: Sequence[int], objective_name: str, solver: str, rounding: str, shares: np.ndarray
) -> Iterator[Solution]:
    top_eigenvalues, solve_relaxation = create_backend(solver, groups, max(ks))
    for k in ks:
        objective = Objective.from_name(objective_name, k, top_eigenvalues[:, :k].sum(axis=1), groups.traces)
        relaxation = solve_relaxation(objective) if k < groups.n else solve_full_rank(groups, objective)
        basis = round_to_basis(relaxation, groups, objective, rounding)
        projected = groups.project_covariances(basis)
        basis = order_columns(basis, groups.compute_pooled_covariance(projected, shares))
        yield build_solution(
            basis, np.einsum("gii->g", projected), relaxation, groups, objective, objective_name, solver
        )

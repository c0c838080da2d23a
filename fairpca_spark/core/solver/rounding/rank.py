"""Rank reduction (Tantipongpipat et al. 2019) to at most k + floor(sqrt(2G + 1/4) - 3/2), at no cost in value."""

import numpy as np

from fairpca_spark.core.solver.linalg.lanczos import project_out
from fairpca_spark.core.solver.objectives import Objective
from fairpca_spark.core.solver.sdp.relaxation import RelaxedProjector

_TOLERANCE = 1e-7
"""Relative to the gains of the fractional directions."""


def reduce_rank(
    projector: RelaxedProjector, covariances: np.ndarray, objective: Objective, preference: np.ndarray
) -> RelaxedProjector:
    """Move X within its fractional eigenspace while that lowers its dimension. `preference` breaks ties."""
    units = objective.compute_units(projector.compute_variances(covariances))
    while projector.rank > objective.k and projector.rank - projector.unit_count > 1:
        unit_count = projector.unit_count
        vectors, eigenvalues = projector.fractional_vectors, projector.eigenvalues[unit_count:]
        blocks = vectors.T @ covariances @ vectors / units[:, None, None]
        blocks -= np.einsum("gii->g", blocks)[:, None, None] / len(eigenvalues) * np.eye(len(eigenvalues))
        gain_scale = objective.compute_gain_scale(blocks, units, _TOLERANCE)
        scores = (projector.compute_variances(covariances) - objective.offsets) / units
        slack = (scores - scores.min()) / gain_scale
        gradients = blocks.reshape(len(covariances), -1) / gain_scale
        change = _compute_change(gradients, slack, eigenvalues, vectors.T @ preference @ vectors)
        updated = RelaxedProjector.from_matrix(np.diag(eigenvalues) + change).lift_from(vectors)
        if updated.rank - updated.unit_count == len(eigenvalues):
            break
        projector = RelaxedProjector(
            np.hstack([projector.eigenvectors[:, :unit_count], updated.eigenvectors]),
            np.append(np.ones(unit_count), updated.eigenvalues),
        )
    return projector


def _compute_change(
    gradients: np.ndarray, slack: np.ndarray, eigenvalues: np.ndarray, preference: np.ndarray
) -> np.ndarray:
    """Return a change that takes an eigenvalue to 0 or 1 if possible. A group whose `slack` reaches 0 stays active."""
    start = np.diag(eigenvalues)
    change = np.zeros_like(start)
    is_active = slack <= _TOLERANCE
    while (
        direction := _find_direction(gradients[is_active], [gradients.mean(axis=0), preference.ravel()], len(start))
    ) is not None:
        rates = gradients @ direction.ravel()
        closing_rates = np.where(is_active, 0, rates[is_active].mean() - rates)
        activation_lengths = np.divide(slack, closing_rates, out=np.full(len(slack), np.inf), where=closing_rates > 0)
        boundary_length = min(
            _compute_boundary_length(start + change, direction),
            _compute_boundary_length(np.eye(len(start)) - start - change, -direction),
        )
        length = min(boundary_length, activation_lengths.min())
        change += length * direction
        slack = slack - length * closing_rates
        if length == boundary_length:
            break
        is_active |= activation_lengths <= length * (1 + _TOLERANCE)
    return change


def _find_direction(
    active_gradients: np.ndarray, fallback_directions: list[np.ndarray], size: int
) -> np.ndarray | None:
    """Return a symmetric direction that keeps the trace and changes all active scores equally, lowering none."""
    mean_gradient = active_gradients.mean(axis=0)
    _, singular_values, constraints = np.linalg.svd(
        np.vstack([np.eye(size).ravel(), active_gradients - mean_gradient]), full_matrices=False
    )
    constraints = constraints[singular_values > _TOLERANCE]
    for candidate in [mean_gradient, *fallback_directions]:
        direction = project_out(candidate, constraints)
        if (norm := np.linalg.norm(direction)) > _TOLERANCE:
            direction = (direction / norm).reshape(size, size)
            return project_out(((direction + direction.T) / 2).ravel(), constraints).reshape(size, size)
    return None


def _compute_boundary_length(matrix: np.ndarray, direction: np.ndarray) -> float:
    """Return the step length along `direction` at which the positive definite `matrix` becomes singular."""
    values, vectors = np.linalg.eigh(matrix)
    whitened = vectors / np.sqrt(np.maximum(values, 1e-300))
    return float(-1 / np.linalg.eigvalsh(whitened.T @ direction @ whitened)[0])

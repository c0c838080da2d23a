"""From a solution of the relaxation to an orthonormal basis."""

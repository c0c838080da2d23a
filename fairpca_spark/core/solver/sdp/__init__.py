"""Solvers of the relaxation: maximise the objective over 0 <= X <= I with trace k."""

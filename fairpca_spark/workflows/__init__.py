"""The jobs, in jobs.py, and their steps."""

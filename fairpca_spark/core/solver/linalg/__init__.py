"""Symmetric eigensolvers and their numerical safeguards."""

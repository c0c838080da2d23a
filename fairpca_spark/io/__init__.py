"""Resolve table names, write outputs, and load and save model directories."""

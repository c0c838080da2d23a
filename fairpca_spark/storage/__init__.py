"""Paths, filesystems, locks and atomic commits. Nothing here depends on a table format."""

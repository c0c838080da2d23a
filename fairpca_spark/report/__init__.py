"""Render a summary as terminal text or as an HTML page."""

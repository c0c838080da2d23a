"""The fitted model and its serialization."""

"""Tables with a SQL identifier."""

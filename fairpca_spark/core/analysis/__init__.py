"""From moments to a fit, a sweep or an audit, with their metrics."""

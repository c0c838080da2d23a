"""The result of a fit, an audit or a sweep, and its statuses. Imports no NumPy, so printing one loads no solver."""

from enum import Enum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
MIN_KEPT_GAIN_RATIO = 0.25
"""The minimum ratio of a group's held-out gain to its gain on the training rows."""

JUDGED = "judged"
OVER_LIMIT = "over the limit"
INCONCLUSIVE = "inconclusive"
TOO_SMALL = "too small to judge"
APPEARED = "appeared"
VANISHED = "vanished"

FAILING = (OVER_LIMIT, APPEARED, VANISHED)
UNDECIDED = (INCONCLUSIVE, TOO_SMALL)

# An audit's gate is one of these, or INCONCLUSIVE.
PASSED = "passed"
FAILED = "failed"


class Summary(dict[str, Any]):
    """The dict that `--summary` writes as JSON. Its keys are attributes too, and a notebook shows it as a table."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def to_pandas(self) -> "pd.DataFrame":
        """Return one row for each group; for a sweep, one for each k, method and group."""
        import pandas as pd

        if "results" in self:
            return pd.DataFrame(
                {"k": result["k"], "method": result["method"], **group}
                for result in self["results"]
                for group in result["groups"]
            )
        return pd.DataFrame(self["groups"])

    def _repr_html_(self) -> str:
        # Notebooks typeset text between dollar signs unless told not to.
        return self.to_pandas().to_html(index=False, classes="tex2jax_ignore mathjax_ignore")


class UnknownGain(str, Enum):
    """Why `gain_generalizes` is null."""

    NO_GAIN = "no gain"
    TOO_FEW_ROWS = "too few rows"
    NOT_SIGNIFICANT = "not significant"
    MEMORY_LIMIT = "memory limit"
    UNSOLVABLE_SUBSET = "unsolvable subset"
    NOT_MEASURED = "not measured"

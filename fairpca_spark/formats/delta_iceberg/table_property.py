"""The property of a Delta or Iceberg table that lists the columns added in place. It says nothing about their rows."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from fairpca_spark.core.errors import parse_stored_json
from fairpca_spark.core.features import ColumnPath

PROPERTY_KEY = "fairpca.in-place"
FORMAT_VERSION = 2

# The last letter is escaped, since the first may be the end of an escape sequence of JSON.
_REDACTED_WORD_PATTERN = re.compile(r"(?<=secre)t|(?<=passwor)d|(?<=toke)n|(?<=acces)s", re.IGNORECASE)


@dataclass(frozen=True)
class TableProperty:
    """Written before the change that it describes, so that a killed job leaves no unrecorded column."""

    columns: dict[str, str | None]
    """The columns added in place, with their model id. None for an emptied column that Delta could not drop."""
    replacing: dict[str, str]
    """Columns whose scores may already be another model's, with the id of the model that is being replaced."""
    features: dict[str, list[ColumnPath]] = field(default_factory=dict)
    """The features of each result, by its first column. Format version 1 has none."""

    @classmethod
    def from_json(cls, text: str | None) -> "TableProperty":
        if text is None:
            return cls({}, {})
        with parse_stored_json(
            text, FORMAT_VERSION, f"The table's property {PROPERTY_KEY}", "Set it back to an earlier value."
        ) as stored:
            features = {name: list(map(tuple, paths)) for name, paths in dict(stored.get("features", {})).items()}
            return cls(dict(stored["columns"]), dict(stored["replacing"]), features)

    def to_json(self) -> str | None:
        """Return the property's value, or None if the property is to be unset."""
        stored = {
            "format_version": FORMAT_VERSION,
            "columns": self.columns,
            "replacing": self.replacing,
            "features": self.features,
        }
        # Spark would redact the whole value if a column's name had such a word, so one letter is escaped.
        text = _REDACTED_WORD_PATTERN.sub(lambda letter: f"\\u{ord(letter[0]):04x}", json.dumps(stored, sort_keys=True))
        return text if self.columns or self.replacing else None

    def get_features(self, column: str) -> list[ColumnPath]:
        return self.features.get(column, [])

    def remove_columns(self, names: Collection[str], emptied: Collection[str]) -> "TableProperty":
        """Return the property without `names`. Those in `emptied` remain in the table, with no scores."""
        return TableProperty(
            {name: model_id for name, model_id in self.columns.items() if name not in names} | dict.fromkeys(emptied),
            {name: model_id for name, model_id in self.replacing.items() if name not in names},
            {name: paths for name, paths in self.features.items() if name not in names},
        )

"""An input whose group columns come from --group-table, by a left join. Only a scan reads it, never an output."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from fairpca_spark.core.decoding.decoder import Decoder
from fairpca_spark.core.errors import InputError
from fairpca_spark.core.features import NO_GROUPING, ColumnPath, Grouping
from fairpca_spark.core.messages import format_names
from fairpca_spark.spark.failures import SQL_ERROR_PREFIX, translate_spark_errors
from fairpca_spark.spark.fields import FieldIndex, quote_identifier
from fairpca_spark.spark.sql import add_group_column, contains_identifier, get_column
from fairpca_spark.tables.row_source import RowSource

_NUMERIC_KEY_TYPE = "decimal(38,9)"  # Unlike double, it distinguishes all 64-bit integers.


class GroupTable(NamedTuple):
    table: RowSource
    keys: Sequence[str]

    def select_columns(self, group: Sequence[str], group_sql: str | None) -> list[str]:
        """Return the top-level columns that `group` or `group_sql` name, except the keys."""
        fields = self.table.fields
        named = {path[0] for name in group if (path := fields.find_path(name))}
        key_paths = set(map(fields.find_path, self.keys))
        return [
            name
            for name in self.table.schema.names
            if (name in named or contains_identifier(group_sql or "", name)) and (name,) not in key_paths
        ]


class JoinedSource(RowSource):
    def __init__(self, source: RowSource, group_table: GroupTable, group: Sequence[str], group_sql: str | None) -> None:
        """The joined columns replace any of the same name in `source`."""
        super().__init__(source.spark)
        table, keys = group_table
        self.text_rules = source.text_rules
        self._source, self._table, self._is_sql = source, table, bool(group_sql)
        for key in keys:
            if not table.fields.find_path(key):
                raise InputError(
                    f"--group-table has no column {key!r} (the join key). Its columns are "
                    f"{table.fields.format_paths(table.fields.by_path)}."
                )
        self.key_paths, self._table_keys = (
            [side.fields.require_path(key, "the join key") for key in keys] for side in (source, table)
        )
        self._key_names = [f"__fairpca_key{index}" for index in range(len(keys))]
        self._joined_names = group_table.select_columns(group, group_sql)
        if not self._joined_names:
            raise InputError(
                f"--group-table has none of the columns of the group ({format_names(group or [group_sql])}), except as "
                f"a join key. Its columns are {table.fields.format_paths(table.fields.by_path)}."
            )
        source.validate_readable(self.key_paths)
        table.validate_readable([*self._table_keys, *((name,) for name in self._joined_names)])

    @cached_property
    def schema(self) -> T.StructType:
        own = (field for field in self._source.schema if not self._is_joined(field.name))
        return T.StructType([*own, *(self._groups.schema[name] for name in self._joined_names)])

    @cached_property
    def fields(self) -> FieldIndex:
        return FieldIndex(self.schema, self._source.missing_column_hint, self._source.fields.redacted_names)

    def load_frame(self) -> DataFrame:
        return self.read_rows_to_scan()

    def read_rows_to_scan(
        self, grouping: Grouping = NO_GROUPING, paths: Sequence[ColumnPath] | None = None
    ) -> DataFrame:
        own_names = [name for name in self._source.schema.names if not self._is_joined(name)]
        sql_names = [name for name in own_names if contains_identifier(grouping.sql or "", name)]
        own_grouping = Grouping(
            (*(path for path in grouping.columns if not self._is_joined(path[0])), *((name,) for name in sql_names))
        )
        own_paths = [(name,) for name in own_names] if paths is None else paths
        rows = self._source.read_rows_to_scan(
            own_grouping, [*self.key_paths, *(path for path in own_paths if not self._is_joined(path[0]))]
        )
        rows = rows.select("*", *self._build_keys(rows, self._source, self.key_paths))
        rows = self._source.infer_column_types(rows, sql_names, is_for_sql=True)
        joined = rows.drop(*filter(self._is_joined, rows.columns)).join(self._groups, self._key_names, "left")
        return add_group_column(joined, grouping)

    def validate_reader(self, decoder: Decoder, reader: str) -> None:
        paths = [*(feature.path for feature in decoder.features), *filter(None, [decoder.weight_path])]
        if name := next((path[0] for path in paths if self._is_joined(path[0])), None):
            raise InputError(
                f"Column {name!r} is read from the input, and for the group from --group-table. Rename one."
            )
        self._source.validate_readable(path for path in decoder.column_paths if not self._is_joined(path[0]))
        super().validate_reader(decoder, reader)

    def get_arrow_unsupported_reason(self, decoder: Decoder) -> str | None:
        return "--group-table is joined by Spark"

    def _is_joined(self, name: str) -> bool:
        return name.lower() in map(str.lower, self._joined_names)

    @cached_property
    def _groups(self) -> DataFrame:
        """The keys and the joined columns of the table. No message shows a key, since it may name a person."""
        rows = self._table.read_rows_to_scan(Grouping(tuple((name,) for name in self._joined_names)), self._table_keys)
        keys = self._build_keys(rows, self._table, self._table_keys)
        groups = rows.select(*keys, *map(get_column, self._joined_names))
        groups = groups.where(" AND ".join(f"{name} IS NOT NULL" for name in self._key_names))
        with translate_spark_errors():
            if duplicate_count := groups.groupBy(*self._key_names).count().where("count > 1").count():
                raise InputError(
                    f"--group-table repeats {duplicate_count:,} of its values of "
                    f"{format_names(map('.'.join, self._table_keys))}, so the join would repeat rows. Keep one row for "
                    "each key, or add a column to --join-key."
                )
            return self._table.infer_column_types(groups, self._joined_names, self._is_sql)

    def _build_keys(self, frame: DataFrame, side: RowSource, paths: Sequence[ColumnPath]) -> list[Column]:
        """Return the keys of `frame`, which has the rows of `side`, in a type that both sides have."""
        fields, keys = FieldIndex(frame.schema), []
        for name, path, data_types in zip(self._key_names, paths, self._key_types, strict=True):
            sql = quote_identifier(*path)
            if side.text_rules and isinstance(fields.by_path[path].dataType, T.StringType):
                sql = f"nullif(trim({sql}), '')"
            if data_types[0] != data_types[1]:
                is_numeric = any(isinstance(data_type, T.NumericType) for data_type in data_types)
                sql = f"try_cast({sql} as {_NUMERIC_KEY_TYPE if is_numeric else 'string'})"
            keys.append(_reject_rounded_keys(F.expr(sql), path, fields.by_path[path].dataType).alias(name))
        return keys

    @cached_property
    def _key_types(self) -> list[tuple[T.DataType, ...]]:
        """For each key, its type on each side as Spark reads it, which for CSV is text."""
        sides = ((self._source, self.key_paths), (self._table, self._table_keys))
        schemas = [(FieldIndex(side.read_rows_to_scan(paths=paths).schema), paths) for side, paths in sides]
        return list(zip(*([fields.by_path[path].dataType for path in paths] for fields, paths in schemas), strict=True))


def _reject_rounded_keys(key: Column, path: ColumnPath, stored_type: T.DataType) -> Column:
    """pandas stores an integer column that has a null as floats. A rounded id could match another person's."""
    if not isinstance(stored_type, T.DoubleType | T.FloatType):
        return key
    stored, bit_count = get_column(*path), 53 if stored_type == T.DoubleType() else 24
    message = (
        f"{SQL_ERROR_PREFIX}The join key {'.'.join(path)!r} has floats of 2^{bit_count} or more, which may be rounded "
        "ids. Store it as an integer or as text."
    )
    return F.when((F.abs(stored) >= 2.0**bit_count) & ~F.isnan(stored), F.raise_error(F.lit(message))).otherwise(key)

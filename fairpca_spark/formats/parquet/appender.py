"""Score one Parquet file and append the result: the executor task of both `--output` and `--in-place`."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from fairpca_spark.compute.scorer import Scorer
from fairpca_spark.core.features import format_group_label
from fairpca_spark.formats.parquet.encoding.append import NewColumns, append_columns, replace_columns
from fairpca_spark.formats.parquet.encoding.append_metadata import AppendedResult, PartitionValues
from fairpca_spark.formats.parquet.reader import ColumnReader, FileSplit
from fairpca_spark.spark.result_columns import ResultColumns, RowCounts
from fairpca_spark.storage.streams import ByteSink


def select_partition_values(input_columns: set[str], partition: dict[str, Any]) -> PartitionValues:
    """Return the values that `partition` gives to the lowercase `input_columns`."""
    values = {
        key.lower(): format_group_label([value]) for key, value in partition.items() if key.lower() in input_columns
    }
    return tuple(sorted(values.items()))


@dataclass(frozen=True)
class Appender:
    scorer: Scorer
    result: ResultColumns
    spark_fields: list[dict[str, Any]]
    arrow_schema: pa.Schema
    is_remote: bool

    @classmethod
    def from_scorer(cls, scorer: Scorer, result: ResultColumns, is_remote: bool) -> "Appender":
        return cls(
            scorer,
            result,
            [field.jsonValue() for field in result.build_spark_fields()],
            result.build_arrow_schema(),
            is_remote,
        )

    def append_result(
        self,
        source: pa.NativeFile,
        split: FileSplit,
        sink: ByteSink,
        drop: Collection[str] = (),
        copy_source: bool = True,
        unlisted: Collection[str] = (),
        column_index: int | None = None,
    ) -> RowCounts:
        """Write `source` with the result added. `append_columns` describes the other parameters."""
        partition_values = select_partition_values(self.scorer.decoder.input_columns, split.partition)
        columns, counts = self._build_columns(source, split, partition_values)
        append_columns(source, sink, columns, drop, copy_source, unlisted, column_index)
        return sum(counts, RowCounts())

    def replace_columns(
        self, source: pa.NativeFile, split: FileSplit, sink: ByteSink, removed: Collection[str]
    ) -> RowCounts:
        """Write `source` with the result instead of the lowercase columns `removed`."""
        columns, counts = self._build_columns(source, split, ())
        replace_columns(source, sink, columns, removed)
        return sum(counts, RowCounts())

    def _build_columns(
        self, source: pa.NativeFile, split: FileSplit, partition_values: PartitionValues
    ) -> tuple[NewColumns, list[RowCounts]]:
        """Return the result's columns, and a list that receives the counts of each row group as it is scored."""
        counts: list[RowCounts] = []

        def score_row_groups() -> Iterator[pa.Table]:
            decoder = self.scorer.decoder
            reader = ColumnReader.from_split(source, split, decoder.column_paths, self.is_remote, decoder.label_indices)
            for row_group in range(len(split.row_counts)):
                tables, unseen_count = [], 0
                for batch in reader.iter_batches([row_group], decoder.batch_rows):
                    tables.append(self.result.build_table(*self.scorer.score_batch(batch)))
                    unseen_count += decoder.count_unseen_rows(batch)
                table = pa.concat_tables(tables or [self.arrow_schema.empty_table()])
                counts.append(RowCounts.from_scores(table, unseen_count))
                yield table

        result = AppendedResult(self.result.name, tuple(self.result.names), self.result.model_id, partition_values)
        return NewColumns(result, self.spark_fields, self.arrow_schema, score_row_groups()), counts

"""Select the columns to read, find their encoding, and build their Decoder. The jobs and Spark ML share these steps."""

from collections.abc import Sequence
from dataclasses import replace

from fairpca_spark.compute.column_profile import ColumnProfile, ColumnProfiler, find_encoding
from fairpca_spark.core.decoding.decoder import Decoder
from fairpca_spark.core.features import ColumnPath, Feature, Grouping, format_column_path
from fairpca_spark.core.model.fitted import FittedModel, regroup_model
from fairpca_spark.core.options import ColumnOptions
from fairpca_spark.spark.aggregation.batch_sum import sum_batches
from fairpca_spark.spark.column_selection import (
    resolve_features,
    resolve_group_columns,
    resolve_weight_column,
    select_feature_paths,
    validate_category_types,
    validate_model_columns,
)
from fairpca_spark.spark.sql import bind_time_zone, find_group_paths
from fairpca_spark.tables.joined_source import GroupTable, JoinedSource
from fairpca_spark.tables.row_source import RowSource
from fairpca_spark.workflows.reference import InheritedColumns


def _select_grouping(source: RowSource, group: Sequence[str], group_sql: str | None) -> Grouping:
    return bind_time_zone(source.spark, source.fields, Grouping(resolve_group_columns(source.fields, group), group_sql))


def select_audited_groups(
    model: FittedModel, source: RowSource, group_table: GroupTable | None, group: Sequence[str], group_sql: str | None
) -> tuple[RowSource, FittedModel]:
    """Return the rows to audit, and `model` with `group` or `group_sql` as its groups, if either is given."""
    if not (group or group_sql):
        grouping = model.projection.grouping
        names = list(map(format_column_path, grouping.columns))
        return JoinedSource(source, group_table, names, grouping.sql) if group_table else source, model
    if group_table and group_table.select_columns(group, group_sql):  # It may be set only for the fit's groups.
        source = JoinedSource(source, group_table, group, group_sql)
    return source, regroup_model(model, _select_grouping(source, group, group_sql))


def plan_fit_scan(
    source: RowSource, group_table: GroupTable | None, options: ColumnOptions, reader: str, inherited: InheritedColumns
) -> tuple[RowSource, Decoder]:
    """Return `source` with the columns of any `group_table`, and its Decoder."""
    grouped_source = JoinedSource(source, group_table, options.group, options.group_sql) if group_table else source
    fields, allow_text = source.fields, bool(source.text_rules)
    grouping = inherited.apply_time_zone(_select_grouping(grouped_source, options.group, options.group_sql))
    weight_path = resolve_weight_column(fields, options.weight_column, allow_text) if options.weight_column else None
    reserved_paths = [
        *find_group_paths(source.spark, grouped_source.schema, grouping),
        *grouped_source.key_paths,
        weight_path,
    ]
    numeric_paths, categorical_paths = select_feature_paths(
        fields, options.features, options.exclude, list(filter(None, reserved_paths)), options.categorical_features
    )
    source.validate_readable(numeric_paths)  # Their lengths are sampled next.
    validate_category_types(fields, categorical_paths)
    null_values = source.text_rules.null_values if source.text_rules else None
    features = [
        *(
            replace(feature, fill_values=(), null_values=null_values) if options.impute else feature
            for feature in resolve_features(fields, numeric_paths, source.sample_lengths, allow_text)
        ),
        *(
            Feature(path, categories=(), min_category_rows=options.min_category_rows, null_values=null_values)
            for path in categorical_paths
        ),
    ]
    decoder = Decoder(
        tuple(map(inherited.apply_encoding, features)),
        grouping.with_null_group(options.keep_null_group),
        options.invalid == "skip",
        source.text_rules,
        weight_path=weight_path,
    )
    grouped_source.validate_reader(decoder, reader)

    def profile_rows(profiled: Decoder) -> ColumnProfile | None:
        return (grouped_source if profiled.skip_invalid else source).run_scan(
            profiled, reader, lambda rows: sum_batches(rows, ColumnProfiler(rows.decoder).profile_batch)
        )

    return grouped_source, find_encoding(decoder, profile_rows)


def create_model_decoder(
    source: RowSource,
    features: tuple[Feature, ...],
    grouping: Grouping,
    invalid_policy: str,
    weight_column: str | ColumnPath | None = None,
) -> Decoder:
    """Raise InputError unless `source` has the `features` and the `grouping` columns of a fitted model."""
    allow_text = bool(source.text_rules)
    validate_model_columns(source.fields, features, grouping, allow_text)
    weight_path = resolve_weight_column(source.fields, weight_column, allow_text) if weight_column else None
    return Decoder(
        features, grouping, invalid_policy == "skip", source.text_rules, is_fitted=True, weight_path=weight_path
    )

"""What a refit takes from its --reference-model: the options that it does not give, and the features' encoding."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import permutations
from typing import Any

from fairpca_spark.core.errors import InputError
from fairpca_spark.core.features import (
    NO_GROUPING,
    Feature,
    Grouping,
    format_column_path,
    get_column_key,
    split_features,
)
from fairpca_spark.core.model.fitted import FittedModel
from fairpca_spark.core.options import FitOptions
from fairpca_spark.workflows.request import ALTERNATIVES


def get_model_options(model: FittedModel) -> dict[str, Any]:
    """Return the options that would fit `model` again, by their names in `Request`. Unset ones are omitted."""
    projection, summary = model.projection, model.summary
    numeric, categorical = split_features(projection.features)
    options = {item.name: summary.get(item.name) for item in fields(FitOptions)} | {
        "k": summary["k"],
        "min_explained_variance": None,  # It chose k, which a refit keeps.
        "features": [format_column_path(feature.path) for feature in numeric],
        "categorical_features": [format_column_path(feature.path) for feature in categorical],
        "min_category_rows": categorical[0].min_category_rows if categorical else None,
        "impute": any(feature.is_imputed for feature in numeric),
        "weight_column": projection.weight_path and format_column_path(projection.weight_path),
        "group": list(map(format_column_path, projection.grouping.columns)),
        "group_sql": projection.grouping.sql,
        "no_groups": not projection.grouping or None,
        "keep_null_group": projection.grouping.keep_null,
    }
    return {name: value for name, value in options.items() if value is not None and value != []}


def select_inherited_options(model: FittedModel, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of `model` that are not in `given`, and are no alternative to one that is."""
    overridden = {*given, *(name for names in ALTERNATIVES if given.keys() & names for name in names)}
    inherited = {name: value for name, value in get_model_options(model).items() if name not in overridden}
    for name, other_name in permutations(("features", "categorical_features")):
        if name in inherited:  # A column that is given in the other list moves there.
            moved = {column.lower() for column in given.get(other_name, ())}
            inherited[name] = [column for column in inherited[name] if column.lower() not in moved]
    return inherited


@dataclass(frozen=True)
class InheritedColumns:
    features: Mapping[Any, Feature] = field(default_factory=dict)
    """The features whose encoding is kept, by `get_column_key`."""
    grouping: Grouping = NO_GROUPING

    @classmethod
    def from_model(
        cls, model: FittedModel | None, given_names: Collection[str], is_scan_only: bool = False
    ) -> "InheritedColumns":
        """A job that only stores moments keeps the whole encoding, so that they merge. Others find the means again."""
        if model is None:
            return cls()
        keeps_categories = {"categorical_features", "min_category_rows"}.isdisjoint(given_names)
        features = {
            get_column_key(feature): feature
            for feature in model.projection.features
            if is_scan_only or (feature.is_categorical and keeps_categories)
        }
        return cls(features, model.projection.grouping)

    def apply_encoding(self, feature: Feature) -> Feature:
        inherited = self.features.get(get_column_key(feature), feature)
        if inherited.is_imputed != feature.is_imputed:
            raise InputError(
                "--save-moments keeps the encoding of --reference-model, which was fitted "
                f"{'with' if inherited.is_imputed else 'without'} --impute. Omit that option, or refit the reference "
                "first."
            )
        if inherited.min_category_rows != feature.min_category_rows:
            raise InputError(
                f"--save-moments keeps the categories of --reference-model, which has --min-category-rows "
                f"{inherited.min_category_rows}. Omit that option, or refit the reference with it first."
            )
        null_values = inherited.null_values if feature.null_values is None else feature.null_values
        return replace(inherited, path=feature.path, null_values=null_values, input_index=feature.input_index)

    def apply_time_zone(self, grouping: Grouping) -> Grouping:
        is_same_sql = grouping.sql == self.grouping.sql and self.grouping.time_zone
        return replace(grouping, time_zone=self.grouping.time_zone) if is_same_sql else grouping

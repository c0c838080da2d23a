"""A fitted fair projection as a Spark ML model."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from pyspark.ml import Model as SparkModel
from pyspark.ml.linalg import DenseMatrix, DenseVector
from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import DataFrame

from fairpca_spark.core.analysis.audit import audit_model
from fairpca_spark.core.decoding.decoder import Decoder
from fairpca_spark.core.errors import InputError
from fairpca_spark.core.features import ColumnPath, Feature, Grouping, split_features
from fairpca_spark.core.model.fitted import FittedModel, bind_columns
from fairpca_spark.core.summary import Summary
from fairpca_spark.io import loading, saving
from fairpca_spark.io.serving import FittedProjection
from fairpca_spark.ml.params import SharedParams
from fairpca_spark.spark.dropped_columns import drop_columns, select_dropped_paths
from fairpca_spark.spark.fields import FieldIndex
from fairpca_spark.spark.result_columns import ResultColumns, get_model_id
from fairpca_spark.spark.transform import add_result_columns
from fairpca_spark.storage.paths.resolve import resolve_path
from fairpca_spark.tables.row_source import RowSource
from fairpca_spark.workflows.columns import create_model_decoder, select_audited_groups
from fairpca_spark.workflows.reference import get_model_options
from fairpca_spark.workflows.scoring import validate_error_column

_COLUMN_PARAMS = ("inputCol", "inputCols", "categoricalCols", "weightCol", "groupCol", "groupCols")


class FairPCAModel(SparkModel, SharedParams, MLReadable["FairPCAModel"], MLWritable):
    """The result of `FairPCA.fit`. It is saved in the format of a job's `--model`, so either can load the other's."""

    def __init__(self, fitted: FittedModel) -> None:
        super().__init__()
        self._fitted = fitted
        self._binding_cache: tuple[dict[str, Any], FittedProjection] | None = None

    @property
    def projection(self) -> FittedProjection:
        """The same projection for NumPy arrays, which needs no Spark. It reads the columns that the Params now name."""
        params = {name: self._get_or_none(name) for name in _COLUMN_PARAMS}
        # Binding takes milliseconds for thousands of columns.
        if self._binding_cache is None or self._binding_cache[0] != params:
            bound = replace(bind_columns(self._fitted, params), ml_params={}, ml_uid=None)
            self._binding_cache = deepcopy(params), FittedProjection.from_model(bound)
        return self._binding_cache[1]

    @property
    def summary(self) -> Summary:
        return self.projection.summary

    @property
    def hasSummary(self) -> bool:
        return True

    @property
    def pc(self) -> DenseMatrix:
        """The orthonormal basis, one column for each output. It applies to centred and scaled features."""
        basis = self.projection.basis
        return DenseMatrix(len(basis), self.projection.width, basis.ravel(order="F"))

    @property
    def explainedVariance(self) -> DenseVector:
        """The fraction of the pooled variance along each column of `pc`."""
        return DenseVector(self.summary["explained_variance"])

    def inverse_transform(self, scored: DataFrame, outputCol: str = "reconstructed") -> DataFrame:
        """Add `outputCol`: the reconstructed features in their input units, ordered as `projection.feature_names`."""
        projection, source = self.projection.model.projection, self._create_source(scored)
        fields = source.fields
        scores = self._create_result_columns(projection.width, projection.model_id)
        paths = [fields.require_path((name,), "the model's scores") for name in scores.score_names]
        # Renaming the columns changes the id and not the projection, so scores written before that are accepted.
        accepted_ids = {
            None,
            projection.model_id,
            self._fitted.projection.model_id,
            self.summary.get("fitted_model_id"),
        }
        if other_ids := {get_model_id(fields.by_path[path]) for path in paths} - accepted_ids:
            raise InputError(
                f"Column {paths[0][0]!r} contains scores of model {other_ids.pop()}, not {projection.model_id}."
            )
        features = tuple(Feature(path, None if scores.output_type == "columns" else scores.width) for path in paths)
        decoder = self._create_decoder(source, features, projection.required_grouping)
        result = ResultColumns(outputCol, scores.output_type, len(projection.scale), projection.model_id)
        return add_result_columns(scored, projection, decoder, result, inverse=True)

    def audit(
        self,
        dataset: DataFrame,
        maxLoss: float | None = None,
        *,
        groupCols: Sequence[str] = (),
        groupSql: str | None = None,
    ) -> Summary:
        """Return each group's error and loss on `dataset`. `violations` in it is empty only if `maxLoss` is met.

        `groupCols` or `groupSql` audit by another attribute than the fit's.
        """
        source = self._create_source(dataset)
        features = self._resolve_features(source.fields)
        if groupCols and groupSql:
            raise InputError("Give only one of groupCols and groupSql.")
        names, group_table = (
            [groupCols] if isinstance(groupCols, str) else groupCols,
            self._open_group_table(source.spark),
        )
        grouped_source, model = select_audited_groups(self.projection.model, source, group_table, names, groupSql)
        projection = model.projection
        grouping = projection.grouping.with_null_group(self.getKeepNullGroup())
        decoder = self._create_decoder(grouped_source, features, grouping, projection.weight_path)
        grouped_source.validate_reader(decoder, "auto")
        moments = grouped_source.scan_moments(decoder, "auto", hash_rows=True)
        return audit_model(model, replace(moments, features=projection.features, grouping=grouping), maxLoss)

    def write(self) -> MLWriter:
        return _ModelWriter(self)

    @classmethod
    def read(cls) -> MLReader["FairPCAModel"]:
        return _ModelReader()

    def __repr__(self) -> str:
        return f"FairPCAModel: uid={self.uid}, k={self.getK()}, model_id={self.projection.model_id}"

    def _transform(self, dataset: DataFrame) -> DataFrame:
        projection, source = self.projection.model.projection, self._create_source(dataset)
        decoder = self._create_decoder(source, self._resolve_features(source.fields), projection.required_grouping)
        result = self._create_result_columns(projection.width, projection.model_id)
        validate_error_column(result.error_name, self.summary["normalize"])
        dropped = select_dropped_paths(
            source.fields, decoder.features if self.getDropFeatures() else (), self.getKeepCols()
        )
        scored = add_result_columns(dataset, projection, decoder, result)
        return drop_columns(scored, dropped) if dropped else scored

    def _validate_input_count(self) -> None:
        numeric, categorical = split_features(self._fitted.projection.features)
        for role, features, names in (
            ("input", numeric, self._input_names),
            ("categorical", categorical, self.getCategoricalCols()),
        ):
            if len(names) != len(features):
                raise InputError(f"The model reads {len(features):,} {role} columns, and {len(names):,} are set.")

    def _resolve_features(self, fields: FieldIndex) -> tuple[Feature, ...]:
        """Return the model's features, under their paths in `fields`."""
        self._validate_input_count()
        return tuple(
            replace(feature, path=_resolve_column_path(fields, feature.path, "a feature of the model"))
            for feature in self.projection.features
        )

    def _create_decoder(
        self,
        source: RowSource,
        features: tuple[Feature, ...],
        grouping: Grouping,
        weight_path: ColumnPath | None = None,
    ) -> Decoder:
        columns = tuple(_resolve_column_path(source.fields, path, "the group") for path in grouping.columns)
        return create_model_decoder(
            source, features, replace(grouping, columns=columns), self.getInvalid(), weight_path
        )

    def _set_fitted_input_columns(self) -> "FairPCAModel":
        """Replace the names and globs in the features' Params by the columns that the fit selected."""
        options = get_model_options(self._fitted)
        names = options.get("features", [])
        if categorical_names := options.get("categorical_features"):
            self.setCategoricalCols(categorical_names)
        else:
            self.clear(self.categoricalCols)
        return (
            self.setInputCol(names[0])
            if len(names) == 1 and not self._get_or_none("inputCols")
            else self.setInputCols(names)
        )


def _resolve_column_path(fields: FieldIndex, path: ColumnPath, role: str) -> ColumnPath:
    """Find `path` as a job does. Failing that, a Param may name a top-level column with unquoted dots."""
    return fields.find_path(path) or fields.require_path(".".join(path), role)


class _ModelWriter(MLWriter):
    def __init__(self, model: FairPCAModel) -> None:
        super().__init__()
        self._model = model

    def save(self, path: str) -> None:
        """Unlike MLWriter.save, this deletes nothing at `path` until the new model is complete."""
        model = self._model
        model._validate_input_count()
        params = {param.name: model.getOrDefault(param) for param in model.params if model.isSet(param)}

        fitted = replace(model.projection.model, ml_params=params, ml_uid=model.uid)
        saving.save_model(fitted, resolve_path(self.sparkSession, str(path)), self.shouldOverwrite)


class _ModelReader(MLReader[FairPCAModel]):
    def load(self, path: str) -> FairPCAModel:
        fitted = loading.load_model(resolve_path(self.sparkSession, str(path)))
        model = FairPCAModel(fitted)
        if fitted.ml_uid:
            return model._resetUid(fitted.ml_uid)._set(**fitted.ml_params)
        options = {name: value for name, value in get_model_options(fitted).items() if name != "features"}
        return model._set_options(options)._set_fitted_input_columns()

"""Fair PCA as a Spark ML estimator."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from pyspark import keyword_only
from pyspark.ml import Estimator
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame

from fairpca_spark.core.analysis.fit import fit_models
from fairpca_spark.core.errors import InputError
from fairpca_spark.core.iterables import group_values
from fairpca_spark.core.model.fitted import FittedModel
from fairpca_spark.core.options import GROUP_TABLE_CONFLICT, ColumnOptions, FitOptions, collect_options
from fairpca_spark.core.solver.validation import validate_solvable
from fairpca_spark.io.loading import load_model
from fairpca_spark.ml.model import FairPCAModel
from fairpca_spark.ml.params import DIMENSION_PARAMS, GROUP_PARAMS, SharedParams, create_setter, list_param_names
from fairpca_spark.storage.paths.resolve import resolve_path
from fairpca_spark.tables.row_source import RowSource
from fairpca_spark.workflows.columns import plan_fit_scan
from fairpca_spark.workflows.fit_scan import FitScan
from fairpca_spark.workflows.reference import InheritedColumns, select_inherited_options
from fairpca_spark.workflows.request import OPTIONS
from fairpca_spark.workflows.scoring import validate_error_column


class FairPCA(Estimator[FairPCAModel], SharedParams, DefaultParamsReadable["FairPCA"], DefaultParamsWritable):
    """One projection to k dimensions that minimises the worst group's loss: its error beyond its own best projection's.

    >>> model = FairPCA(k=10, inputCols=["age", "income"], groupCol="sex").fit(df)

    The features are `inputCol`, a Vector or array column, or `inputCols`, any mix of columns and globs. The groups come
    from `groupCol`, `groupCols` or `groupSql`; `noGroups=True` gives plain PCA. `explainParams()` lists the rest.
    """

    _input_kwargs: dict[str, Any]

    @keyword_only
    def __init__(
        self,
        *,
        k: int | None = None,
        inputCol: str | None = None,
        inputCols: list[str] | None = None,
        exclude: list[str] | None = None,
        groupCol: str | None = None,
        groupCols: list[str] | None = None,
        groupSql: str | None = None,
        noGroups: bool | None = None,
        keepNullGroup: bool | None = None,
        minGroupRows: int | None = None,
        center: str | None = None,
        standardize: bool | None = None,
        objective: str | None = None,
        normalize: bool | None = None,
        solver: str | None = None,
        rounding: str | None = None,
        invalid: str | None = None,
        outputCol: str | None = None,
        outputType: str | None = None,
        dropFeatures: bool | None = None,
        categoricalCols: list[str] | None = None,
        minCategoryRows: int | None = None,
        impute: bool | None = None,
        weightCol: str | None = None,
        groupTable: str | None = None,
        joinKeyCols: list[str] | None = None,
        minExplainedVariance: float | None = None,
        equalizeGroupMeans: bool | None = None,
        nested: bool | None = None,
        whiten: bool | None = None,
        referenceModel: str | None = None,
        outputDtype: str | None = None,
        reconstructionErrorCol: str | None = None,
        keepCols: list[str] | None = None,
    ) -> None:
        super().__init__()
        self.setParams(**self._input_kwargs)

    @keyword_only
    def setParams(
        self,
        *,
        k: int | None = None,
        inputCol: str | None = None,
        inputCols: list[str] | None = None,
        exclude: list[str] | None = None,
        groupCol: str | None = None,
        groupCols: list[str] | None = None,
        groupSql: str | None = None,
        noGroups: bool | None = None,
        keepNullGroup: bool | None = None,
        minGroupRows: int | None = None,
        center: str | None = None,
        standardize: bool | None = None,
        objective: str | None = None,
        normalize: bool | None = None,
        solver: str | None = None,
        rounding: str | None = None,
        invalid: str | None = None,
        outputCol: str | None = None,
        outputType: str | None = None,
        dropFeatures: bool | None = None,
        categoricalCols: list[str] | None = None,
        minCategoryRows: int | None = None,
        impute: bool | None = None,
        weightCol: str | None = None,
        groupTable: str | None = None,
        joinKeyCols: list[str] | None = None,
        minExplainedVariance: float | None = None,
        equalizeGroupMeans: bool | None = None,
        nested: bool | None = None,
        whiten: bool | None = None,
        referenceModel: str | None = None,
        outputDtype: str | None = None,
        reconstructionErrorCol: str | None = None,
        keepCols: list[str] | None = None,
    ) -> "FairPCA":
        """Set each Param whose argument is not None."""
        return self._set_unless_none(**self._input_kwargs)

    setK = create_setter(SharedParams.k, DIMENSION_PARAMS)
    setMinExplainedVariance = create_setter(SharedParams.minExplainedVariance, DIMENSION_PARAMS)
    setMinCategoryRows = create_setter(SharedParams.minCategoryRows)
    setImpute = create_setter(SharedParams.impute)
    setEqualizeGroupMeans = create_setter(SharedParams.equalizeGroupMeans)
    setNested = create_setter(SharedParams.nested)
    setWhiten = create_setter(SharedParams.whiten)
    setReferenceModel = create_setter(SharedParams.referenceModel)
    setExclude = create_setter(SharedParams.exclude)
    setGroupSql = create_setter(SharedParams.groupSql, GROUP_PARAMS)
    setMinGroupRows = create_setter(SharedParams.minGroupRows)
    setCenter = create_setter(SharedParams.center)
    setStandardize = create_setter(SharedParams.standardize)
    setObjective = create_setter(SharedParams.objective)
    setNormalize = create_setter(SharedParams.normalize)
    setSolver = create_setter(SharedParams.solver)
    setRounding = create_setter(SharedParams.rounding)

    def setNoGroups(self, value: bool) -> "FairPCA":
        return self._set_exclusive(GROUP_PARAMS if value else (), "noGroups", value)

    def fitMultiple(self, dataset: DataFrame, paramMaps: Sequence[Any]) -> Iterator[tuple[int, FairPCAModel]]:
        """Param maps that select the same columns share one scan, and those that differ only in k share one solve."""
        return enumerate(_fit_estimators(dataset, [self.copy(params) for params in paramMaps]))

    def _fit(self, dataset: DataFrame) -> FairPCAModel:
        return _fit_estimators(dataset, [self])[0]

    def _get_option(self, name: str) -> Any:
        if name in ("features", "group"):
            return self._input_names if name == "features" else self._group_names
        return self._get_or_none(list_param_names(name)[-1])

    @property
    def _given_option_names(self) -> frozenset[str]:
        param_names = {param.name for param in self.params if self.isSet(param)}
        return frozenset(
            option.name for option in OPTIONS.values() if param_names.intersection(list_param_names(option.name))
        )

    def _validate_params(self, dataset: DataFrame) -> None:
        if not any(map(self.isDefined, DIMENSION_PARAMS)):
            raise InputError("Set k, the number of output dimensions, or minExplainedVariance.")
        if all(map(self.isDefined, DIMENSION_PARAMS)):
            raise InputError("Set only one of k and minExplainedVariance.")
        self._get_exactly_one(*GROUP_PARAMS)
        if self._get_or_none("groupTable") and self.getCenter() == "group":
            raise InputError(GROUP_TABLE_CONFLICT)
        validate_error_column(self._get_or_none("reconstructionErrorCol"), self.getNormalize())
        self._create_result_columns(self._get_or_none("k") or 1, model_id="").validate_no_name_conflict(dataset.columns)


class _ScanKey(NamedTuple):
    """Estimators with equal keys share a scan."""

    options: ColumnOptions
    group_table: tuple[str | None, ...]
    reference_path: str | None
    given_names: frozenset[str]
    """Those that decide what the reference's encoding is kept for."""


def _fit_estimators(dataset: DataFrame, estimators: list[FairPCA]) -> list[FairPCAModel]:
    if not estimators:
        return []
    source = estimators[0]._create_source(dataset)
    paths = {estimator._get_or_none("referenceModel") for estimator in estimators}
    references = {path: load_model(resolve_path(source.spark, path)) if path else None for path in paths}
    plan: dict[_ScanKey, list[tuple[FitOptions, tuple[int, FairPCA]]]] = defaultdict(list)
    for index, estimator in enumerate(estimators):
        path, given_names = estimator._get_or_none("referenceModel"), frozenset[str]()
        if reference := references[path]:
            given_names = estimator._given_option_names
            given = {name: estimator._get_option(name) for name in given_names}
            estimator = estimator.copy()._set_options(select_inherited_options(reference, given))
        estimator._validate_params(dataset)
        group_table = (estimator._get_or_none("groupTable"), *estimator.getJoinKeyCols())
        key = _ScanKey(collect_options(ColumnOptions, estimator._get_option), group_table, path, given_names)
        plan[key].append((collect_options(FitOptions, estimator._get_option), (index, estimator)))
    if dataset.isStreaming:
        raise InputError(
            "FairPCA cannot fit a streaming DataFrame. Fit a batch DataFrame: the model transforms streams."
        )
    models = {}
    for key, members in plan.items():
        reference = references[key.reference_path]
        scan = _scan_dataset(source, key, reference, [estimator for _, (_, estimator) in members])
        for options, batch in group_values(members).items():
            ks = [estimator._get_or_none("k") for _, estimator in batch]
            fitted_models = scan.analyze_moments(
                partial(fit_models, ks=ks, options=options, reference=reference.projection if reference else None)
            )
            for (index, estimator), fitted in zip(batch, fitted_models, strict=True):
                model = estimator._copyValues(FairPCAModel(fitted))._resetUid(estimator.uid)
                models[index] = model._set(k=fitted.summary["k"])._set_fitted_input_columns()
    return [models[index] for index in range(len(estimators))]


def _scan_dataset(
    source: RowSource, key: _ScanKey, reference: FittedModel | None, estimators: list[FairPCA]
) -> FitScan:
    group_table = estimators[0]._open_group_table(source.spark)
    inherited = InheritedColumns.from_model(reference, key.given_names)
    grouped_source, decoder = plan_fit_scan(source, group_table, key.options, "auto", inherited)
    for estimator in estimators:
        validate_solvable(
            decoder.feature_count, estimator.getK() if estimator.isDefined("k") else 1, estimator.getSolver()
        )
    return FitScan.from_decoder(decoder, lambda decoder: grouped_source.scan_moments(decoder, "auto", hash_rows=False))

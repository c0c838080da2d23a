"""The options of the jobs. The command line, its help and the config file are all generated from `Request`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial

from fairpca_spark.core import options
from fairpca_spark.core.errors import InputError
from fairpca_spark.workflows.option import (
    declare_option,
    format_flag,
    parse_finite_float,
    parse_k_values,
    parse_key_value,
    parse_positive_int,
)

JOBS = {
    "fit": "fit a fair projection, and save it as a model",
    "transform": "add a model's scores to every row",
    "audit": "measure a model's loss for each group on new rows",
    "sweep": "compare plain and fair PCA over a range of k, from one scan",
    "restore": "undo transform --in-place",
    "show": "print a saved model's fit, settings and columns",
}

_ALL = " ".join(JOBS)
_TABLE = "fit transform audit sweep restore"
_READ = "fit transform audit sweep"
_SCAN = "fit audit sweep"
_SOLVE = "fit sweep"
_WRITE = "fit transform"

ALTERNATIVES = [
    ("group", "group_sql", "no_groups"),
    ("input", "moments"),
    ("output", "in_place"),
    ("k", "min_explained_variance"),
    ("weight_column", "no_weights"),
]
"""Mutually exclusive options. One that is given as a flag overrides the others of its tuple in the config file."""

_CONFLICTS = [
    ("replace_model", "where"),
    ("in_place", "drop_features"),
    ("in_place", "keep_columns"),
    ("no_groups", "equalize_group_means"),
    ("no_groups", "group_table"),
    ("in_place", "output_format"),
    ("in_place", "option"),
]

# The first option of each pair works only with the second.
_PREREQUISITES = [
    ("where", "input"),
    ("output", "input"),
    ("save_moments", "input"),
    ("replace_model", "in_place"),
    ("group_table", "input"),
    ("group_table", "join_key"),
    ("join_key", "group_table"),
]
_SCAN_ONLY_PREREQUISITES = [("output", "model"), ("report", "model")]


@dataclass(frozen=True)
class Request:
    """A job's name and its options. The constructor raises InputError for an invalid combination of options."""

    # ruff: noqa: RUF009 (declare_option returns a dataclass field)
    job: str
    input: str | None = declare_option(None, _TABLE, "a path, URI or glob, or table:CATALOG.DB.NAME", "SRC")
    format: str | None = declare_option(
        None, _TABLE, "the input's format (default: found from the input)", choices=options.FORMATS
    )
    option: dict[str, str] = declare_option(
        {},
        _READ,
        "passed to the reader, such as sep=';' or encoding=cp1252",
        "KEY=VALUE",
        parse_key_value,
        is_repeated=True,
    )
    where: str | None = declare_option(None, _READ, "read only these rows", "SQL")
    features: list[str] = declare_option(
        [], _SOLVE, "numeric, boolean, array or Vector columns", "NAME_OR_GLOB", is_repeated=True
    )
    categorical_features: list[str] = declare_option(
        [], _SOLVE, "further features, as one 0/1 indicator for each value", "NAME_OR_GLOB", is_repeated=True
    )
    min_category_rows: int = declare_option(
        options.DEFAULT_MIN_CATEGORY_ROWS, _SOLVE, "values in fewer rows share one indicator", "N", parse_positive_int
    )
    impute: bool = declare_option(False, _SOLVE, "a missing number takes the mean of its column")
    weight_column: str | None = declare_option(None, _SCAN, "frequency weights (audit's default: the model's)", "NAME")
    no_weights: bool = declare_option(False, _SCAN, "count each row once, although the model has a weight column")
    exclude: list[str] = declare_option([], _SOLVE, "taken out of the features", "NAME_OR_GLOB", is_repeated=True)
    group: list[str] = declare_option(
        [], _SCAN, "the group's column; several give their intersections", "COLUMN", is_repeated=True
    )
    group_sql: str | None = declare_option(None, _SCAN, "the group as a SQL expression", "EXPR")
    no_groups: bool = declare_option(False, _SOLVE, "plain PCA")
    group_table: str | None = declare_option(
        None, _SCAN, "take the group's columns from this table, by a left join", "TABLE"
    )
    join_key: list[str] = declare_option(
        [], _SCAN, "the columns that --group-table is joined by", "COLUMN", is_repeated=True
    )
    keep_null_group: bool = declare_option(False, _SCAN, "rows whose group is null form one more group")
    k: list[int] = declare_option(
        [], _SOLVE, "the number of output dimensions; for sweep a range, such as 1:20", "K", parse_k_values
    )
    min_explained_variance: float | None = declare_option(
        None, "fit", "in place of -k: the smallest k at which every group keeps this ratio", "RATIO", parse_finite_float
    )
    model: str | None = declare_option(None, "fit transform audit show", "the model's directory", "DIR")
    reference_model: str | None = declare_option(
        None, _SOLVE, "refit this model: take its options, and match its scores", "MODEL"
    )
    equalize_group_means: bool = declare_option(
        options.FitOptions.equalize_group_means, _SOLVE, "give every group the same mean scores"
    )
    nested: bool = declare_option(
        options.FitOptions.nested, _SOLVE, "make the first j columns a fair projection for every j"
    )
    whiten: bool = declare_option(options.FitOptions.whiten, "fit", "make the scores uncorrelated, with variance 1")
    min_group_rows: int | None = declare_option(
        options.FitOptions.min_group_rows,
        _SOLVE,
        f"reject a smaller group (default: {options.DEFAULT_MIN_GROUP_ROWS_TEXT})",
        "N",
        parse_positive_int,
    )
    center: str = declare_option(
        options.FitOptions.center, _SOLVE, "one mean, each group's own, or none", choices=options.CENTERS
    )
    standardize: bool = declare_option(
        options.FitOptions.standardize, _SOLVE, "divide each feature by its pooled standard deviation"
    )
    objective: str = declare_option(
        options.FitOptions.objective, _SOLVE, "what is balanced among the groups", choices=options.OBJECTIVES
    )
    normalize: bool = declare_option(options.FitOptions.normalize, _SOLVE, "divide each group's matrix by its trace")
    solver: str = declare_option(
        options.FitOptions.solver, _SOLVE, "the fast one, cvxpy, or multiplicative weights", choices=options.SOLVERS
    )
    rounding: str = declare_option(
        options.FitOptions.rounding,
        _SOLVE,
        "k columns, the fewest at the optimum, or the LP's",
        choices=options.ROUNDINGS,
    )
    invalid: str = declare_option(
        options.DEFAULT_INVALID_POLICY,
        _READ,
        "what a missing or non-finite value does",
        choices=options.INVALID_POLICIES,
    )
    output: str | None = declare_option(
        None, _WRITE, "write the rows and their scores to a path, URI or table:NAME", "DST"
    )
    in_place: bool = declare_option(False, "transform", "add the scores to the input itself: Parquet, Delta or Iceberg")
    replace_model: str | None = declare_option(
        None, "transform", "with --in-place: recompute the column that this model wrote", "ID"
    )
    output_format: str | None = declare_option(
        None, _WRITE, "(default: by the output's suffix, else parquet)", choices=options.FORMATS
    )
    output_column: str | None = declare_option(
        None,
        f"{_WRITE} restore",
        f"the result's name (default: {options.DEFAULT_OUTPUT_COLUMN}; restore removes every result)",
        "NAME",
    )
    output_type: str | None = declare_option(
        None, _WRITE, "(default: array; columns for CSV)", choices=options.OUTPUT_TYPES
    )
    output_dtype: str = declare_option(
        options.DEFAULT_OUTPUT_DTYPE, _WRITE, "for arrays and columns", choices=options.OUTPUT_DTYPES
    )
    reconstruction_error_column: str | None = declare_option(
        None, _WRITE, "also write each row's reconstruction error", "NAME"
    )
    keep_columns: list[str] = declare_option(
        [], _WRITE, "copy only these input columns to --output", "NAME_OR_GLOB", is_repeated=True
    )
    drop_features: bool = declare_option(False, _WRITE, "leave the feature columns out of --output")
    overwrite: bool = declare_option(False, f"{_READ} show", "replace an existing model or output")
    reader: str = declare_option(
        "auto", _READ, "the Parquet reader: pyarrow in each task, or Spark", choices=options.READERS
    )
    save_moments: str | None = declare_option(
        None, _SCAN, "store the scan's result; fit then needs no -k or --model", "DIR"
    )
    moments: list[str] = declare_option(
        [], _SCAN, "stored moments, merged, in place of --input", "DIR_OR_GLOB", is_repeated=True
    )
    max_loss: float | None = declare_option(
        None, "audit", "exit 3 if a group's loss is above this, 5 if inconclusive", "X", parse_finite_float
    )
    summary: str | None = declare_option(None, _ALL, "write the result as JSON", "FILE")
    report: str | None = declare_option(None, f"{_SCAN} show", "write the result as one HTML page", "FILE")
    verbose: bool = declare_option(False, _ALL, "leave Spark's log on, and say why a reader was chosen")
    given_names: frozenset[str] = frozenset()
    """The options that a flag or the config file sets, which --reference-model does not override."""

    def __post_init__(self) -> None:
        self._reject_conflicts(ALTERNATIVES)
        self._validate_required_options()
        if self.job == "fit" and len(self.k) > 1:
            raise InputError("fit takes one value of -k. To compare several, use sweep.")
        for name, prerequisite in (_SCAN_ONLY_PREREQUISITES if self.is_scan_only else []) + _PREREQUISITES:
            if getattr(self, name) and not getattr(self, prerequisite):
                raise InputError(f"{format_flag(name)} works only with {format_flag(prerequisite)}.")
        self._reject_conflicts(_CONFLICTS)
        if self.fit_options.center == "group" and self.group_table and self.job == "fit":
            raise InputError(options.GROUP_TABLE_CONFLICT)

    @property
    def is_in_place(self) -> bool:
        return self.in_place or self.job == "restore"

    @property
    def is_scan_only(self) -> bool:
        return (
            self.job == "fit" and bool(self.save_moments) and not (self.model or self.k or self.min_explained_variance)
        )

    @property
    def fit_options(self) -> options.FitOptions:
        return options.collect_options(options.FitOptions, partial(getattr, self))

    def _validate_required_options(self) -> None:
        is_solver_job = self.job in ("fit", "sweep") and not self.reference_model
        # Where the condition is true, at least one of the options must be set.
        requirements = [
            (("input",), self.job in ("transform", "restore")),
            (("input", "moments"), self.job != "show"),
            (("features", "categorical_features"), is_solver_job and not self.moments),
            (("group", "group_sql", "no_groups"), is_solver_job and not self.moments),
            (("k", "min_explained_variance") if self.job == "fit" else ("k",), is_solver_job and not self.is_scan_only),
            (("model",), self.job in ("fit", "transform", "audit", "show") and not self.is_scan_only),
            (("output", "in_place"), self.job == "transform"),
        ]
        for names, is_required in requirements:
            if is_required and not any(map(self._is_set, names)):
                flags = " or ".join(map(format_flag, names))
                raise InputError(f"{self.job} needs {flags}.\nSee fairpca {self.job} --help.")

    def _is_set(self, name: str) -> bool:
        value = getattr(self, name)
        return isinstance(value, float) or bool(value)

    def _reject_conflicts(self, conflicts: Sequence[tuple[str, ...]]) -> None:
        for names in conflicts:
            if len(set_names := list(filter(self._is_set, names))) > 1:
                raise InputError(f"{' and '.join(map(format_flag, set_names))} cannot be used together.")


# By the key that sets them in a config file.
OPTIONS = {
    item.name.replace("_", "-"): replace(item.metadata["option"], name=item.name)
    for item in fields(Request)
    if item.metadata
}
JOB_OPTIONS = {job: {key: option for key, option in OPTIONS.items() if job in option.jobs.split()} for job in JOBS}

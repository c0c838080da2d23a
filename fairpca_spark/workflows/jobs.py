"""The jobs, one function each. They import core.analysis lazily: the solver loads slowly, and transform needs none."""

import time
from contextlib import ExitStack
from functools import partial

from pyspark.sql import SparkSession

from fairpca_spark.core.model.projection import Projection
from fairpca_spark.core.summary import FAILED, INCONCLUSIVE, Summary
from fairpca_spark.formats.csv.source import locate_ragged_rows
from fairpca_spark.io import saving
from fairpca_spark.io.resolve import open_in_place_writer, open_source
from fairpca_spark.report.redact import redact_text
from fairpca_spark.spark.failures import translate_spark_errors
from fairpca_spark.workflows import aggregation, scoring, summary_file
from fairpca_spark.workflows.context import (
    JobContext,
    create_job_context,
    mark_summary_unfinished,
    resolve_summary_path,
)
from fairpca_spark.workflows.progress import report_progress
from fairpca_spark.workflows.request import JOB_OPTIONS, Request

_GATE_EXIT_STATUSES = {FAILED: 3, INCONCLUSIVE: 5}

JobResult = tuple[Summary, Projection | None]


def run_fit(context: JobContext) -> JobResult:
    from fairpca_spark.core.analysis.fit import fit_model

    request, sink = context.request, context.sink
    scoring.validate_error_column(request.reconstruction_error_column, request.normalize)
    scan = aggregation.aggregate_input(context)
    reference = context.reference.projection if context.reference else None
    fit = partial(fit_model, k=request.k[0] if request.k else None, options=request.fit_options, reference=reference)
    model = scan.analyze_moments(report_progress(context.spark, "Solving")(fit))
    projection = model.projection
    scoring.validate_sink(context, projection.features, projection.width, projection.model_id)
    staged_model = saving.stage_model(
        model,
        context.destinations["--model"],
        request.overwrite,
        is_in_use=lambda: sink is not None and sink.has_scores_of(projection.model_id),
    )
    # The model is committed after the scores, so that a failed write leaves the old model with the old scores.
    with aggregation.stage_moments(context, scan.moments), staged_model:
        entries = scoring.write_output(context, projection) if sink else {}
    return Summary(model.summary, model=redact_text(request.model or ""), **entries), projection


def run_scan(context: JobContext) -> JobResult:
    moments = aggregation.aggregate_input(context).moments
    aggregation.save_moments(context, moments)
    return Summary(
        job="scan",
        moments=redact_text(context.request.save_moments or ""),
        **moments.describe_input(),
        seconds={"scan": moments.seconds},
        groups=[moments.describe_group(label) for label in sorted(moments.count_scanned_rows())],
    ), None


def run_transform(context: JobContext) -> JobResult:
    model = context.load_model()
    projection = model.projection
    scoring.validate_error_column(context.request.reconstruction_error_column, model.summary["normalize"])
    entries = scoring.write_output(context, projection) if context.sink else scoring.write_in_place(context, projection)
    return Summary(job="transform", model_id=projection.model_id, **entries), projection


def run_audit(context: JobContext) -> JobResult:
    from fairpca_spark.core.analysis.audit import audit_model

    moments, model = aggregation.aggregate_audited_input(context, context.load_model())
    with report_progress(context.spark, "Auditing"):
        summary = audit_model(model, moments, context.request.max_loss)
    aggregation.save_moments(context, moments)
    return summary, model.projection


def run_sweep(context: JobContext) -> JobResult:
    from fairpca_spark.core.analysis.fit import sweep_dimensions

    scan = aggregation.aggregate_input(context)
    sweep = partial(sweep_dimensions, ks=context.request.k, options=context.request.fit_options)
    summary = scan.analyze_moments(report_progress(context.spark, "Solving")(sweep))
    aggregation.save_moments(context, scan.moments)
    return summary, None


def run_restore(context: JobContext) -> JobResult:
    assert context.in_place_writer
    with report_progress(context.spark, "Restoring"):
        entries = scoring.summarize_metrics(context.in_place_writer.restore_table(context.request.output_column))
    return Summary(job="restore", table=redact_text(context.request.input or ""), **entries), None


_JOB_FUNCTIONS = {
    "fit": run_fit,
    "scan": run_scan,
    "transform": run_transform,
    "audit": run_audit,
    "sweep": run_sweep,
    "restore": run_restore,
}


def run_job(spark: SparkSession, request: Request) -> tuple[Summary, int]:
    """Open the input, validate the destinations, run the job, and return its summary and exit status."""
    writer = source = None
    with (
        summary_file.record_failure(request.job, lambda: resolve_summary_path(spark, request, source)),
        translate_spark_errors(),
        ExitStack() as stack,
    ):
        mark_summary_unfinished(spark, request)
        if request.input and request.is_in_place:
            writer = stack.enter_context(open_in_place_writer(spark, request.input, request.format))
            source = writer.source
        elif request.input:
            source = open_source(spark, request.input, request.format, request.option, request.where)
        context = create_job_context(spark, request, source, writer)
        start_time = time.perf_counter()
        with locate_ragged_rows(context.group_table), locate_ragged_rows(source):
            summary, projection = _JOB_FUNCTIONS["scan" if request.is_scan_only else request.job](context)
        # A job that scans moments has already timed each of its phases.
        summary.setdefault("seconds", {request.job: time.perf_counter() - start_time})
        exit_status = _GATE_EXIT_STATUSES.get(summary.get("gate", ""), 0)
        if request.report:
            settings = {key: getattr(context.request, option.name) for key, option in JOB_OPTIONS[request.job].items()}
            summary_file.write_report(context.destinations["--report"], summary, projection, settings)
        if request.summary:
            summary_file.write_summary(context.destinations["--summary"], exit_status, summary)
    return summary, exit_status

"""The report class of each job that has metrics."""

from fairpca_spark.report.audit_report import AuditReport
from fairpca_spark.report.findings import Report
from fairpca_spark.report.fit_report import FitReport, SweepReport

REPORT_CLASSES: dict[str, type[Report]] = {"fit": FitReport, "sweep": SweepReport, "audit": AuditReport}

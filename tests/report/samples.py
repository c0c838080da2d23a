"""Results of each kind of job, for the reports' tests."""

from fairpca_spark.core.analysis.audit import audit_model
from fairpca_spark.core.analysis.fit import fit_model, sweep_dimensions
from fairpca_spark.core.options import FitOptions
from tests.moments_helpers import generate_groups, scan_groups

JOBS = ("fit", "sweep", "audit")
SPECIAL_LABELS = [
    "<script>document.title='run'</script>",
    "$x^$ & {{ 7*7 }} \\frac",
    "_red\x1b[31m\nbell\x07\u202e",
    "日本語のグループ 한국어",
    "مجموعة हिन्दी ไทย",
    "a very long label " * 12 + "that ends differently",
]
SPECIAL_FEATURE_NAMES = ["<img src=x>", "$a_$", "tab\there", "収入", "long_feature_name_" * 10, "</style></svg>"]


def run_sample_job(job, labels=("high", "low"), names=None, k=2, **options):
    """Return the summary and the projection of `job`. In the audit, the last group has drifted."""
    groups = generate_groups({label: 200 + 2000 // (index + 1) ** 2 for index, label in enumerate(labels)})
    moments = scan_groups(groups, names, skipped_rows=3)
    if job == "sweep":
        return sweep_dimensions(moments, range(1, 6), FitOptions(**options)), None
    model = fit_model(moments, k, FitOptions(**options))
    if job == "fit":
        return model.summary, model.projection
    drifted = groups | {labels[-1]: 3 * groups[labels[-1]][:, ::-1]}
    return audit_model(model, scan_groups(drifted, names, skipped_rows=3), max_loss=8), model.projection

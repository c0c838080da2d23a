"""Draw each group's error and loss against k, from the --summary file of a sweep."""

import argparse
import json
from pathlib import Path

from fairpca_spark.core.summary import Summary
from fairpca_spark.report import plots, svg
from fairpca_spark.report.fit_report import SweepReport


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("summary", type=Path)
    parser.add_argument("image", type=Path, help="its suffix gives the format, such as .png or .svg")
    arguments = parser.parse_args()
    summary = Summary(json.loads(arguments.summary.read_text(encoding="utf-8")))
    svg.save_figure(lambda: plots.plot_sweep_groups(SweepReport(summary)), arguments.image, dpi=150)


if __name__ == "__main__":
    main()

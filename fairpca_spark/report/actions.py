"""Describe the files and columns that a job wrote."""

from fairpca_spark.core.summary import Summary
from fairpca_spark.report.text import escape_control_characters, format_count


def describe_outputs(summary: Summary) -> list[str]:
    sentences, is_transform = [], summary["job"] == "transform"
    if "moments" in summary:
        rows, groups = format_count(summary["rows"], "row"), format_count(len(summary["groups"]), "group")
        skipped = f" ({summary['skipped_rows']:,} skipped as invalid)" if summary["skipped_rows"] else ""
        sentences.append(f"Saved the moments of {rows}{skipped} in {groups} to {summary['moments']}")
    if "model" in summary:
        sentences.append(f"Saved the model to {summary['model']}")
    if "output" in summary:
        rows = format_count(summary["rows"] + summary["skipped_rows"], "row") if is_transform else "the rows"
        sentences.append(
            f"Wrote {rows}, with {_format_columns(summary)} of model {summary['model_id']}, to {summary['output']}"
        )
    if "table" in summary:
        sentences += _describe_restore(summary) if summary["job"] == "restore" else [_describe_in_place(summary)]
    if is_transform and (skipped_rows := summary["skipped_rows"]):
        scored = format_count(summary["rows"], "row") if summary["rows"] else "No row"
        sentences.append(f"{scored} got scores; {format_count(skipped_rows, 'invalid row')} skipped and left null")
    if unseen_count := summary.get("unseen_category_rows"):
        sentences.append(
            f"{format_count(unseen_count, 'row')} had a category that the fit did not see, or that was rare in it"
        )
    return list(map(escape_control_characters, sentences))


def _describe_in_place(summary: Summary) -> str:
    scores, table = f"{_format_columns(summary)} of model {summary['model_id']}", summary["table"]
    finished = (
        f" ({format_count(summary['finished_files'], 'file')} already scored)" if summary.get("finished_files") else ""
    )
    if not summary["rows"] and not summary.get("files") and not summary.get("cleared_rows"):
        return f"Nothing to do: no valid row of {table} lacks {scores}{finished}"
    files = f" in {format_count(summary['files'], 'file')}" if "files" in summary else ""
    return f"Wrote {scores} to {format_count(summary['rows'], 'row')}{files} of {table}{finished}"


def _describe_restore(summary: Summary) -> list[str]:
    table, columns, sentences = summary["table"], ", ".join(summary["columns"]), []
    if columns:
        files = f", restoring {format_count(summary['files'], 'file')} byte for byte" if summary.get("files") else ""
        sentences.append(f"Removed {columns} from {table}{files}")
    if emptied := ", ".join(summary.get("emptied_columns", [])):
        sentences.append(
            f"Emptied {emptied} in {table}. Delta drops a column only with column mapping, which older readers cannot "
            "read. To accept that, set the table's property delta.columnMapping.mode to name, and run restore again."
        )
    if foreign_file_count := summary.get("files_of_other_writers"):
        sentences.append(
            f"Left unchanged: {format_count(foreign_file_count, 'file')} "
            "that another writer made with a result's column in place"
        )
    return sentences or [f"Nothing to do: {table} contains no column that was added in place"]


def _format_columns(summary: Summary) -> str:
    error_column = summary.get("reconstruction_error_column")
    first, *others = (name for name in summary["columns"] if name != error_column)
    scores = f"columns {first} to {others[-1]}" if others else f"column {first}"
    return f"{scores} and column {error_column}" if error_column else scores

import pytest

from fairpca_spark.storage.paths.local import LocalPath
from fairpca_spark.tables.catalog.lineage import may_contain_data_files


@pytest.mark.parametrize(
    ("destination", "files", "expected"),
    [
        ("absent", {}, False),
        ("fit.json", {"fit.json": b"{}"}, False),
        ("model", {"model/metadata/generation=3": b"{}"}, False),
        ("imported.json", {"imported.json": b"PAR1"}, True),
        ("model", {"model/metadata/generation=3": b"{}", "model/part.parquet": b"PAR1"}, True),
        ("output", {"output/_data/part.parquet": b"PAR1"}, True),
    ],
)
def test_only_models_summaries_and_reports_skip_the_file_list(tmp_path, destination, files, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert may_contain_data_files(LocalPath(str(tmp_path / destination))) == expected

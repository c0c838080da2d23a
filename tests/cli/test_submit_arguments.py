import pytest

from fairpca_spark import InputError
from fairpca_spark.cli.process_state import prepare_embedded_spark

MASTER, SHUFFLE, HEAP, UI = "spark.master", "spark.sql.shuffle.partitions", "spark.driver.memory", "spark.ui.enabled"


@pytest.mark.parametrize(
    ("arguments", "expected_omitted"),
    [
        ("--conf spark.memory.fraction=0.8", set()),
        ("--executor-memory 2g", set()),
        ("--jars /opt/master-lib.jar", set()),
        ("--conf spark.driver.memoryOverhead=1g", set()),
        ("--name 'a --master of spark.ui.enabled'", set()),
        ("--driver-memory 8g", {HEAP}),
        ("--driver-memory=8g", {HEAP}),
        ("--conf 'spark.driver.memory=8g' -c spark.ui.enabled=true", {HEAP, UI}),
        ("--master 'local[1]'", {MASTER, SHUFFLE}),
        ("--conf=spark.master=local[1]", {MASTER, SHUFFLE}),
        ("--conf spark.sql.shuffle.partitions=7", {SHUFFLE}),
    ],
)
def test_default_is_omitted_only_if_submit_arguments_set_it(monkeypatch, arguments, expected_omitted):
    monkeypatch.delenv("PYSPARK_SUBMIT_ARGS", raising=False)
    defaults = prepare_embedded_spark(verbose=True)
    assert (defaults[HEAP], defaults[MASTER]) == ("4g", "local[*]")
    monkeypatch.setenv("PYSPARK_SUBMIT_ARGS", f"{arguments} pyspark-shell")
    assert prepare_embedded_spark(verbose=True) == {key: defaults[key] for key in defaults.keys() - expected_omitted}


def test_unclosed_quote_is_rejected(monkeypatch):
    monkeypatch.setenv("PYSPARK_SUBMIT_ARGS", "--name 'nightly pyspark-shell")
    with pytest.raises(InputError, match=r"PYSPARK_SUBMIT_ARGS.*No closing quotation"):
        prepare_embedded_spark(verbose=True)

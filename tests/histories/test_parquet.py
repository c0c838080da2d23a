from functools import partial

import pytest

from tests.histories.machine import run_histories
from tests.histories.parquet_directory import ParquetDirectory


@pytest.mark.timeout(0)  # FAIRPCA_HISTORIES may ask for hundreds.
def test_random_histories_match_the_reference_model(spark, models, tmp_path):
    run_histories(partial(ParquetDirectory, spark, tmp_path), models, tmp_path, default_count=8)

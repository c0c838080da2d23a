from functools import partial

import pytest

from tests.histories.machine import run_histories
from tests.histories.transactional_table import TransactionalTable

pytestmark = pytest.mark.integration


@pytest.mark.timeout(0)  # FAIRPCA_HISTORIES may ask for hundreds.
@pytest.mark.parametrize("table_format", ["delta", "iceberg"])
def test_random_histories_keep_the_table_correct(spark, models, tmp_path, table_format):
    run_histories(partial(TransactionalTable, spark, table_format), models, tmp_path, default_count=2)

import pytest

from tests.in_place_tables import write_days


@pytest.fixture
def table(tmp_path):
    """Ids 10 to 39, in three partitions."""
    return write_days(tmp_path / "table")

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from fairpca_spark.spark.aggregation.partial_rows import decode_rows, encode_rows

ROWS = st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["a", "é"]), st.binary(max_size=40)), min_size=1)


@given(ROWS, st.none() | st.integers(1, 50), st.integers(1, 9), st.sampled_from([pa.binary(), pa.large_binary()]))
def test_rows_round_trip_for_any_chunk_and_batch_size(rows, chunk_bytes, batch_rows, payload_type):
    table = pa.Table.from_batches(list(encode_rows(rows, chunk_bytes)))
    if chunk_bytes:
        assert max(map(len, table["payload"].to_pylist())) <= chunk_bytes
    else:
        assert len(table) == len(rows)
    table = table.set_column(3, "payload", table["payload"].cast(payload_type))
    assert list(decode_rows(table.to_batches(batch_rows))) == rows

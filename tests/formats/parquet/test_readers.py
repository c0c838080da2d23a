"""Files from three writers read the same after an append, in four readers."""

import datetime as dt
import functools
from decimal import Decimal

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
import pytest
from polars.testing import assert_frame_equal
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from fairpca_spark.spark.conf import override_sql_conf
from tests.formats.parquet.append_helpers import (
    WIDTH,
    append_scores,
    build_scores,
    compute_score,
    encode_parquet,
    read_metadata,
)

ROW_COUNT = 60
LARGE_ROW_COUNT = 6_000
IS_SPARK_3 = pyspark.__version__.startswith("3.")
OUTPUT_TYPES = ["array", "columns", "vector"]
SPARK_ROW_GROUPS = {"parquet.block.size": 4096, "parquet.page.size.row.check.max": 100}
SPARK_PAGES = {"parquet.page.row.count.limit": 100}
FIRST_AND_LAST_TIMES = [dt.datetime(1500, 3, 1, 1, 2, 3), dt.datetime(9999, 12, 31, 23, 59, 59, 999999)]


def build_labelled_frame(spark, rows):
    return spark.range(rows, numPartitions=1).selectExpr("id", "concat('row ', id) as label")


def build_nested_frame(spark):
    return spark.range(ROW_COUNT, numPartitions=1).selectExpr(
        "id",
        "if(id % 5 = 0, null, array(named_struct('a', id, 'b', array(string(id), null)))) as nested",
        "map(string(id), array(id, null)) as lookup",
        "cast(id / 8 as decimal(7, 3)) as small",
        "cast(id * 1e25 as decimal(38, 4)) as large",
    )


def build_timestamp_frame(spark):
    first, last = (f"timestamp'{time}Z'" for time in FIRST_AND_LAST_TIMES)
    return spark.range(ROW_COUNT, numPartitions=1).selectExpr("id", f"if(id % 2 = 0, {first}, {last}) as time")


def build_variant_frame(spark):
    if IS_SPARK_3:
        pytest.skip("VARIANT came with Spark 4")
    return build_labelled_frame(spark, ROW_COUNT).selectExpr(
        "id", "parse_json(to_json(struct(id, array(label) as labels))) as document"
    )


def build_field_id_frame(spark):
    columns = [F.col(name).alias(name, metadata={"parquet.field.id": 7 + i}) for i, name in enumerate(["id", "label"])]
    return build_labelled_frame(spark, ROW_COUNT).select(columns)


def create_spark_writer(frame, options=None, conf=None):
    def write(spark, directory):
        with override_sql_conf(spark, conf or {}):
            frame(spark).write.options(**options or {}).parquet(str(directory / "spark"))
        (part,) = (directory / "spark").glob("*.parquet")
        return part.read_bytes()

    return write


def build_labelled_table(rows):
    return pa.table({"id": pa.array(range(rows), pa.int64()), "label": pa.array(map(str, range(rows)), pa.string())})


def build_nested_table():
    rows = range(ROW_COUNT)
    return pa.table(
        {
            "id": rows,
            "nested": [[{"a": row, "b": [str(row), None]}] if row % 5 else None for row in rows],
            "lookup": pa.array([[(str(row), row)] for row in rows], pa.map_(pa.string(), pa.int64())),
            "large": pa.array([Decimal(row).scaleb(25) for row in rows], pa.decimal128(38, 4)),
            # Only the stored Arrow schema tells these from a string, a list and a time in UTC.
            "category": pa.array([str(row % 3) for row in rows]).dictionary_encode(),
            "pair": pa.array([[row, -row] for row in rows], pa.list_(pa.float32(), 2)),
            "zoned": pa.array(rows, pa.timestamp("ms", "Asia/Tokyo")),
        }
    )


def create_pyarrow_writer(table, **options):
    return lambda spark, directory: encode_parquet(table, **options)


def create_duckdb_writer(columns, rows, *options):
    def write(spark, directory):
        query = f"select range as id, {columns} from range({rows})"
        with duckdb.connect() as database:
            database.execute(f"copy ({query}) to '{directory / 'duckdb'}' ({', '.join(['format parquet', *options])})")
        return (directory / "duckdb").read_bytes()

    return write


WRITERS = {
    "spark nested": create_spark_writer(build_nested_frame),
    "spark legacy nested": create_spark_writer(
        build_nested_frame, conf={"spark.sql.parquet.writeLegacyFormat": "true"}
    ),
    "spark int96": create_spark_writer(
        build_timestamp_frame, conf={"spark.sql.parquet.int96RebaseModeInWrite": "LEGACY"}
    ),
    "spark vectors": create_spark_writer(
        lambda spark: build_labelled_frame(spark, ROW_COUNT).withColumn("v", array_to_vector(F.array("id")))
    ),
    "spark variant": create_spark_writer(build_variant_frame),
    "spark no rows": create_spark_writer(lambda spark: build_labelled_frame(spark, 0)),
    "spark row groups": create_spark_writer(
        lambda spark: build_labelled_frame(spark, LARGE_ROW_COUNT), SPARK_ROW_GROUPS
    ),
    "spark pages": create_spark_writer(lambda spark: build_labelled_frame(spark, LARGE_ROW_COUNT), SPARK_PAGES),
    "spark bloom filter": create_spark_writer(
        lambda spark: build_labelled_frame(spark, ROW_COUNT),
        {"parquet.bloom.filter.enabled": "true", "parquet.enable.dictionary": False},
    ),
    "spark field ids": create_spark_writer(build_field_id_frame),
    "pyarrow nested": create_pyarrow_writer(build_nested_table(), data_page_version="2.0", compression="zstd"),
    "pyarrow int96": create_pyarrow_writer(
        pa.table({"id": [0, 1], "time": FIRST_AND_LAST_TIMES}), use_deprecated_int96_timestamps=True, store_schema=False
    ),
    "pyarrow no rows": create_pyarrow_writer(build_labelled_table(0)),
    "pyarrow row groups": create_pyarrow_writer(build_labelled_table(LARGE_ROW_COUNT), row_group_size=250),
    "pyarrow pages": create_pyarrow_writer(
        build_labelled_table(LARGE_ROW_COUNT),
        write_page_index=True,
        use_dictionary=False,
        data_page_size=512,
        write_batch_size=100,
    ),
    "duckdb nested": create_duckdb_writer(
        "[{'a': id, 'b': [id::text, null]}] as nested, map {id::text: id} as lookup, (id / 8)::decimal(30, 3) as large",
        ROW_COUNT,
    ),
    "duckdb no rows": create_duckdb_writer("id::text as label", 0),
    "duckdb row groups": create_duckdb_writer("id::text as label", 3 * LARGE_ROW_COUNT, "row_group_size 2048"),
    "duckdb bloom filter": create_duckdb_writer("'row ' || (id % 3 * 2) as label", ROW_COUNT),
    "duckdb field ids": create_duckdb_writer("id::text as label", ROW_COUNT, "field_ids {id: 7, label: 8}"),
}


@pytest.fixture(scope="module")
def get_file(spark, tmp_path_factory):
    """A function that returns the path of a `writer`'s file, with scores appended if `output_type` is given."""

    @functools.cache
    def create_file(writer, output_type):
        directory = tmp_path_factory.mktemp("readers")
        data = (
            append_scores(create_file(writer, None).read_bytes(), output_type=output_type)
            if output_type
            else WRITERS[writer](spark, directory)
        )
        (directory / "file.parquet").write_bytes(data)
        return directory / "file.parquet"

    return lambda writer, output_type=None: create_file(writer, output_type)


def build_expected_scores(path, output_type):
    return build_scores(range(pq.read_metadata(path).num_rows), output_type)


def read_in_spark(spark, get_file, writer, output_type=None):
    if IS_SPARK_3 and writer in ("duckdb nested", "duckdb bloom filter"):
        pytest.skip("Spark 3.5 rejects the padding of DuckDB's bit-packed runs, even in the file as written")
    return spark.read.option("int96RebaseMode", "CORRECTED").parquet(str(get_file(writer, output_type)))


def get_spark_score(row, output_type):
    if output_type == "columns":
        values = [row[f"fair_{column}"] for column in range(WIDTH)]
        return None if values == [None] * WIDTH else values
    return row.fair.toArray().tolist() if output_type == "vector" and row.fair is not None else row.fair


def run_duckdb_query(sql, path):
    with duckdb.connect() as database:
        return database.execute(sql, [str(path)]).fetchall()


@pytest.mark.parametrize("writer", WRITERS)
def test_spark_reads_original_and_appended_columns(spark, get_file, writer):
    before = read_in_spark(spark, get_file, writer)
    as_text = F.to_json(F.struct(before.columns), {"timestampFormat": "yyyy-MM-dd HH:mm:ss.SSSSSS"}).alias("old")
    old_rows = before.select(as_text).collect()
    for output_type in OUTPUT_TYPES:
        after = read_in_spark(spark, get_file, writer, output_type)
        new_columns = build_scores([], output_type).column_names
        assert after.schema.fields[: len(before.columns)] == before.schema.fields
        assert after.columns == before.columns + new_columns
        rows = after.select(as_text, *new_columns).collect()
        assert [row.old for row in rows] == [row.old for row in old_rows]
        if output_type == "vector" and not writer.startswith("spark"):
            # Only Spark's own copy of the schema can name a Vector, and other writers store none.
            assert [row.fair and row.fair["values"] for row in rows] == list(map(compute_score, range(len(rows))))
        else:
            assert [get_spark_score(row, output_type) for row in rows] == list(map(compute_score, range(len(rows))))


@pytest.mark.parametrize("output_type", OUTPUT_TYPES)
@pytest.mark.parametrize("writer", WRITERS)
def test_pyarrow_reads_original_and_appended_columns(get_file, writer, output_type):
    before, after = (
        pq.read_table(get_file(writer, *new), coerce_int96_timestamp_unit="us") for new in ([], [output_type])
    )
    new = build_expected_scores(get_file(writer), output_type)
    assert after.column_names == before.column_names + new.column_names
    assert after.select(before.column_names) == before
    assert [after.field(name).metadata for name in before.column_names] == [field.metadata for field in before.schema]
    assert after.select(new.column_names) == new


@pytest.mark.parametrize("output_type", OUTPUT_TYPES)
@pytest.mark.parametrize("writer", WRITERS)
def test_duckdb_reads_original_and_appended_columns(get_file, writer, output_type):
    before, after = get_file(writer), get_file(writer, output_type)
    new = build_expected_scores(before, output_type)
    old_columns = f"* exclude ({', '.join(new.column_names)})"
    for select in ("describe select {} from read_parquet(?)", "select columns({})::text from read_parquet(?)"):
        assert run_duckdb_query(select.format(old_columns), after) == run_duckdb_query(select.format("*"), before)
    actual = run_duckdb_query(f"select {', '.join(new.column_names)} from read_parquet(?)", after)
    assert actual == [tuple(row.values()) for row in new.to_pylist()]


@pytest.mark.parametrize("output_type", OUTPUT_TYPES)
@pytest.mark.parametrize("writer", [name for name in WRITERS if name != "spark variant"])  # Polars has no VARIANT.
def test_polars_reads_original_and_appended_columns(get_file, writer, output_type):
    before, after = pl.read_parquet(get_file(writer)), pl.read_parquet(get_file(writer, output_type))
    new = build_expected_scores(get_file(writer), output_type)
    assert_frame_equal(after.drop(new.column_names), before, check_exact=True)
    assert after.select(new.column_names).to_dicts() == new.to_pylist()


@pytest.mark.parametrize("writer", ["spark int96", "pyarrow int96"])
def test_int96_keeps_years_outside_the_nanosecond_range(spark, get_file, writer):
    assert pq.read_metadata(get_file(writer, "array")).schema.column(1).physical_type == "INT96"
    with override_sql_conf(spark, {"spark.sql.session.timeZone": "UTC"}):
        times = read_in_spark(spark, get_file, writer, "array").selectExpr("string(time)").take(2)
    assert [time for (time,) in times] == list(map(str, FIRST_AND_LAST_TIMES))


def test_spark_reads_a_vector_with_its_metadata(spark, get_file):
    frame = spark.read.parquet(str(get_file("spark vectors", "vector")))
    assert frame.schema["fair"].dataType == frame.schema["v"].dataType == VectorUDT()
    assert frame.schema["fair"].metadata == {"model_id": "m1"}
    assert frame.first().fair == Vectors.dense(compute_score(0))


@pytest.mark.parametrize("writer", ["spark row groups", "pyarrow row groups", "duckdb row groups"])
def test_splits_planned_before_or_after_the_commit_contain_each_row_once(spark, get_file, tmp_path, writer):
    original = get_file(writer).read_bytes()
    rows = range(read_metadata(original).num_rows)
    assert read_metadata(original).num_row_groups >= 8
    path, staged = tmp_path / "file.parquet", tmp_path / ".staged"
    path.write_bytes(original)

    with override_sql_conf(spark, {"spark.sql.files.maxPartitionBytes": str(len(original) // 7)}):
        opened_before = spark.read.parquet(str(tmp_path))
        staged.write_bytes(get_file(writer, "array").read_bytes())
        staged.replace(path)
        old = opened_before.select("id", F.spark_partition_id().alias("task")).collect()
        new = spark.read.parquet(str(tmp_path)).select("id", "fair", F.spark_partition_id().alias("task")).collect()

    assert sorted(row.id for row in old) == list(rows)
    assert sorted((row.id, row.fair) for row in new) == [(row, compute_score(row)) for row in rows]
    assert len({row.task for row in old}) > 4
    assert len({row.task for row in new}) > 4


def count_scanned_rows(frame):
    scan = frame._jdf.queryExecution().executedPlan().collectLeaves().head()
    return scan.metrics().apply("numOutputRows").value()


@pytest.mark.parametrize("vectorized", ["true", "false"])
@pytest.mark.parametrize("output_type", OUTPUT_TYPES)
@pytest.mark.parametrize("writer", ["spark pages", "pyarrow pages"])
def test_spark_still_skips_pages_while_it_reads_the_new_column(spark, get_file, writer, output_type, vectorized):
    path = get_file(writer, output_type)
    assert pq.read_metadata(path).num_row_groups == 1
    expected_ids = [*range(150, 160), *range(5_855, 5_865)]
    new_type = {"array": "fair array<double>", "columns": "fair_0 double, fair_1 double, fair_2 double"}.get(
        output_type
    )
    schema = f"id long, {new_type or 'fair struct<values: array<double>>'}"
    with override_sql_conf(spark, {"spark.sql.parquet.enableVectorizedReader": vectorized}):
        frame = spark.read.schema(schema).parquet(str(path)).where("id between 150 and 159 or id between 5855 and 5864")
        rows = frame.collect()
    actual = [
        row.fair and row.fair["values"] if output_type == "vector" else get_spark_score(row, output_type)
        for row in rows
    ]
    assert [row.id for row in rows] == expected_ids
    assert actual == list(map(compute_score, expected_ids))
    assert count_scanned_rows(frame) < LARGE_ROW_COUNT / 10


@pytest.mark.parametrize("writer", ["spark pages", "pyarrow pages", "spark row groups", "duckdb row groups"])
def test_filter_pushdown_keeps_scores_aligned_in_other_readers(get_file, writer):
    path = get_file(writer, "array")
    expected = [(row, compute_score(row)) for row in range(5_855, 5_865)]
    table = pq.read_table(path, columns=["id", "fair"], filters=[("id", ">=", 5_855), ("id", "<", 5_865)])
    assert [(row["id"], row["fair"]) for row in table.to_pylist()] == expected
    assert run_duckdb_query("select id, fair from read_parquet(?) where id between 5855 and 5864", path) == expected
    polars_rows = pl.scan_parquet(path).filter(pl.col("id").is_between(5_855, 5_864)).select("id", "fair").collect()
    assert polars_rows.rows() == expected


@pytest.mark.parametrize("writer", ["spark bloom filter", "duckdb bloom filter"])
def test_bloom_filters_remain_valid(spark, get_file, writer):
    path = get_file(writer, "array")
    absent, present = "row 3 ", "row 2"  # Both lie between the least and the greatest label.
    for label, excluded in ((absent, True), (present, False)):
        probe = f"select bloom_filter_excludes from parquet_bloom_probe(?, 'label', '{label}')"
        assert run_duckdb_query(probe, path) == [(excluded,)]
    row = read_in_spark(spark, get_file, writer, "array").where(F.col("label") == present).first()
    assert row.fair == compute_score(row.id)


@pytest.mark.parametrize("writer", ["spark field ids", "duckdb field ids"])
def test_spark_still_finds_renamed_columns_by_field_id(spark, get_file, writer):
    fields = [("key", "long", {"parquet.field.id": 7}), ("fair_1", "double", {})]
    schema = {
        "fields": [
            {"name": name, "type": data_type, "nullable": True, "metadata": ids} for name, data_type, ids in fields
        ]
    }
    with override_sql_conf(spark, {"spark.sql.parquet.fieldId.read.enabled": "true"}):
        reader = spark.read.schema(StructType.fromJson(schema))
        rows = reader.parquet(str(get_file(writer, "columns"))).collect()
    assert list(map(tuple, rows)) == [(row, compute_score(row) and compute_score(row)[1]) for row in range(ROW_COUNT)]

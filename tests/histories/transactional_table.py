"""The operations of other writers on a Delta or Iceberg table."""

import json
import re
import shutil
import uuid
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import SparkSession

from tests.histories.machine import OLD_COLUMNS

SCHEMA = "id long, a double, b double, note string, day int"
MERGE_ON_READ = {f"write.{command}.mode": "merge-on-read" for command in ("update", "delete", "merge")}
PROPERTY_VARIANTS = {
    "delta": [{}, {"delta.enableDeletionVectors": "true"}, {"delta.columnMapping.mode": "name"}],
    "iceberg": [{}, MERGE_ON_READ, MERGE_ON_READ | {"format-version": "3"}],
}


class TransactionalTable:
    writes_single_rows = True

    def __init__(self, spark, table_format, files, variant):
        self.spark, self.is_delta, name = spark, table_format == "delta", f"history_{uuid.uuid4().hex[:8]}"
        self.name = name if self.is_delta else f"ice.db.{name}"
        self.input = f"table:{self.name}"
        key, prefix = ("spark.sql.warehouse.dir", "") if self.is_delta else ("spark.sql.catalog.ice.warehouse", "db/")
        self.directory = Path(spark.conf.get(key).removeprefix("file:"), prefix + name)
        rows = self.create_frame(pd.concat(files)).repartitionByRange(3, "id")
        writer = rows.writeTo(self.name).using(table_format).partitionedBy("day")
        for key, value in PROPERTY_VARIANTS[table_format][variant].items():
            writer = writer.tableProperty(key, value)
        writer.options(**{"distribution-mode": "none", "fanout-enabled": "true"} if not self.is_delta else {}).create()

    def create_frame(self, rows):
        return self.spark.createDataFrame(rows[OLD_COLUMNS].astype({"day": "int32"}), SCHEMA)

    def has_score_column(self):
        return "fair_pca" in self.spark.table(self.name).columns

    def read_rows(self):
        score = "fair_pca[0]" if self.has_score_column() else "double(NULL)"
        rows = self.spark.table(self.name).selectExpr(*OLD_COLUMNS, f"{score} AS score").toArrow().to_pandas()
        return rows.astype({"score": np.float64})

    def get_version(self):
        if self.is_delta:
            return max(int(file.stem) for file in self.directory.glob("_delta_log/*[0-9].json") if file.stem.isdigit())
        return int((self.directory / "metadata/version-hint.text").read_text())

    def create_checkpoint(self):
        if self.is_delta:
            return self.get_version()
        metadata = json.loads((self.directory / f"metadata/v{self.get_version()}.metadata.json").read_text())
        return metadata["current-snapshot-id"]

    def roll_back_to(self, checkpoint):
        if self.is_delta:
            self.spark.sql(f"RESTORE TABLE {self.name} TO VERSION AS OF {checkpoint}")
        else:
            self.spark.sql(f"CALL ice.system.set_current_snapshot('{self.name}', {checkpoint}L)")

    def append_rows(self, rows, wrong_score):
        frame = self.create_frame(rows).coalesce(1)
        if self.has_score_column():
            # Delta cannot drop the column, and a job refuses to overwrite values that it did not put there.
            is_marked = "fairpca model" in self.spark.table(self.name).schema["fair_pca"].metadata["comment"]
            score = f"array({wrong_score}d)" if wrong_score and is_marked else "cast(NULL AS array<double>)"
            frame = frame.selectExpr("*", f"{score} AS fair_pca")
        frame.writeTo(self.name).append()

    def update_feature(self, day, modulus, value):
        self.spark.sql(f"UPDATE {self.name} SET a = double('{value}') WHERE day = {day} AND id % {modulus} = 0")

    def delete_rows(self, day, modulus):
        self.spark.sql(f"DELETE FROM {self.name} WHERE day = {day} AND id % {modulus} = 0")

    def compact_files(self, day, variant):
        if self.is_delta:
            self.spark.sql(f"OPTIMIZE {self.name} WHERE day = {day}")
        else:
            options = f"where => 'day = {day}', options => map('rewrite-all', 'true')"
            self.spark.sql(f"CALL ice.system.rewrite_data_files(table => '{self.name}', {options})")

    def assert_restored(self):
        assert not self.has_score_column() or self.read_rows()["score"].isna().all()

    def can_refuse(self, message, has_used_both_models):
        return has_used_both_models

    @contextmanager
    def interrupt_at_commit(self, commit_index):
        """Stop the job right after its statement number `commit_index` has committed."""
        run_sql, indices = SparkSession.sql, count(1)

        def run_then_interrupt(session, statement, *arguments, **options):
            result = run_sql(session, statement, *arguments, **options)
            if re.match("ALTER|UPDATE|MERGE", statement) and next(indices) == commit_index:
                raise KeyboardInterrupt
            return result

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(SparkSession, "sql", run_then_interrupt)
            yield

    def drop_table(self):
        self.spark.sql(f"DROP TABLE {self.name}")
        shutil.rmtree(self.directory, ignore_errors=True)

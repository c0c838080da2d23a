"""The operations of other writers on a directory of Parquet files."""

import shutil
import uuid
from contextlib import contextmanager
from itertools import count

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fairpca_spark.storage.filesystems.local import LocalTaskFileSystem
from tests.in_place_tables import get_file_identities
from tests.job_helpers import read_directory_bytes, write_parquet


class ParquetDirectory:
    writes_single_rows = False

    def __init__(self, spark, parent, files, variant):
        self.spark, self.input, self.variant = spark, parent / uuid.uuid4().hex[:8], variant
        self.has_foreign_scores = False
        self.original_contents = set()
        for rows in files:
            self.append_rows(rows, wrong_score=None)

    def list_files(self, day="*"):
        return sorted(self.input.glob(f"day={day}/*.parquet"))

    def write_file(self, path, table):
        write_parquet(path, table, row_group_size=100, compression="none" if self.variant else "snappy")
        self.original_contents.add(path.read_bytes())
        self.has_foreign_scores |= "fair_pca" in table.column_names

    def read_rows(self):
        frames = [
            pq.ParquetFile(file).read().to_pandas().assign(day=int(file.parent.name[4:])) for file in self.list_files()
        ]
        rows = pd.concat(frames, ignore_index=True)
        scores = rows.get("fair_pca", [None] * len(rows))
        return rows.assign(score=[score[0] if isinstance(score, np.ndarray) else np.nan for score in scores])

    def get_version(self):
        return get_file_identities(self.input)

    def create_checkpoint(self):
        return read_directory_bytes(self.input)

    def roll_back_to(self, checkpoint):
        shutil.rmtree(self.input)
        for name, content in checkpoint.items():
            (self.input / name).parent.mkdir(parents=True, exist_ok=True)
            (self.input / name).write_bytes(content)

    def append_rows(self, rows, wrong_score):
        path = self.input / f"day={rows['day'].iloc[0]}/{rows['id'].iloc[0]}.parquet"
        rows = rows.drop(columns="day").assign(**{"fair_pca": [[wrong_score]] * len(rows)} if wrong_score else {})
        self.write_file(path, pa.Table.from_pandas(rows, preserve_index=False))

    def rewrite_files(self, day, change_table):
        """pyarrow preserves the append metadata, and pandas drops it."""
        for file in self.list_files(day):
            table = pq.ParquetFile(file).read()
            if self.variant == 2:
                table = pa.Table.from_pandas(table.to_pandas(), preserve_index=False)
            self.write_file(file, change_table(table, table["id"].to_numpy()))

    def update_feature(self, day, modulus, value):
        def update_table(table, ids):
            values = np.where(ids % modulus == 0, value, table["a"].to_numpy())
            return table.set_column(table.column_names.index("a"), table.field("a"), pa.array(values))

        self.rewrite_files(day, update_table)

    def delete_rows(self, day, modulus):
        self.rewrite_files(day, lambda table, ids: table.filter(pa.array(ids % modulus != 0)))

    def compact_files(self, day, variant):
        files = self.list_files(day)
        compacted = files[0].with_name(f"compacted-{uuid.uuid4().hex[:8]}.parquet")
        # Spark cannot read the column of Arrow's null type that pandas makes of an empty one.
        if variant == 0 and not any(pa.null() in pq.read_schema(file).types for file in files):
            staged = self.input.with_suffix(".compacted")
            frame = self.spark.read.parquet(*map(str, files), mergeSchema=True)
            frame.coalesce(1).write.parquet(str(staged), mode="overwrite")
            next(staged.glob("*.parquet")).rename(compacted)
            self.original_contents.add(compacted.read_bytes())
            self.has_foreign_scores |= "fair_pca" in frame.columns
        else:
            tables = [pq.ParquetFile(file).read() for file in files]
            self.write_file(compacted, pa.concat_tables(tables, promote_options="permissive"))
        for file in files:
            file.unlink()

    def assert_restored(self):
        assert {file.read_bytes() for file in self.list_files()} <= self.original_contents

    def can_refuse(self, message, has_used_both_models):
        return self.has_foreign_scores if "has no model id" in message else has_used_both_models

    @contextmanager
    def interrupt_at_commit(self, commit_index):
        """Interrupt the job once it has committed 2 * `commit_index` files."""
        commit_file, indices = LocalTaskFileSystem.commit_file, count(1)

        def commit_or_interrupt(filesystem, staged):
            if next(indices) > 2 * commit_index:
                raise KeyboardInterrupt
            return commit_file(filesystem, staged)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(LocalTaskFileSystem, "commit_file", commit_or_interrupt)
            yield

    def drop_table(self):
        shutil.rmtree(self.input)

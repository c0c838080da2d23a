"""A Delta or Iceberg table, as another writer sees it."""

from pyspark.sql import functions as F

from tests.in_place_tables import build_frame


class LakeTable:
    def __init__(self, spark, format, name):
        self.spark, self.format = spark, format
        self.name = name if format == "delta" else f"ice.db.{name}"
        self.input = f"table:{self.name}"

    def create(self, frame=None, **properties):
        frame = build_frame(self.spark, 10, 20, "id div 10") if frame is None else frame
        writer = frame.writeTo(self.name).using(self.format).partitionedBy("day")
        for key, value in {"team": "risk", **properties}.items():
            writer = writer.tableProperty(key, value)
        writer.create()
        return self

    def append(self, frame):
        for field in self.rows.schema:
            if field.name not in frame.columns:
                frame = frame.withColumn(field.name, F.lit(None).cast(field.dataType))
        frame.writeTo(self.name).append()

    @property
    def rows(self):
        return self.spark.table(self.name)

    @property
    def files(self):
        return {
            row[0] for row in self.rows.select("_file" if self.format == "iceberg" else "_metadata.file_path").collect()
        }

    @property
    def commit_count(self):
        query = "DESCRIBE HISTORY {}" if self.format == "delta" else "SELECT * FROM {}.metadata_log_entries"
        return self.spark.sql(query.format(self.name)).count()

    @property
    def properties(self):
        properties = dict(self.spark.sql(f"SHOW TBLPROPERTIES {self.name}").collect())
        return {key: value for key, value in properties.items() if key != "current-snapshot-id"}

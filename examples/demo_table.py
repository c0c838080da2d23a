"""Generate the demo's table, in which a minority varies along different directions from the majority."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROW_COUNT, FEATURE_COUNT, FACTOR_COUNT = 100_000, 20, 4

rng = np.random.default_rng(0)
is_minority = rng.random(ROW_COUNT) < 0.15
rows = rng.normal(scale=0.5, size=(ROW_COUNT, FEATURE_COUNT))
for group_mask in (is_minority, ~is_minority):
    rows[group_mask] += rng.normal(size=(group_mask.sum(), FACTOR_COUNT)) @ rng.normal(
        size=(FACTOR_COUNT, FEATURE_COUNT)
    )

columns = {
    "id": np.arange(ROW_COUNT),
    "region": np.where(is_minority, "coast", "inland"),
    "day": rng.integers(1, 4, ROW_COUNT),
}
table = pa.table(columns | {f"x{index}": rows[:, index] for index in range(FEATURE_COUNT)})
pq.write_to_dataset(table, sys.argv[1], ["day"], existing_data_behavior="delete_matching")

"""Pack a directory of faces, one text file each, into the table that faces.toml reads."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="contains sex.txt, and img0.txt, img1.txt and so on")
    parser.add_argument("table", type=Path, help="the Parquet file to write")
    arguments = parser.parse_args()
    sex = np.loadtxt(arguments.directory / "sex.txt").astype(np.int32)
    faces = [np.loadtxt(arguments.directory / f"img{index}.txt", np.float32).ravel() for index in range(len(sex))]
    pixels = pd.DataFrame(np.array(faces)).add_prefix("p")
    pixels.assign(sex=sex).to_parquet(arguments.table, index=False)


if __name__ == "__main__":
    main()

"""The stored form of models and moments: lines of text, which Spark Connect can write and Spark ML can recognise.

Line 1 is a JSON header. Then come the float64 arrays that it lists, in base64, then the SHA-256 of all those lines.
"""

import base64
import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from fairpca_spark.core.errors import InputError, parse_stored_json
from fairpca_spark.core.features import Feature, Grouping
from fairpca_spark.core.model.fitted import FittedModel, bind_columns
from fairpca_spark.core.model.projection import Projection
from fairpca_spark.core.statistics.grouped_moments import GroupedMoments
from fairpca_spark.core.statistics.moments import Moments
from fairpca_spark.core.statistics.overlap import Provenance
from fairpca_spark.core.statistics.row_statistics import RowStatistics
from fairpca_spark.core.summary import Summary, UnknownGain

FORMAT_VERSION = 2
_VALUES_PER_LINE = 2**17
_MIN_STORED_FOLD_ROWS = 10
_UNMEASURED_KEYS = (
    *("release", "fitted_at", "source", "null_group_rows", "gain_generalizes", "dominant_features"),
    *("mean_score_distance", "pca_mean_score_distance", "reference_model_id", "reference_score_change"),
    *("weight_column", "min_group_rows", "min_explained_variance"),
)
_VERSION_2_BOOLEAN_KEYS = ("impute", "keep_null_group", "equalize_group_means", "nested", "whiten", "float32_products")


def encode_model(model: FittedModel) -> Iterator[bytes]:
    projection = model.projection
    header = {
        "class": "fairpca_spark.FairPCAModel",  # how PipelineModel.load finds its reader
        "labels": projection.labels,
        "weight_path": projection.weight_path,
        "summary": model.summary,
        "ml_params": model.ml_params,
        "ml_uid": model.ml_uid,
    }

    return _encode_lines("model", projection.features, projection.grouping, header, projection.arrays)


def decode_model(lines: Iterable[bytes], name: str) -> FittedModel:
    header, (basis, scale, means, *whitening) = _decode_lines("model", lines, name)
    projection = Projection(
        header["features"],
        header["grouping"],
        basis,
        scale,
        means,
        tuple(header["labels"]),
        next(iter(whitening), None),
        header["weight_path"],
    )
    if header["format_version"] == 1:
        model = FittedModel(projection, _upgrade_summary(header["summary"]), header["ml_params"], header["ml_uid"])
        return bind_columns(model, model.ml_params)  # That version stored renamed columns only in the Params.
    return FittedModel(projection, Summary(header["summary"]), header["ml_params"], header["ml_uid"])


def _upgrade_summary(stored: dict[str, Any]) -> Summary:
    """Add the keys that format version 1 lacks: null for what it did not measure, and off for later options."""
    groups = stored["groups"]
    # As in `GroupMetrics.find_worst_group`.
    scores = {
        "error": [group["pca_error"] for group in groups],
        "variance": [group["pca_error"] - group["error"] - group["variance"] for group in groups],
    }.get(stored["objective"], [group["pca_loss"] for group in groups])
    defaults = {
        **dict.fromkeys(_UNMEASURED_KEYS),
        **dict.fromkeys(_VERSION_2_BOOLEAN_KEYS, False),
        "categorical_features": [],
        "resolution": 0.0,
        "pca_worst_group": groups[int(np.argmax(scores))]["group"],
        "gain_unknown_reason": (UnknownGain.NOT_MEASURED if len(groups) > 1 else UnknownGain.NO_GAIN).value,
    }
    return Summary(
        defaults | stored,
        groups=[
            {"skipped_rows": None, "held_out_gain": None, "imputed_cells": 0, "total_weight": float(group["rows"])}
            | group
            for group in groups
        ],
    )


def encode_moments(moments: GroupedMoments) -> Iterator[bytes]:
    folds = {
        (label, fold): fold_moments
        for label in moments.labels
        for fold, fold_moments in _merge_small_folds(moments, label).items()
    }
    header = {
        "halves": [[label, fold, fold_moments.count] for (label, fold), fold_moments in folds.items()],
        "weights": [fold_moments.weight for fold_moments in folds.values()],
        "weight_path": moments.weight_path,
        **moments.row_statistics.to_json(),
        "provenance": moments.provenance and asdict(moments.provenance),
    }
    arrays = [array for fold_moments in folds.values() for array in (fold_moments.mean, fold_moments.triangle)]
    return _encode_lines("moments", moments.features, moments.grouping, header, arrays)


def _merge_small_folds(moments: GroupedMoments, label: str) -> dict[int, Moments]:
    """Return the folds of `label`, merged into two if one is so small that its moments could disclose its rows."""
    folds = moments.get_folds(label)
    if all(fold_moments.count >= _MIN_STORED_FOLD_ROWS for fold_moments in folds.values()):
        return folds
    return {
        fold: fold_moments
        for fold, fold_moments in enumerate(moments.merge_into_two_folds(label))
        if fold_moments.count
    }


def decode_moments(lines: Iterable[bytes], name: str) -> GroupedMoments:
    header, arrays = _decode_lines("moments", lines, name)
    weights = header.get("weights") or [count for _, _, count in header["halves"]]  # absent in format version 1
    folds = {
        (label, fold): Moments(count, mean, triangle, weight)
        for (label, fold, count), mean, triangle, weight in zip(
            header["halves"], arrays[::2], arrays[1::2], weights, strict=True
        )
    }
    provenance = Provenance(**header["provenance"]) if header.get("provenance") else None
    statistics = RowStatistics.from_json(header)
    return GroupedMoments(
        header["features"],
        header["grouping"],
        folds,
        statistics,
        "moments",
        provenance=provenance,
        weight_path=header["weight_path"],
    )


def get_signature(artifact_type: str) -> bytes:
    """Return the first bytes of a stored `artifact_type`, "model" or "moments", in every format version."""
    return json.dumps({"format": f"fairpca-{artifact_type}"}).encode()[:-1]


def _encode_lines(
    artifact_type: str,
    features: tuple[Feature, ...],
    grouping: Grouping,
    details: dict[str, Any],
    arrays: list[np.ndarray],
) -> Iterator[bytes]:
    def iter_content_lines() -> Iterator[bytes]:
        header = {
            "format": f"fairpca-{artifact_type}",
            "format_version": FORMAT_VERSION,
            "features": [feature.to_json() for feature in features],
            "grouping": grouping.to_json(),
            "shapes": [array.shape for array in arrays],
        }
        yield json.dumps(header | details).encode()
        for array in arrays:
            values = np.ascontiguousarray(array, "<f8").ravel()
            for start in range(0, len(values), _VALUES_PER_LINE):
                yield base64.b64encode(values[start : start + _VALUES_PER_LINE].data)

    digest = hashlib.sha256()
    for line in iter_content_lines():
        digest.update(line)
        yield line
    yield b"sha256:" + digest.hexdigest().encode()


def _decode_lines(
    artifact_type: str, stored_lines: Iterable[bytes], name: str
) -> tuple[dict[str, Any], list[np.ndarray]]:
    lines = (line.rstrip(b"\r\n") for line in stored_lines)
    header_line = next(lines, b"")
    if not get_signature(artifact_type).startswith(header_line[: len(get_signature(artifact_type))]):
        raise InputError(f"{name!r} contains no fairpca {artifact_type}.")
    with parse_stored_json(
        header_line, FORMAT_VERSION, repr(name), "It was truncated or modified. Restore it from a copy, or fit again."
    ) as header:
        digest, payload, line = hashlib.sha256(header_line), bytearray(), b""
        for line in lines:
            if line.startswith(b"sha256:"):
                break
            digest.update(line)
            payload += base64.b64decode(line)
        if line != b"sha256:" + digest.hexdigest().encode() or any(lines):
            raise ValueError("its checksum does not match")
        ends = np.cumsum([math.prod(shape) for shape in header["shapes"]], dtype=int)
        chunks = np.split(np.frombuffer(payload, "<f8"), ends)
        arrays = [chunk.reshape(shape) for chunk, shape in zip(chunks, header["shapes"], strict=False)]
        header["features"] = tuple(map(Feature.from_json, header["features"]))
        header["grouping"] = Grouping.from_json(header["grouping"])
        header["weight_path"] = tuple(header.get("weight_path") or ()) or None
    return header, arrays

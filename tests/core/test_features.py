from datetime import date
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairpca_spark.core.features import format_group_label

pairs = st.tuples(*[st.text("ab|\\", max_size=3)] * 2)


@pytest.mark.parametrize(
    ("values", "label"),
    [
        ([1, 1.0, Decimal("1.00"), np.int8(1), "1"], "1"),
        ([0.1, float(np.float32(0.1)), Decimal("0.10")], "0.1"),
        (["\u00e9", "e\u0301"], "\u00e9"),
        ([True, np.True_], "true"),
        ([date(2024, 1, 5)], "2024-01-05"),
        ([None, float("nan")], None),
    ],
)
def test_equal_values_of_any_type_have_same_label(values, label):
    assert {format_group_label([value]) for value in values} == {label}


def format_through_decimal(value):
    """Return the label that stored models and moments contain for a finite `value`."""
    if value == int(value):
        return str(int(value))
    if isinstance(value, float):
        value = Decimal(str(np.float32(value) if float(np.float32(value)) == value else value))
    return format(value, "f").rstrip("0")


def test_fraction_labels_match_stored_labels():
    generator = np.random.default_rng(0)
    scaled = generator.normal(size=5000) * 10.0 ** generator.integers(-45, 17, 5000)
    bit_patterns = generator.integers(2**62, size=5000).view(float)
    floats = np.r_[scaled, scaled.astype(np.float32), scaled.round(3), bit_patterns, 2.0 ** -np.arange(1075)].tolist()
    decimals = [Decimal(f"{value:.20f}") for value in scaled] + [Decimal(str(value)) for value in scaled]
    for value in floats + decimals:
        assert format_group_label([value]) == format_through_decimal(value)


@given(pairs, pairs)
def test_intersections_cannot_collide(first, second):
    assert (format_group_label(first) == format_group_label(second)) == (first == second)
    assert format_group_label(["a|b", "c"]) != format_group_label(["a", "b|c"])

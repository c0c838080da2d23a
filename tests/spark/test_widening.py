import pytest
from pyspark.sql import types as T

from fairpca_spark.spark.widening import can_cast_safely


def build_struct_type(*names):
    return T.StructType([T.StructField(name, T.LongType()) for name in names])


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        (T.DoubleType(), T.LongType()),
        (T.LongType(), T.IntegerType()),
        (T.DecimalType(12, 2), T.IntegerType()),
        (T.ArrayType(T.DoubleType()), T.ArrayType(T.FloatType())),
        (T.StringType(), T.DateType()),
        (T.StringType(), T.IntegerType()),
    ],
)
def test_only_the_widening_cast_is_safe(wide, narrow):
    assert (can_cast_safely(wide, narrow), can_cast_safely(narrow, wide)) == (True, False)


def test_struct_cast_is_safe_only_with_the_same_field_order():
    assert (
        can_cast_safely(build_struct_type("a", "b"), build_struct_type("A", "b")),
        can_cast_safely(build_struct_type("a", "b"), build_struct_type("b", "a")),
    ) == (True, False)

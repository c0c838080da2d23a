"""Widen a column whose type differs between files to one type, without losing values."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from fairpca_spark.spark.failures import SQL_ERROR_PREFIX
from fairpca_spark.spark.sql import get_column

MAX_DECIMAL_PRECISION = 38

_INTEGER_PRECISIONS: dict[type, int] = {T.ByteType: 3, T.ShortType: 5, T.IntegerType: 10, T.LongType: 19}


class TypeConflictError(Exception):
    """Two types have no common type."""


def find_common_type(first: T.DataType, second: T.DataType) -> T.DataType:
    """Return a type that represents the values of both. Struct fields are matched by case-insensitive name."""
    if first == second or isinstance(second, T.NullType):
        return first
    if isinstance(first, T.NullType):
        return second
    if isinstance(first, T.StructType) and isinstance(second, T.StructType):
        fields = {field.name.lower(): field for field in first}
        for field in second:
            existing = fields.get(field.name.lower(), field)
            data_type = find_common_type(existing.dataType, field.dataType)
            fields[field.name.lower()] = T.StructField(
                existing.name, data_type, True, field.metadata | existing.metadata
            )
        return T.StructType(list(fields.values()))
    if isinstance(first, T.ArrayType) and isinstance(second, T.ArrayType):
        return T.ArrayType(find_common_type(first.elementType, second.elementType))
    if isinstance(first, T.MapType) and isinstance(second, T.MapType):
        return T.MapType(
            find_common_type(first.keyType, second.keyType), find_common_type(first.valueType, second.valueType)
        )
    if numeric_type := _find_common_numeric_type(first, second):
        return numeric_type
    raise TypeConflictError(f"{first.simpleString()} in some files and {second.simpleString()} in others")


def can_cast_safely(target_type: T.DataType, source_type: T.DataType) -> bool:
    """Return whether the cast keeps every value. Spark casts a struct by position, so its fields must be the same."""
    if target_type.simpleString().lower() == source_type.simpleString().lower() or isinstance(source_type, T.NullType):
        return True
    if isinstance(target_type, T.ArrayType) and isinstance(source_type, T.ArrayType):
        return can_cast_safely(target_type.elementType, source_type.elementType)
    if target_type == T.StringType():  # Catalogs often declare a date or integer partition column as string.
        return isinstance(source_type, T.IntegralType | T.DateType)
    return _find_common_numeric_type(target_type, source_type) == target_type


def cast_to_schema(frame: DataFrame, schema: T.StructType) -> DataFrame:
    """Return `frame` with the column order, names and types of `schema`."""
    source_types = {field.name.lower(): field.dataType for field in frame.schema}
    return frame.select(*(_cast_column(source_types[field.name.lower()], field) for field in schema))


def _cast_column(source_type: T.DataType, field: T.StructField) -> Column:
    value = get_column(field.name)
    if isinstance(source_type, T.LongType | T.DecimalType) and field.dataType == T.DoubleType():
        message = (
            f"{SQL_ERROR_PREFIX}Column {field.name!r} must be cast to double, which cannot represent "
            "its values above 2**53 in magnitude exactly."
        )
        value = F.when(~value.between(-(2**53), 2**53), F.raise_error(message)).otherwise(value)
    # Spark would reject a cast that changes only nullability.
    is_same_type = source_type.simpleString() == field.dataType.simpleString()
    return (value if is_same_type else value.cast(field.dataType)).alias(field.name, metadata=field.metadata)


def _find_common_numeric_type(*data_types: T.DataType) -> T.DataType | None:
    if not all(isinstance(data_type, T.NumericType) for data_type in data_types):
        return None
    if any(isinstance(data_type, T.FloatType | T.DoubleType) for data_type in data_types):
        return T.DoubleType()
    if all(type(data_type) in _INTEGER_PRECISIONS for data_type in data_types):
        return max(data_types, key=lambda data_type: _INTEGER_PRECISIONS[type(data_type)])
    decimals = [
        data_type if isinstance(data_type, T.DecimalType) else T.DecimalType(_INTEGER_PRECISIONS[type(data_type)], 0)
        for data_type in data_types
    ]
    scale = max(data_type.scale for data_type in decimals)
    precision = scale + max(data_type.precision - data_type.scale for data_type in decimals)
    return T.DecimalType(precision, scale) if precision <= MAX_DECIMAL_PRECISION else None

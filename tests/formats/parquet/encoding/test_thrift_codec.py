"""The Thrift compact codec, against bytes that are built here from the protocol's specification."""

import random
from contextlib import suppress

import pyarrow as pa
import pytest

from fairpca_spark.formats.parquet.encoding.thrift_codec import decode_struct, encode_struct
from tests.formats.parquet.append_helpers import encode_parquet, split_footer

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT, UUID = range(1, 14)
FIXED_WIDTHS = {TRUE: 1, BYTE: 1, DOUBLE: 8, UUID: 16}
INTEGER_BITS = {I16: 16, I32: 32, I64: 64}
SCALAR_TYPES = [*FIXED_WIDTHS, *INTEGER_BITS, BINARY]
FOOTER = split_footer(encode_parquet(pa.table({"id": range(40), "tags": [["a"]] * 40}), row_group_size=2))[1]
FOOTER_SHAPE = {2: {}, 4: {1: {3: {}}}, 5: None}


def encode_varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + encode_varint(number // 128)


def encode_zigzag(number):
    return encode_varint((number << 1) ^ (number >> 63))


def choose_type(rng, depth):
    return rng.choice(SCALAR_TYPES + [LIST, SET, MAP, STRUCT] * (depth > 0))


def generate_value(rng, type_id, depth):
    if type_id in FIXED_WIDTHS:
        return rng.randbytes(FIXED_WIDTHS[type_id])
    if type_id in INTEGER_BITS:
        return encode_zigzag(rng.choice([1, -1]) * rng.getrandbits(rng.randrange(INTEGER_BITS[type_id])))
    if type_id == BINARY:
        length = rng.choice([0, 5, 200])
        return encode_varint(length) + rng.randbytes(length)
    if type_id == STRUCT:
        return generate_struct(rng, depth - 1)[0]
    count = rng.choice([0, 1, 14, 15, 16])
    element_types = [choose_type(rng, depth - 1) for _ in range(2 if type_id == MAP else 1)]
    if type_id == MAP:
        header = encode_varint(count) + (bytes([element_types[0] << 4 | element_types[1]]) if count else b"")
    else:
        header = bytes([min(count, 15) << 4 | element_types[0]]) + (encode_varint(count) if count >= 15 else b"")
    return header + b"".join(generate_value(rng, element_type, depth - 1) for element_type in element_types * count)


def generate_struct(rng, depth):
    """Return an encoded struct, and the type id of each field. Its field ids are in any order, and may be negative."""
    type_ids = {field_id: choose_type(rng, depth) for field_id in rng.sample(range(-5, 40), rng.randrange(8))}
    data, previous_id = b"", 0
    for field_id, type_id in type_ids.items():
        delta, previous_id = field_id - previous_id, field_id
        if type_id == TRUE:
            type_id = type_ids[field_id] = rng.choice([TRUE, FALSE])
        data += bytes([delta << 4 | type_id]) if 0 < delta < 16 else bytes([type_id]) + encode_zigzag(field_id)
        data += b"" if type_id in (TRUE, FALSE) else generate_value(rng, type_id, depth)
    return data + b"\0", type_ids


@pytest.mark.parametrize("seed", range(5))
def test_generated_structs_round_trip(seed):
    rng = random.Random(seed)
    for _ in range(40):
        data, type_ids = generate_struct(rng, depth=2)
        for shape in ({}, {field_id: {} for field_id, type_id in type_ids.items() if type_id == STRUCT}):
            struct = decode_struct(data + b"trailing bytes", shape)
            assert struct.type_ids == type_ids
            assert encode_struct(struct) == data


@pytest.mark.parametrize("shape", [{}, {4: None}, FOOTER_SHAPE])
def test_parquet_footer_round_trips_at_any_depth(shape):
    assert encode_struct(decode_struct(FOOTER, shape)) == FOOTER


def test_shape_selects_the_decoded_fields():
    assert isinstance(decode_struct(FOOTER, {})[4], bytes)
    assert [type(group) for group in decode_struct(FOOTER, {4: None})[4]] == [bytes] * 20
    footer = decode_struct(FOOTER, FOOTER_SHAPE)
    assert (footer[3], footer[2][1][4]) == (40, b"id")
    assert [group[3] for group in footer[4]] == [2] * 20


@pytest.mark.parametrize("number", [0, -1, 63, 64, -64, -65, 2**63 - 1, -(2**63)])
def test_integers_are_zigzag_varints(number):
    data = bytes([1 << 4 | I64]) + encode_zigzag(number) + b"\0"
    assert decode_struct(data, {}) == {1: number}
    assert encode_struct(decode_struct(data, {})) == data


def test_unknown_fields_are_preserved_when_another_field_changes():
    unknown = bytes([STRUCT]) + encode_zigzag(100) + generate_struct(random.Random(0), depth=2)[0]
    struct = decode_struct(b"\x16\x02" + unknown + b"\0", {})
    struct[1] = 2
    assert encode_struct(struct) == b"\x16\x04" + unknown + b"\0"


def test_set_field_inserts_in_order_of_id():
    struct = decode_struct(b"\x16\x02\x26\x06\x06\x01\x08\0", {})
    struct.set_field(2, BINARY, b"x")
    struct.set_field(1, I64, 5)
    assert list(decode_struct(encode_struct(struct), {}).items()) == [(1, 5), (2, b"x"), (3, 3), (-1, 4)]


def test_discard_fields_ignores_absent_ids():
    struct = decode_struct(b"\x16\x02\x26\x06\0", {})
    struct.discard_fields(1, 2)
    assert encode_struct(struct) == b"\x36\x06\0"


def test_every_truncation_raises_value_error():
    data = split_footer(encode_parquet(pa.table({"id": [1]})))[1]
    for length in range(len(data)):
        with pytest.raises(ValueError, match="not a Thrift struct"):
            decode_struct(data[:length], FOOTER_SHAPE)


@pytest.mark.parametrize(
    "data",
    [
        b"\x1e\0",
        b"\x18" + encode_varint(2**60) + b"\0",
        b"\x19\xfc" + encode_varint(2**60) + b"\0",
        b"\x1b" + encode_varint(2**60) + b"\x33\0",
        b"\x1c" * 100_000,
    ],
    ids=["unknown type", "string length", "list count", "map count", "nesting depth"],
)
def test_damaged_header_raises_value_error(data):
    with pytest.raises(ValueError, match="not a Thrift struct"):
        decode_struct(data, {})


def test_corrupted_byte_raises_nothing_but_value_error():
    rng = random.Random(0)
    for _ in range(200):
        data = bytearray(FOOTER)
        data[rng.randrange(len(data))] = rng.randrange(256)
        with suppress(ValueError):
            decode_struct(bytes(data), FOOTER_SHAPE)

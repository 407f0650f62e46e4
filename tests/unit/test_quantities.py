from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autoscaler_adapter.util.quantity import format_quantity, parse_quantity


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("4", 4),
        ("+4", 4),
        ("4.", 4),
        ("500m", Fraction(1, 2)),
        (".5", Fraction(1, 2)),
        ("100n", Fraction(1, 10_000_000)),
        ("1k", 1_000),
        ("16G", 16_000_000_000),
        ("16Gi", 17_179_869_184),
        ("1.5Mi", 1_572_864),
        ("1E", 10**18),
        ("1E3", 1_000),
        ("25e-1", Fraction(5, 2)),
    ],
)
def test_a_quantity_means_what_it_means_to_kubernetes(text, value):
    assert parse_quantity(text) == value


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Gi",
        "16GB",
        "16gi",
        "16 Gi",
        "1K",
        "-1",
        "1,5",
        "1_000",
        "1e3Gi",
        "nan",
        "\u0664",
        "4\n",
    ],
)
def test_other_text_is_refused_with_examples(text):
    with pytest.raises(ValueError, match=r"is not a quantity; .* 16Gi"):
        parse_quantity(text)


@pytest.mark.parametrize("text", ["8Ei", "1e99"])
def test_a_quantity_past_64_bits_is_refused(text):
    with pytest.raises(ValueError, match="too large"):
        parse_quantity(text)


@pytest.mark.parametrize(
    ("text", "in_bytes", "spelled"),
    [
        ("0.5", False, "500m"),
        ("4000m", False, "4"),
        ("1024", False, "1024"),
        ("16384Mi", True, "16Gi"),
        ("16000M", True, "16G"),
        ("1.5Gi", True, "1536Mi"),
        ("1.1Ki", True, "1127"),
        ("0Gi", True, "0"),
    ],
)
def test_a_quantity_is_spelled_with_the_smallest_whole_number(text, in_bytes, spelled):
    assert format_quantity(parse_quantity(text), in_bytes=in_bytes) == spelled


@given(st.integers(0, 2**63 - 1))
def test_spelled_bytes_read_back_exactly(count):
    assert parse_quantity(format_quantity(Fraction(count), in_bytes=True)) == count


@given(st.integers(0, 10**20))
def test_spelled_fractions_read_back_exactly(nanos):
    value = Fraction(nanos, 10**9)
    assert parse_quantity(format_quantity(value)) == value


@given(st.text("0123456789.+-eEkKMGimnu ") | st.text())
def test_any_text_is_a_quantity_in_range_or_a_value_error(text):
    try:
        value = parse_quantity(text)
    except ValueError:
        return
    assert 0 <= value < 2**63

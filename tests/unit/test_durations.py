import pytest
from hypothesis import given
from hypothesis import strategies as st

from autoscaler_adapter.util.duration import format_duration, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("0", 0),
        ("10s", 10),
        ("5m", 300),
        ("5ms", 0.005),
        ("1h30m", 5_400),
        ("1.5h", 5_400),
        (".5s", 0.5),
        ("2d", 172_800),
        ("1m0s", 60),
        ("250\N{MICRO SIGN}s", 0.00025),
    ],
)
def test_a_duration_is_read_as_go_reads_it_with_days_too(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "10", "s", "-1s", "1 s", "5M", "5min", "1w", "1h30", "1s\n"])
def test_other_text_is_refused_with_examples(text):
    with pytest.raises(ValueError, match=r"is not a duration; .* 30s"):
        parse_duration(text)


def test_a_duration_past_a_century_is_refused():
    with pytest.raises(ValueError, match="too long"):
        parse_duration("36501d")


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "0s"), (0.2, "200ms"), (90, "1m30s"), (90_000, "1d1h"), (-3, "0s")]
)
def test_seconds_are_spelled_without_empty_units(seconds, text):
    assert format_duration(seconds) == text


@given(st.integers(0, 10**12))
def test_a_spelled_duration_reads_back_exactly(milliseconds):
    assert parse_duration(format_duration(milliseconds / 1000)) == milliseconds / 1000


@given(st.text("0123456789.-dhmsun ") | st.text())
def test_any_text_is_a_duration_in_range_or_a_value_error(text):
    try:
        seconds = parse_duration(text)
    except ValueError:
        return
    assert 0 <= seconds <= 36_500 * 86_400

import math
from datetime import UTC, datetime, timedelta
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.tools import calculate, now, word_count
from treadle.tools._outcome import ToolError

# Without its limits, each refusal below would take hours or all of the memory.
pytestmark = pytest.mark.timeout(30)


@pytest.mark.parametrize(
    ("expression", "answer"),
    [
        ("(12 + 5) * 3", "51"),
        ("10 - 4 - 3", "3"),
        ("-2**2", "-4"),
        ("2**3**2", "512"),
        ("2**-2 * 8", "2"),
        ("-7 // 2", "-4"),
        ("10 % -3", "-2"),
        ("6 / 3", "2"),
        ("0**0", "1"),
        ("0.1 + 0.2", "0.3"),
        ("19.99 * 3", "59.97"),
        ("1 / 3 * 3", "1"),
        ("2 / 3", "0.666666666666667"),
        ("1 / 2**20", "0.00000095367431640625"),
        ("1e-30 * 2", "2e-30"),
        ("2**64 + 1", "18446744073709551617"),
        ("(10**30 + 1) / 2", "500000000000000000000000000000.5"),
        ("10**20 / 3", "33333333333333333333.333333"),
        ("sqrt((10**20 + 1)**2)", "100000000000000000001"),
        ("1.0001**10000", "2.71814592682522"),
        ("(-1)**(10**100 + 1)", "-1"),
        ("sqrt(2)**2", "2"),
        ("27**(1/3)", "3"),
        ("floor(log(1000, 10))", "3"),
        ("log10(10**1000)", "1000"),
        ("sin(pi)", "0"),
        ("cos(radians(60))", "0.5"),
        ("round(2.5) + round(-0.5)", "2"),
        ("round(2.675, 2)", "2.68"),
        ("comb(52, 5)", "2598960"),
        ("max(1,200)", "200"),
    ],
)
def test_calculate_gives_the_answer_that_a_person_would(expression, answer):
    assert calculate(expression) == answer


@pytest.mark.parametrize(
    ("expression", "answer"),
    [
        ("1 + 2^3 * 2", "17"),
        ("(25 + 15) x 3 − 10", "110"),
        ("3x4 × 2 ÷ 8", "3"),
        ("1,234,567.5 + 1_000", "1235567.5"),
        ("15% of 240", "36"),
        ("240 * 15%", "36"),
        ("5! + 007", "127"),
        ("  math.sqrt(16)\n+ SQRT(9)", "7"),
    ],
)
def test_calculate_reads_everyday_notation(expression, answer):
    assert calculate(expression) == answer


def test_calculate_takes_long_sums_and_long_numbers():
    assert calculate("+".join(["1"] * 4000)) == "4000"
    assert calculate("1000!") == str(math.factorial(1000))
    assert calculate("10**4999 - 1") == "9" * 4999


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("5/0", "Division by zero"),
        ("5 % 0", "Division by zero"),
        ("0**-1", "Division by zero"),
        ("tan(pi/2)", "Division by zero"),
        ("sqrt(-1)", "sqrt"),
        ("(-8)**0.5", "not a real number"),
        ("log(0)", "above zero"),
        ("2.5!", "whole numbers"),
        ("sqrt(1, 2)", "2 arguments"),
        ("exp(100) % 7", "last digit"),
        ("", "Expected a number"),
        ("(1 + 2", r"Expected '\)'"),
        ("1,5 + 2", "found ','"),
        ("200 + 10%", "Expected a number"),
        ("6 / 2(1 + 2)", "Expected an operator"),
        ("__import__('os').getcwd()", "Expected a number"),
        ("(1).real", "Expected an operator"),
        ("'a' * 10**9", "Expected a number"),
    ],
)
def test_calculate_says_why_it_has_no_answer(expression, cause):
    with pytest.raises(ToolError, match=cause):
        calculate(expression)


@pytest.mark.parametrize(
    "expression",
    [
        "9**9**9",
        "9**-9**9",
        "0.5**10**4000",
        "pow(9, 10**100)",
        "10**4000 * 10**4000",
        "1e999999999",
        "1e-999999999",
        "1e" + "9" * 5000,
        "9" * 6000,
        "exp(10**6)",
        "exp(600) * exp(600)",
        "factorial(10**9)",
        "(10**4000)!",
        "perm(10**1000, 4000)",
        "comb(10**9, 10**8)",
        "round(1, 10**9)",
        "(" * 2**20,
        "(" * 2000 + "1" + ")" * 2000,
        "-" * 5000 + "1",
        "1**" * 3000 + "1",
        "abs(" * 1000 + "1" + ")" * 1000,
    ],
    ids=lambda expression: expression[:24],
)
def test_calculate_refuses_what_is_too_large(expression):
    with pytest.raises(ToolError, match=r"too large|longer than|nested over"):
        calculate(expression)


PIECES = "0 1 9 .5 1e300 9999 pi + - * / // % ** ! ( ) , x of sqrt( log( round( comb( perm( asin( exp( ²"


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(PIECES.split()), max_size=9))
def test_calculate_gives_a_number_or_a_tool_error(pieces):
    try:
        answer = calculate(" ".join(pieces))
    except ToolError as error:
        assert str(error)
    else:
        assert calculate(f"({answer}) * 0") == "0"


@settings(derandomize=True, deadline=None)
@given(*[st.decimals(-(10**12), 10**12, places=4)] * 3)
def test_decimals_add_and_multiply_exactly(a, b, c):
    assert Fraction(calculate(f"{a} - {b} * {c}")) == Fraction(a) - Fraction(b) * Fraction(c)


@pytest.mark.parametrize(
    ("text", "count"),
    [("the quick brown fox jumps", 5), (" \n", 0), ("it's\ta well-known\u00a0café,\r\nno?", 5)],
)
def test_words_are_what_white_space_separates(text, count):
    assert word_count(text) == count


def test_now_is_the_present_with_its_offset_and_weekday():
    stamp, weekday = now().split()
    moment = datetime.fromisoformat(stamp)
    assert abs(moment - datetime.now(UTC)) < timedelta(minutes=1)
    assert weekday == f"({moment:%A})"


def test_now_takes_a_time_zone():
    assert "+05:30" in now("Asia/Kolkata")


@pytest.mark.parametrize("zone", ["Mars/Olympus", "Europe", "../UTC", "/UTC", "zone.tab", "a\0", "a" * 999])
def test_an_unknown_time_zone_is_an_error_that_shows_a_good_one(zone):
    with pytest.raises(ToolError, match="Asia/Tokyo"):
        now(zone)

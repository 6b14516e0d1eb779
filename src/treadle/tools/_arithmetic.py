"""Reads and works out arithmetic as people write it, in bounded time and memory.

A `Fraction` is exact, so 0.1 + 0.2 is 0.3. A `float` has been through a step with no exact result, such as
a logarithm, and is good for `_SHOWN_DIGITS`. Whatever can't be worked out raises `ValueError`.
"""

import decimal
import math
import operator
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

MAX_CHARS = 10_000
MAX_DEPTH = 100
MAX_DIGITS = 5_000

_SHOWN_DIGITS = 15
_TOO_LARGE = 10**MAX_DIGITS

Number = Fraction | float


def evaluate(expression: str) -> str:
    if len(expression) > MAX_CHARS:
        raise ValueError(f"The expression is longer than {MAX_CHARS:,} characters. Work it out in parts.")
    try:
        return _show(_Parser(expression).whole())
    except ZeroDivisionError:
        raise ValueError("Division by zero is undefined.") from None
    except ArithmeticError:
        raise ValueError(
            f"A number is too large or too small to work out. The limit is {MAX_DIGITS:,} digits, "
            "or 1e±300 where the result is not exact."
        ) from None


def _show(value: Number) -> str:
    if isinstance(value, float):
        return f"{value + 0.0:.{_SHOWN_DIGITS}g}"  # adding 0.0 turns -0.0 into 0.0
    whole_digits = Decimal(int(value)).adjusted() + 1
    digits = _decimal(value, whole_digits + 30)
    if digits != value:
        digits = _decimal(value, max(_SHOWN_DIGITS, whole_digits + 6))
    return f"{digits:f}" if digits.adjusted() > -20 else f"{digits:e}"


def _decimal(value: Fraction, digits: int) -> Decimal:
    return decimal.Context(digits).divide(value.numerator, value.denominator)


def _bounded(value: Number | int) -> Number:
    if isinstance(value, float):
        if not math.isfinite(value):
            raise OverflowError
        return value
    if max(abs(value.numerator), value.denominator) >= _TOO_LARGE:
        raise OverflowError
    return Fraction(value)


def _exact(value: Number) -> Fraction:
    """Drop a float's noise before a step that would magnify it: floor(log(1000, 10)) is 3."""
    if isinstance(value, Fraction):
        return value
    if abs(value) >= 10**_SHOWN_DIGITS:
        raise ValueError(f"An inexact number of over {_SHOWN_DIGITS} digits has no known last digit.")
    return Fraction(_show(value))


def _whole(value: Number) -> int:
    if (exact := _exact(value)).denominator != 1:
        raise ValueError("it takes whole numbers")
    return exact.numerator


def _power(base: Number, exponent: Number) -> Number:
    if base == 0:
        return _bounded(0 ** ((exponent > 0) - (exponent < 0)))
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        size = math.log10(max(abs(base.numerator), base.denominator))
        if abs(exponent) * Fraction(size) < MAX_DIGITS:
            return base**exponent.numerator
    if base < 0 and exponent % 1:
        raise ValueError("A negative number to a fractional power is not a real number.")
    traps: list[Any] = [decimal.Overflow, decimal.Subnormal, decimal.InvalidOperation]
    context = decimal.Context(60, Emin=-300, Emax=300, traps=traps)
    return float(context.power(_decimal(Fraction(base), 60), _decimal(Fraction(exponent), 60)))


def _sqrt(value: Number) -> Number:
    if isinstance(value, Fraction):
        root = Fraction(math.isqrt(value.numerator), math.isqrt(value.denominator))
        if root * root == value:
            return root
    return _power(value, 0.5)


def _log(value: Number, base: Number | None = None) -> float:
    if value <= 0:
        raise ValueError("it takes numbers above zero")
    natural = float(_decimal(Fraction(value), 60).ln(decimal.Context(20)))
    return natural if base is None else natural / _log(base)


def _round(value: Number, places: Number = Fraction(0)) -> Number:
    """Round as at school: halves go away from zero."""
    scale = _power(Fraction(10), Fraction(_whole(places)))
    rounded = math.floor(abs(_exact(value)) * scale + Fraction(1, 2)) / scale
    return rounded if value >= 0 else -rounded


def _falling(n: Number, k: Number) -> int:
    """n * (n - 1) * ..., with k factors."""
    top, count = _whole(n), _whole(k)
    if 0 < count <= top and count > MAX_DIGITS / max(math.log10(top / math.e), 1):
        raise OverflowError
    return math.perm(top, count)


def _choose(n: Number, k: Number) -> int:
    top, count = _whole(n), _whole(k)
    fewer = min(count, top - count)
    if fewer > 0 and fewer > MAX_DIGITS / math.log10(top // fewer):
        raise OverflowError
    return math.comb(top, count)


def _wave(function: Callable[[float], float], angle: Number) -> float:
    if not -1e6 <= angle <= 1e6:
        raise ValueError("it takes angles of up to a million radians")
    value = function(float(angle))
    return 0.0 if abs(value) < math.fabs(angle) * 1e-15 else value  # sin(pi) is 0, although pi is inexact


_CONSTANTS = {"pi": math.pi, "π": math.pi, "e": math.e}
_FUNCTIONS: dict[str, Callable[..., Number | int]] = {
    "abs": abs,
    "min": lambda *values: min(values),
    "max": lambda *values: max(values),
    "round": _round,
    "floor": lambda x: math.floor(_exact(x)),
    "ceil": lambda x: math.ceil(_exact(x)),
    "sqrt": _sqrt,
    "pow": _power,
    "exp": lambda x: _power(math.e, x),
    "ln": _log,
    "log": _log,
    "log2": lambda x: _log(x, 2.0),
    "log10": lambda x: _log(x, 10.0),
    "factorial": lambda n: _falling(n, n),
    "perm": _falling,
    "comb": _choose,
    "gcd": lambda *values: math.gcd(*map(_whole, values)),
    "lcm": lambda a, b: math.lcm(_whole(a), _whole(b)),
    "sin": lambda x: _wave(math.sin, x),
    "cos": lambda x: _wave(math.cos, x),
    "tan": lambda x: _wave(math.sin, x) / _wave(math.cos, x),
    "asin": math.asin,
    "acos": math.acos,
    "atan": math.atan,
    "radians": math.radians,
    "degrees": math.degrees,
}

# Each operator, with how tightly it binds.
_OPERATORS: dict[str, tuple[int, Callable[[Any, Any], Number | int]]] = {
    "+": (1, operator.add),
    "-": (1, operator.sub),
    "*": (2, operator.mul),
    "/": (2, operator.truediv),
    "//": (2, lambda a, b: _exact(a) // _exact(b)),
    "%": (2, lambda a, b: _exact(a) % _exact(b)),
    "**": (3, _power),
}
_SPELLINGS = {"^": "**", "×": "*", "·": "*", "x": "*", "of": "*", "÷": "/", "−": "-", "mod": "%"}
_NUMBER = re.compile(r"(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[-+]?\d+)?")
_TOKEN = re.compile(rf"{_NUMBER.pattern}|x(?![a-z])|(?:math\.)?[a-z]+\d*|\*\*|//|\S")
_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_CALL = re.compile(r"[a-z]{2}\d*\s*\(")


class _Parser:
    """Precedence climbing, which works out each part as it is read."""

    def __init__(self, expression: str) -> None:
        text = expression.lower()
        if not _CALL.search(text):  # in max(1,200) the comma could be either kind
            text = _GROUPED.sub(lambda number: number[0].replace(",", ""), text)
        tokens = [_SPELLINGS.get(token, token).removeprefix("math.") for token in _TOKEN.findall(text)]
        self._tokens = ["", "", *reversed(tokens)]  # a stack, on which "" is the end

    def whole(self) -> Number:
        value = self._expression(0)
        self._expect("")
        return value

    def _expression(self, depth: int, tighter_than: int = 0) -> Number:
        if depth > MAX_DEPTH:
            raise ValueError(f"The expression is nested over {MAX_DEPTH} deep. Work it out in parts.")
        value = self._operand(depth)
        while (symbol := self._tokens[-1]) in _OPERATORS and _OPERATORS[symbol][0] > tighter_than:
            binding, apply = _OPERATORS[self._tokens.pop()]
            right = self._expression(depth + 1, binding - 1 if symbol == "**" else binding)
            if symbol == "*" and self._tokens[-1] == "%" and self._tokens[-2] in ("", ")"):
                self._tokens.pop()
                right /= 100
            value = _bounded(apply(value, right))
        return value

    def _operand(self, depth: int) -> Number:
        token = self._tokens.pop()
        if token in ("+", "-"):
            value = self._expression(depth + 1, _OPERATORS["*"][0])  # -2**2 is -4
            return -value if token == "-" else value
        value = self._atom(token, depth)
        if self._take("!"):
            value = _call("factorial", [value])
        if self._tokens[-2:] == ["*", "%"]:  # only a factor can be a percentage: 200 + 10% has two meanings
            self._tokens.pop()
            value /= 100
        return value

    def _atom(self, token: str, depth: int) -> Number:
        if token == "(":
            value = self._expression(depth + 1)
            self._expect(")")
            return value
        if token in _FUNCTIONS:
            self._expect("(")
            arguments = [self._expression(depth + 1)]
            while self._take(","):
                arguments.append(self._expression(depth + 1))
            self._expect(")")
            return _call(token, arguments)
        if token in _CONSTANTS:
            return _CONSTANTS[token]
        if not _NUMBER.fullmatch(token):
            raise _unexpected(token, "a number")
        number = Decimal(token)
        if abs(number.adjusted()) > MAX_DIGITS:
            raise OverflowError
        return _bounded(Fraction(number))

    def _take(self, token: str) -> bool:
        if found := self._tokens[-1] == token:
            self._tokens.pop()
        return found

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise _unexpected(self._tokens[-1], repr(token) if token else "an operator")


def _call(name: str, arguments: list[Number]) -> Number:
    try:
        return _bounded(_FUNCTIONS[name](*arguments))
    except TypeError:
        raise ValueError(f"{name}() does not take {len(arguments)} arguments.") from None
    except ValueError as error:
        raise ValueError(f"{name}() can't be worked out for this input: {error}") from None


def _unexpected(token: str, wanted: str) -> ValueError:
    found = repr(token[:40]) if token else "the end"
    return ValueError(
        f"Expected {wanted}, but found {found}. Write plain arithmetic, such as (2 + 3.5) * 4, with "
        f"+ - * / // % ** and any of: pi, e, {', '.join(_FUNCTIONS)}."
    )

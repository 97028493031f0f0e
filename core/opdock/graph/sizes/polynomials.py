"""Integer polynomials in a canonical form, so that equal expressions of sizes compare equal."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache

Monomial = tuple[int, ...]
"""The numbers of the variables that are multiplied, in ascending order. With none, it is 1."""
Polynomial = tuple[tuple[Monomial, int], ...]
"""Each monomial with its coefficient, which is never 0, in ascending order."""

_remembered = lru_cache(maxsize=1024)
"""The layers of a model repeat the same arithmetic on the same few sizes."""


def of_integer(number: int) -> Polynomial:
    """Return the polynomial that is always this number."""
    return (((), number),) if number else ()


def of_variable(variable: int) -> Polynomial:
    """Return the polynomial that is this variable alone."""
    return (((variable,), 1),)


def as_integer(polynomial: Polynomial) -> int | None:
    """Return the value of a polynomial that has no variable, or else None."""
    if not polynomial:
        return 0
    monomial, coefficient = polynomial[-1]
    return None if monomial else coefficient


def split_off_constant(polynomial: Polynomial) -> tuple[Polynomial, int]:
    """Return the terms that have a variable, and the constant term."""
    return (polynomial[1:], polynomial[0][1]) if polynomial and not polynomial[0][0] else (polynomial, 0)


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: defaultdict[Monomial, int] = defaultdict(int)
    for monomial, coefficient in terms:
        sums[monomial] += coefficient
    return tuple(sorted(term for term in sums.items() if term[1]))


@_remembered
def add(a: Polynomial, b: Polynomial) -> Polynomial:
    """Return `a + b`."""
    return _collected((*a, *b))


@_remembered
def subtract(a: Polynomial, b: Polynomial) -> Polynomial:
    """Return `a - b`."""
    return _collected((*a, *((monomial, -coefficient) for monomial, coefficient in b)))


@_remembered
def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    """Return `a * b`."""
    return _collected((tuple(sorted(left + right)), m * n) for left, m in a for right, n in b)


@_remembered
def divide(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Return a quotient and a rest, such that `dividend == quotient * divisor + rest`.

    The quotient takes the terms that the divisor's leading term divides evenly.
    """
    leading, factor = max(divisor, key=lambda term: (len(term[0]), term[0]))
    quotient = []
    for monomial, coefficient in dividend:
        variables = list(monomial)
        for variable in leading:
            if variable not in variables:
                break
            variables.remove(variable)
        else:
            if not coefficient % factor:
                quotient.append((tuple(variables), coefficient // factor))
    whole = _collected(quotient)
    return whole, subtract(dividend, multiply(whole, divisor))


def primitive(polynomial: Polynomial) -> Polynomial:
    """Divide a polynomial by its coefficients' common factor, with the sign that makes the last positive."""
    common = math.gcd(*(coefficient for _, coefficient in polynomial))
    common = -common if polynomial[-1][1] < 0 else common
    return tuple((monomial, coefficient // common) for monomial, coefficient in polynomial)


def variables_of(polynomial: Polynomial) -> set[int]:
    """Return the numbers of the variables that occur in a polynomial."""
    return {variable for monomial, _ in polynomial for variable in monomial}


def substitute(polynomial: Polynomial, replacement: Callable[[int], Polynomial]) -> Polynomial:
    """Return the polynomial with each variable replaced by a polynomial."""
    terms: list[tuple[Monomial, int]] = []
    for monomial, coefficient in polynomial:
        product = of_integer(coefficient)
        for variable in monomial:
            product = multiply(product, replacement(variable))
        terms += product
    return _collected(terms)


def evaluate(polynomial: Polynomial, value_of: Callable[[int], int]) -> int:
    """Return the polynomial's value, given that of each variable."""
    return sum(coefficient * math.prod(map(value_of, monomial)) for monomial, coefficient in polynomial)


def as_text(polynomial: Polynomial, name_of: Callable[[int], str]) -> str:
    """Return the polynomial as Python would spell it, with the constant last."""
    text = ""
    for monomial, coefficient in sorted(polynomial, key=lambda term: (term[1] < 0, not term[0])):
        factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial) + [
            *map(name_of, monomial)
        ]
        text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
    return text.removeprefix(" + ").strip() or "0"

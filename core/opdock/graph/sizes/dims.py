"""Symbolic sizes, and the guards that say for which sizes a traced graph holds.

A `Dim` acts as an integer. It knows its value in the run that is being traced, its hint, and a comparison
answers by that value and records the answer as a guard. Any use that needs a plain number, such as `range`,
NumPy or a hash, records that the size equals its hint. So code that knows nothing of symbols stays right,
and merely ties the graph to one size.
"""

import heapq
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from opdock.graph.sizes import polynomials
from opdock.graph.sizes.polynomials import Polynomial

SMALLEST_SYMBOL = 2
"""A size of 0 or 1 is never symbolic, since it broadcasts or is empty. It gets a graph of its own."""
MAX_TERMS = 16
"""A longer polynomial becomes a variable of its own, so that each step of arithmetic takes bounded time."""


class Variable(NamedTuple):
    """A size that a run gives, or else a function of other sizes, such as a quotient."""

    name: str
    hint: int
    function: Callable[..., int] | None = None
    arguments: tuple[Polynomial, ...] = ()
    least: int | None = None
    """It is never below this, if anything is known."""


class Guard(NamedTuple):
    """An assumption, which compares a polynomial with 0."""

    polynomial: Polynomial
    relation: Literal["==", "!=", ">="]


class SizeScope:
    """The variables of one trace, and all that it has assumed of them.

    An equality that a variable can be solved from replaces that variable everywhere. That is how the layers
    of a decoder, whose caches each have a length of their own, come to have identical shapes.
    """

    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self.parameters: list[int | Polynomial] = []
        """For each size that a run gives, the number that it must be, or else its variable."""
        self.solved: list[Guard] = []
        """The equalities that have replaced a variable."""
        self.version = 0
        """How many variables have been replaced."""
        self._guards: dict[Guard, None] = {}
        self._replacements: list[Polynomial] = []
        """What stands for each variable, which is the variable itself until an equality replaces it."""
        self._dependents: defaultdict[int, set[int]] = defaultdict(set)
        """For each variable, those whose arguments or replacement have mentioned it."""
        self._derived: dict[object, Polynomial] = {}
        self._dims: dict[Polynomial, Dim] = {}

    def add_parameter(self, hint: int, name: str, *, is_fixed: bool = False) -> int:
        """Return what stands for the next size that a run gives: a symbol, unless it is fixed or under 2."""
        if is_fixed or hint < SMALLEST_SYMBOL:
            self.parameters.append(hint)
            return hint
        self.parameters.append(variable := self._add_variable(Variable(name, hint, least=SMALLEST_SYMBOL)))
        return self.size_of(variable)

    def size_of(self, polynomial: Polynomial) -> int:
        """Return a polynomial as an integer if it is constant, and else as its one `Dim`."""
        if (number := polynomials.as_integer(polynomial)) is not None:
            return number
        if len(polynomial) > MAX_TERMS:
            polynomial = self.derive(operator.pos, (polynomial,))
        if (dim := self._dims.get(polynomial)) is None:
            dim = self._dims[polynomial] = Dim(self, polynomial, self._hint(polynomial))
        return cast(int, dim)

    def simplified(self, polynomial: Polynomial) -> Polynomial:
        """Return the polynomial without the variables that have been replaced."""
        return polynomials.substitute(polynomial, self._replacements.__getitem__)

    def guards(self) -> list[Guard]:
        """Return what the trace assumed, apart from `solved` and that each symbol is at least 2."""
        simplified = (Guard(self.simplified(polynomial), relation) for polynomial, relation in self._guards)
        tightest: dict[object, Guard] = {}
        for guard in simplified:
            varying, number = polynomials.split_off_constant(guard.polynomial)
            key = varying if guard.relation == ">=" else guard
            if varying and number <= polynomials.split_off_constant(tightest.get(key, guard).polynomial)[1]:
                tightest[key] = guard
        return [*tightest.values()]

    def text_of(self, polynomial: Polynomial) -> str:
        """Return a polynomial as a dump shows it."""
        return polynomials.as_text(polynomial, lambda number: self.variables[number].name)

    def is_zero(self, polynomial: Polynomial) -> bool:
        """Return whether a polynomial is 0 in this run, and assume that from now on."""
        if (number := polynomials.as_integer(polynomial)) is not None:
            return not number
        polynomial = polynomials.primitive(polynomial)
        if self._hint(polynomial):
            if not self._is_surely_at_least(polynomial, 1):
                self._guards[Guard(polynomial, "!=")] = None
            return False
        if not self._solve(polynomial):
            self._guards[Guard(polynomial, "==")] = None
        return True

    def is_negative(self, polynomial: Polynomial) -> bool:
        """Return whether a polynomial is below 0 in this run, and assume that from now on."""
        is_negative = self._hint(polynomial) < 0
        if is_negative:
            polynomial = polynomials.subtract(polynomials.of_integer(-1), polynomial)
        if not self._is_surely_at_least(polynomial, 0):
            self._guards[Guard(polynomial, ">=")] = None
        return is_negative

    def quotient(self, dividend: Polynomial, divisor: Polynomial) -> Polynomial:
        """Return `dividend // divisor`, which raises ZeroDivisionError as it does for integers."""
        if self.is_zero(divisor):
            raise ZeroDivisionError("integer division or modulo by zero")
        return self._nonzero_quotient(dividend, divisor)

    def derive(self, function: Callable[..., int], arguments: tuple[Polynomial, ...]) -> Polynomial:
        """Return the result of a function of sizes, which each new run will compute."""
        if (result := self._derived.get((function, arguments))) is None:
            hint = function(*map(self._hint, arguments))
            if all(polynomials.as_integer(each) is not None for each in arguments):
                return polynomials.of_integer(hint)
            name, least = self._name(function, arguments), self._least_result(function, arguments)
            result = self._add_variable(Variable(name, hint, function, arguments, least))
            self._derived[function, arguments] = result
        return self.simplified(result)

    def _name(self, function: Callable[..., int], arguments: tuple[Polynomial, ...]) -> str:
        if function is operator.floordiv:
            dividend, divisor = (f"({self.text_of(x)})" if len(x) > 1 else self.text_of(x) for x in arguments)
            if len(dividend + divisor) < 60:  # a quotient of quotients would grow without end
                return f"({dividend}//{divisor})"
        return f"size{len(self.variables)}"

    def _nonzero_quotient(self, dividend: Polynomial, divisor: Polynomial) -> Polynomial:
        whole, rest = polynomials.divide(dividend, divisor)
        return polynomials.add(whole, self.derive(operator.floordiv, (rest, divisor))) if rest else whole

    def _add_variable(self, variable: Variable) -> Polynomial:
        number = len(self.variables)
        self._replacements.append(polynomials.of_variable(number))
        self.variables.append(variable)
        self._note_dependence(number, *variable.arguments)
        return self._replacements[-1]

    def _note_dependence(self, number: int, *expressions: Polynomial) -> None:
        for expression in expressions:
            for other in polynomials.variables_of(expression):
                self._dependents[other].add(number)

    def _hint(self, polynomial: Polynomial) -> int:
        return polynomials.evaluate(polynomial, lambda number: self.variables[number].hint)

    def _least_value(self, polynomial: Polynomial) -> int | None:
        """Return a polynomial's value at the least of each variable, if it only grows with them."""
        grows = all(
            coefficient > 0 and all(self.variables[number].least is not None for number in monomial)
            for monomial, coefficient in polynomial
            if monomial
        )
        return polynomials.evaluate(polynomial, lambda x: self.variables[x].least or 0) if grows else None

    def _least_result(self, function: Callable[..., int], arguments: tuple[Polynomial, ...]) -> int | None:
        """Return a bound below a quotient by a number, if it is known not to be negative."""
        if function is not operator.floordiv:
            return None
        dividend, divisor = self._least_value(arguments[0]), polynomials.as_integer(arguments[1]) or 0
        return dividend // divisor if dividend is not None and dividend >= 0 and divisor > 0 else None

    def _is_surely_at_least(self, polynomial: Polynomial, bound: int) -> bool:
        return (least := self._least_value(polynomial)) is not None and least >= bound

    def _solve(self, zero: Polynomial) -> bool:
        """Solve `zero == 0` for its newest variable and replace that everywhere, or return False."""
        newest = max(polynomials.variables_of(zero))
        (monomial, sign), *others = (term for term in zero if newest in term[0])
        if others or len(monomial) > 1 or abs(sign) != 1:
            return False
        self.solved.append(Guard(zero, "=="))
        signed = polynomials.multiply(zero, polynomials.of_integer(sign))
        self._replace(newest, polynomials.subtract(polynomials.of_variable(newest), signed))
        self.version += 1
        return True

    def _replace(self, first: int, replacement: Polynomial) -> None:
        """Replace a variable, and then each function of it by that function of the replacement."""
        self._replacements[first] = replacement
        self._note_dependence(first, replacement)
        pending, count = sorted(self._dependents.pop(first, ())), len(self.variables)
        while pending:
            number = heapq.heappop(pending)
            if self._is_replaced(number):
                new = self.simplified(self._replacements[number])
            elif number >= count:
                continue  # this call has made it, and replacing those too might never end
            else:
                new = self._with_simplified_arguments(self.variables[number])
                if any(x == number or self._is_replaced(x) for x in polynomials.variables_of(new)):
                    continue  # that could lead back to it, so each run computes it as before
            self._replacements[number] = new
            self._note_dependence(number, new)
            for dependent in self._dependents.pop(number, ()):
                heapq.heappush(pending, dependent)

    def _is_replaced(self, number: int) -> bool:
        return self._replacements[number] != polynomials.of_variable(number)

    def _with_simplified_arguments(self, variable: Variable) -> Polynomial:
        assert variable.function
        arguments = tuple(map(self.simplified, variable.arguments))
        if variable.function is operator.floordiv:
            return self._nonzero_quotient(*arguments)
        return self.derive(variable.function, arguments)


def _arithmetic(
    plain: Callable[[Any, Any], Any],
    symbolic: Callable[[SizeScope, Polynomial, Polynomial], Polynomial | bool] | None = None,
    *,
    is_reflected: bool = False,
) -> Callable[["Dim", Any], Any]:
    """Make a binary method of `Dim`. Without a `symbolic` form, or with a float, it fixes the size."""

    def method(self: "Dim", other: Any) -> Any:
        if symbolic and isinstance(other, Dim | int | np.integer):
            a, b = self.polynomial, polynomial_of(other)
            result = symbolic(self.scope, b, a) if is_reflected else symbolic(self.scope, a, b)
            return result if isinstance(result, bool) else self.scope.size_of(result)
        if isinstance(other, Dim | int | float | np.number):
            return plain(other, int(self)) if is_reflected else plain(int(self), other)
        return NotImplemented

    return method


def _both_ways(
    plain: Callable[[Any, Any], Any],
    symbolic: Callable[[SizeScope, Polynomial, Polynomial], Polynomial | bool] | None = None,
) -> tuple[Callable[["Dim", Any], Any], Callable[["Dim", Any], Any]]:
    return _arithmetic(plain, symbolic), _arithmetic(plain, symbolic, is_reflected=True)


def _remainder(scope: SizeScope, a: Polynomial, b: Polynomial) -> Polynomial:
    return polynomials.subtract(a, polynomials.multiply(b, scope.quotient(a, b)))


def _is_less(scope: SizeScope, a: Polynomial, b: Polynomial) -> bool:
    return scope.is_negative(polynomials.subtract(a, b))


class Dim:
    """A size that may differ from run to run. Type annotations call it an `int`, since it acts as one."""

    __slots__ = ("_polynomial", "_version", "hint", "scope")

    def __init__(self, scope: SizeScope, polynomial: Polynomial, hint: int) -> None:
        self.scope = scope
        self.hint = hint
        self._polynomial = polynomial
        self._version = scope.version

    @property
    def polynomial(self) -> Polynomial:
        """Its expression in the variables that have not been replaced."""
        if self._version != self.scope.version:
            self._polynomial, self._version = self.scope.simplified(self._polynomial), self.scope.version
        return self._polynomial

    __add__, __radd__ = _both_ways(operator.add, lambda _, a, b: polynomials.add(a, b))
    __sub__, __rsub__ = _both_ways(operator.sub, lambda _, a, b: polynomials.subtract(a, b))
    __mul__, __rmul__ = _both_ways(operator.mul, lambda _, a, b: polynomials.multiply(a, b))
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, SizeScope.quotient)
    __mod__, __rmod__ = _both_ways(operator.mod, _remainder)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __lt__, __gt__ = _both_ways(operator.lt, _is_less)
    __ge__, __le__ = _both_ways(operator.ge, lambda scope, a, b: not _is_less(scope, a, b))
    __eq__ = _arithmetic(operator.eq, lambda scope, a, b: scope.is_zero(polynomials.subtract(a, b)))

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return not self.scope.is_zero(self.polynomial)

    def __index__(self) -> int:
        self.scope.is_zero(polynomials.subtract(self.polynomial, polynomials.of_integer(self.hint)))
        return self.hint

    def __hash__(self) -> int:
        return hash(int(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(int(self), dtype)

    def __repr__(self) -> str:
        return str(self.hint)  # an error speaks of the run that failed


def polynomial_of(size: Any) -> Polynomial:
    """Return the expression of a plain or symbolic size."""
    return size.polynomial if type(size) is Dim else polynomials.of_integer(int(size))


def hint_of(size: int) -> int:
    """Return a size's value in the traced run. No result may depend on that, as it has no guard."""
    dim: Any = size
    return dim.hint if type(dim) is Dim else size


def simplest(size: Any) -> Any:
    """Return a `Dim` in its simplest form, or as an integer if the guards fix it. Other things stay as is."""
    return size.scope.size_of(size.polynomial) if type(size) is Dim else size


def key_of(size: Any) -> object:
    """Return what is equal only for sizes that are equal in every run. It adds no guard, as a hash would."""
    size = simplest(size)
    return size.polynomial if type(size) is Dim else size


def is_symbolic(sizes: Iterable[object]) -> bool:
    """Return whether any of these is a `Dim`."""
    return Dim in map(type, sizes)


def are_always_equal(a: Sequence[int], b: Sequence[int]) -> bool:
    """Return whether two shapes are equal whatever the sizes. Unlike `==`, this assumes nothing."""
    return len(a) == len(b) and [*map(key_of, a)] == [*map(key_of, b)]


def derived(function: Callable[..., int], *sizes: int) -> int:
    """Return `function(*sizes)`, as a size that each run computes anew if any of them is symbolic."""
    dims: list[Any] = [size for size in sizes if is_symbolic([size])]
    if not dims:
        return function(*sizes)
    scope: SizeScope = dims[0].scope
    return scope.size_of(scope.derive(function, tuple(map(polynomial_of, sizes))))

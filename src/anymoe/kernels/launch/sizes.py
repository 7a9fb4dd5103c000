"""Numbers that change from call to call, such as the token count."""

import operator
from collections.abc import Callable
from typing import Any

Guards = dict[str, None]  # conditions in Python, in the order in which they were met


def code_of(number: Any) -> str:
    return number.code if isinstance(number, Size) else repr(number)


def value_of(number: Any) -> Any:
    """The value in this call, with no guard."""
    return number.value if isinstance(number, Size) else number


def _arithmetic(sign: str, function: Callable[[Any, Any], Any], neutral: int | None = None) -> tuple[Any, Any]:
    def apply(size: "Size", left: Any, right: Any) -> Any:
        code = f"({code_of(left)} {sign} {code_of(right)})"
        return Size(code, function(value_of(left), value_of(right)), size.guards)

    def forward(size: "Size", other: Any) -> Any:
        return size if type(other) is int and other == neutral else apply(size, size, other)

    return forward, forward if sign in "+*" else lambda size, other: apply(size, other, size)


def _comparison(sign: str, function: Callable[[Any, Any], bool]) -> Any:
    def compare(size: "Size", other: Any) -> Any:
        if not isinstance(other, (int, float, Size)):
            return NotImplemented
        holds = function(size.value, value_of(other))
        size.guards[f"{'' if holds else 'not '}{size.code} {sign} {code_of(other)}"] = None
        return holds

    return compare


class Size:
    """A value, and the expression that gives it in a later call.

    Whatever Python asks of it becomes a guard, so a plan serves only calls that would take the same branches. It is no
    subclass of int, which would let `range` and the like read the value unnoticed.
    """

    def __init__(self, code: str, value: Any, guards: Guards) -> None:
        self.code, self.value, self.guards = code, value, guards

    __add__, __radd__ = _arithmetic("+", operator.add, 0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv, 1)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> "Size":
        return Size(f"(-{self.code})", -self.value, self.guards)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Ties the plan to this one value."""
        self.guards[f"{self.code} == {self.value}"] = None
        return self.value

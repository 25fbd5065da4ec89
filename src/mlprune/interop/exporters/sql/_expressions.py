"""Arithmetic on SQLGlot expressions.

SQLGlot's own operators copy their operands, which takes quadratic time for a long sum. These share
them, which is safe because the tree is only printed.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache, reduce

import numpy as np
from sqlglot import exp

type Expression = exp.Expr
type Operand = Expression | float | str | None

# PostgreSQL raises an error if an exponential, or a product of it, overflows or underflows.
_MAX_EXPONENT = 300.0
_MAX_TERMS_PER_SUM = 32  # Databases limit the depth of an expression.


def to_expression(operand: Operand) -> Expression:
    """Convert a constant to a literal. None and NaN are NULL."""
    if isinstance(operand, exp.Expr):
        return operand
    if isinstance(operand, str):
        return exp.Literal.string(validate_text(operand))
    if operand is None or math.isnan(operand):
        return exp.Null()
    if isinstance(operand, int):
        return exp.Literal.number(operand)
    # Without an exponent, a literal is a decimal of limited precision in some databases.
    return exp.Literal(this=np.format_float_scientific(operand, trim="-"), is_string=False)


def validate_text(text: str) -> str:
    """Return `text`, or raise ValueError if a query cannot contain it."""
    if "\0" in text:
        raise ValueError(f"SQL cannot represent {text!r}, which contains a NUL character.")
    return text


def apply_operator(operator: type[exp.Binary], left: Operand, right: Operand) -> Expression:
    """Return the binary operation, in parentheses."""
    return exp.Paren(this=operator(this=to_expression(left), expression=to_expression(right)))


def add(left: Operand, right: Operand) -> Expression:
    return apply_operator(exp.Add, left, right)


def subtract(left: Operand, right: Operand) -> Expression:
    return apply_operator(exp.Sub, left, right)


def multiply(left: Operand, right: Operand) -> Expression:
    return apply_operator(exp.Mul, left, right)


def divide(left: Operand, right: Operand) -> Expression:
    return apply_operator(exp.Div, left, right)


def is_less(left: Operand, right: Operand) -> Expression:
    return exp.LT(this=to_expression(left), expression=to_expression(right))


def is_null(value: Expression) -> Expression:
    return exp.Is(this=value, expression=exp.Null())


def is_present(value: Expression) -> Expression:
    return exp.Not(this=is_null(value))


def call(name: str, *arguments: Operand) -> Expression:
    """Call a function that has the same name in every dialect."""
    return exp.Anonymous(this=name, expressions=list(map(to_expression, arguments)))


def cast(value: Operand, type_name: str) -> Expression:
    return exp.Cast(this=to_expression(value), to=_parse_type(type_name))


@cache
def _parse_type(type_name: str) -> exp.DataType:
    return exp.DataType.build(type_name)


def select_case(
    branches: Iterable[tuple[Operand, Operand]],
    default: Operand = None,
    subject: Expression | None = None,
) -> Expression:
    """Return the result of the first branch that is true or equals `subject`, or `default`."""
    ifs = [exp.If(this=to_expression(key), true=to_expression(result)) for key, result in branches]
    if not ifs:
        return to_expression(default)
    return exp.Case(this=subject, ifs=ifs, default=to_expression(default))


def select_interval(
    x: Expression, edges: Sequence[float], results: Sequence[Operand]
) -> Expression:
    """Select by binary search among `results`, for `x` below, between or above sorted `edges`."""
    if len(results) == 1:
        return to_expression(results[0])
    middle = len(edges) // 2
    lower = select_interval(x, edges[:middle], results[: middle + 1])
    upper = select_interval(x, edges[middle + 1 :], results[middle + 1 :])
    return select_case([(is_less(x, edges[middle]), lower)], upper)


def compute_maximum(first: Operand, *others: Operand) -> Expression:
    expressions = list(map(to_expression, others))
    return exp.Greatest(this=to_expression(first), expressions=expressions, ignore_nulls=True)


def compute_minimum(first: Operand, *others: Operand) -> Expression:
    expressions = list(map(to_expression, others))
    return exp.Least(this=to_expression(first), expressions=expressions, ignore_nulls=True)


def clip(x: Expression, low: float, high: float) -> Expression:
    """Clip `x` to the bounds that are finite. The result for NULL depends on the database."""
    if low > -math.inf:
        x = compute_maximum(x, low)
    return compute_minimum(x, high) if high < math.inf else x


def exponentiate(x: Expression) -> Expression:
    return call("EXP", clip(x, -_MAX_EXPONENT, _MAX_EXPONENT))


def combine_terms(operator: type[exp.Binary], terms: Sequence[Operand]) -> Expression:
    """Combine `terms` with an associative operator, in a tree of logarithmic depth."""
    if len(terms) > _MAX_TERMS_PER_SUM:
        starts = range(0, len(terms), _MAX_TERMS_PER_SUM)
        parts = [combine_terms(operator, terms[i : i + _MAX_TERMS_PER_SUM]) for i in starts]
        return combine_terms(operator, parts)
    expressions = map(to_expression, terms)
    return exp.Paren(this=reduce(lambda a, b: operator(this=a, expression=b), expressions))

"""Expressions that record a formula, and their derivatives."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

Value: TypeAlias = Any
"""What a formula computes with: a tensor, a `Symbol` or a number."""


@dataclass(frozen=True, eq=False)
class Op:
    """An operation, and how each path carries it out.

    plain: on tensors, with derivatives of every order right under autograd.
    slopes: its partial derivatives, one for each argument.
    cpu: a torch function that takes ``out=``. It may give NaN in a corner, which sends the call to ``plain``.
    fused: a Triton expression, with ``{0}``, ``{1}``, … for the arguments.
    expansion: the same value in other operations, in place of ``cpu`` and ``fused``.
    brief: an expansion with fewer calls and more arithmetic, for small inputs on the CPU.
    """

    plain: Callable[..., Value]
    slopes: Callable[..., tuple[Value, ...]]
    cpu: Callable[..., Value] | None = None
    fused: str | None = None
    expansion: Callable[..., Value] | None = None
    brief: Callable[..., Value] | None = None

    def __call__(self, *args: Value) -> Value:
        for arg in args:
            if isinstance(arg, Symbol):
                return Symbol(self, args)
        return self.plain(*args)


@dataclass(frozen=True)
class Symbol:
    """An operation on other symbols or, with no ``op``, the operand numbered ``args[0]``.

    Equal expressions compare equal, so shared work is done once. Arithmetic drops zeros and ones and moves
    signs outwards, but never reorders: a formula's rounding is its author's choice.
    """

    op: Op | None
    args: tuple[Value, ...]

    def __neg__(self) -> Value:
        return self.args[0] if self.op is NEGATE else NEGATE(self)

    def __add__(self, other: Value) -> Value:
        if _is_negated(other):
            return -(-self + -other) if _is_negated(self) else SUBTRACT(self, -other)
        if _is_negated(self):
            return other - (-self)
        return self if other == 0 else ADD(self, other)

    def __sub__(self, other: Value) -> Value:
        return self + (-other)

    def __rsub__(self, other: Value) -> Value:
        if _is_negated(self):
            return -self + other
        return -self if other == 0 else SUBTRACT(other, self)

    def __mul__(self, other: Value) -> Value:
        if _is_negated(self):
            return -(-self * other)
        if _is_negated(other):
            return -(self * -other)
        if other == 0:
            return 0
        for factor, reciprocal in ((self, other), (other, self)):
            if isinstance(reciprocal, Symbol) and reciprocal.op is DIVIDE and reciprocal.args[0] == 1:
                return factor / reciprocal.args[1]
        return self if other == 1 else MULTIPLY(self, other)

    def __truediv__(self, other: Value) -> Value:
        return -(-self / other) if _is_negated(self) else DIVIDE(self, other)

    def __rtruediv__(self, other: Value) -> Value:
        if other == 0:
            return 0
        return -DIVIDE(-other, self) if other < 0 else DIVIDE(other, self)

    __radd__ = __add__
    __rmul__ = __mul__


def _is_negated(value: Value) -> bool:
    return value.op is NEGATE if isinstance(value, Symbol) else bool(value < 0)


# Triton's −x is 0 − x, which costs an instruction. A product with −1 becomes a sign on the next one's operand.
NEGATE = Op(operator.neg, lambda a: (-1,), torch.neg, "{0} * -1.0")
ADD = Op(operator.add, lambda a, b: (1, 1), torch.add, "{0} + {1}")
SUBTRACT = Op(operator.sub, lambda a, b: (1, -1), torch.sub, "{0} - {1}")
MULTIPLY = Op(operator.mul, lambda a, b: (b, a), torch.mul, "{0} * {1}")
DIVIDE = Op(operator.truediv, lambda a, b: (1 / b, -(a / b) / b), torch.div, "{0} / {1}")


def operand(position: int) -> Symbol:
    return Symbol(None, (position,))


def differentiate(value: Value, variable: Symbol) -> Value:
    """The derivative of an expression in one operand."""
    if not isinstance(value, Symbol) or value.op is None:
        return int(value == variable)
    slopes = value.op.slopes(*value.args)
    return sum(slope * differentiate(arg, variable) for slope, arg in zip(slopes, value.args, strict=True))


def expand(value: Value, brief: bool) -> Value:
    """Replace each operation that has an expansion by it."""
    if not isinstance(value, Symbol) or value.op is None:
        return value
    args = tuple(expand(arg, brief) for arg in value.args)
    expansion = (value.op.brief if brief else None) or value.op.expansion
    return expand(expansion(*args), brief) if expansion else Symbol(value.op, args)


def schedule(outputs: Iterable[Value]) -> list[Symbol]:
    """List the operations behind some expressions, each once and after its arguments."""
    steps: dict[Symbol, None] = {}
    for output in outputs:
        if isinstance(output, Symbol) and output.op is not None:
            steps.update(dict.fromkeys([*schedule(output.args), output]))
    return list(steps)

# mypy: allow-untyped-decorators
"""Triton versions of the operations in `ops` that are more than one expression."""

import math

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_LN_2 = tl.constexpr(math.log(2))


@triton.jit
def _approximately(INSTRUCTION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """One of the card's float32 approximations, which the interpreter does not have."""
    return tl.inline_asm_elementwise(INSTRUCTION + " $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def divide_by_normal(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """x / divisor for a divisor in [2⁻¹²⁶, 2¹²⁶]: Triton's own division, less the steps that rescale any other."""
    if divisor.dtype == tl.float64 or _INTERPRETED:
        quotient = x / divisor
    else:
        quotient = x * _approximately("rcp.approx.ftz.f32", divisor)
    return quotient


@triton.jit
def _log_up_to_half(x: tl.tensor) -> tl.tensor:
    """log(x) for x in [0, 1/2]. The card's own is good to 3 ulps there, and loses its digits only nearer to 1."""
    if x.dtype == tl.float64 or _INTERPRETED:
        result = tl.log(x)
    else:
        bits = _approximately("lg2.approx.f32", x)
        result = bits * _LN_2
    return result


@triton.jit
def copysign(size: tl.tensor, sign: tl.tensor) -> tl.tensor:
    negative = sign.to(tl.int64 if size.dtype == tl.float64 else tl.int32, bitcast=True) < 0
    return tl.where(negative, tl.abs(size) * -1.0, tl.abs(size))


@triton.jit
def times(weight: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where((weight == 0) & (tl.abs(x) == float("inf")), 0.0, weight * x)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    # The quotient undoes the rounding of 1 + x.
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * tl.where(rounded == x, 1.0, x / (rounded - 1)))


@triton.jit
def small_log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x) for x in [−1/2, 1]."""
    if x.dtype == tl.float64:
        result = log1p(x)
    else:
        # 2 atanh(z) as a series. With |z| ≤ 1/3 seven terms fill float32, at half the cost of a logarithm.
        z = divide_by_normal(x, 2 + x)
        s = z * z
        result = z * (2 + s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9 + s * (2 / 11 + s * (2 / 13)))))))
    return result


@triton.jit
def log_chances(p: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """log(p) and log(1 − p) for p in [0, 1]. Both come from the lesser chance, which is exact."""
    is_lesser = p < 0.5
    lesser = tl.where(is_lesser, p, 1 - p)
    log_lesser = _log_up_to_half(lesser)
    log_greater = small_log1p(lesser * -1.0)
    return tl.where(is_lesser, log_lesser, log_greater), tl.where(is_lesser, log_greater, log_lesser)


@triton.jit
def narrowed(x: tl.tensor, at: tl.tensor) -> tl.tensor:
    """Ready to store at a pointer. Triton's interpreter cannot take float64 to bfloat16 in one step."""
    return x.to(tl.float64 if at.dtype.element_ty == tl.float64 else tl.float32)

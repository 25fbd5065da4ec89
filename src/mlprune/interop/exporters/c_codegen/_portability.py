"""Preprocessor directives that adapt floating-point C to the compiler, or reject the compiler."""

import re
from collections.abc import Sequence

from mlprune.interop.exporters.c_codegen._statements import generate_function

HAS_FLOAT64_CONDITION = "DBL_MANT_DIG >= 53"

# The bodies of the C99 functions that avr-libc lacks. Its `double` has only 32 bits.
_AVR_FALLBACK_BODIES = {
    "expm1": ["return exp(x) - 1;"],
    "log1p": ["return fabs(x) < 3e-4 ? x : log(1 + x);"],
    "erfc": [
        "/* Abramowitz and Stegun, formula 7.1.26. */",
        "double t = 1 / (1 + 0.3275911 * fabs(x));",
        "double y = 1.061405429 * t - 1.453152027;",
        "y = y * t + 1.421413741;",
        "y = y * t - 0.284496736;",
        "y = y * t + 0.254829592;",
        "y *= t * exp(-x * x);",
        "return x < 0 ? 2 - y : y;",
    ],
}


def generate_fast_math_guard(advice: str) -> list[str]:
    """Generate an `#error`, ending in `advice`, for a compiler mode that assumes finite numbers."""
    return [
        "#if defined(__FAST_MATH__) || defined(_M_FP_FAST) || \\",
        "    (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)",
        f'#error "-ffast-math and -ffinite-math-only remove the tests for NaN. {advice}"',
        "#endif",
    ]


def generate_float64_guard() -> list[str]:
    """Generate an `#error` for a compiler whose `double` has only 32 bits."""
    return [
        f"#if !({HAS_FLOAT64_CONDITION})",
        '#error "This model needs a 64-bit double. Export it with dtype int16 or int8."',
        "#endif",
    ]


def generate_avr_fallbacks(prefix: str, statements: Sequence[str]) -> list[str]:
    """Generate, for AVR only, the math functions that `statements` call and avr-libc lacks."""
    code = "\n".join(statements)
    lines = []
    for name, body in _AVR_FALLBACK_BODIES.items():
        call = re.search(rf"\b({name}f?)\(", code)
        if call is not None:
            lines += generate_function(f"static double {prefix}_{name}(double x)", body)
            lines += [f"#undef {call[1]}", f"#define {call[1]} {prefix}_{name}"]
    return ["#ifdef __AVR__", *lines, "#endif", ""] if lines else []

"""The casts that C has, with the library's rules where C leaves the result undefined."""

import numpy as np

from restride.export.job import ExportJob

_TYPES = {
    "bool": "uint8_t",
    "float32": "float",
    "float64": "double",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


def require_native(job: ExportJob) -> None:
    if job.plan.conversion and not all(
        dtype.name in _TYPES and dtype.isnative for dtype in (job.dtype, job.result_dtype)
    ):
        raise TypeError(
            f"target='c' cannot cast {job.dtype} to {job.result_dtype}: expected bool, integers, float32 or float64 "
            "in native byte order on both sides, or an object target"
        )
    if job.coefficients is not None and not np.isfinite(job.coefficients).all():
        raise ValueError("target='c' cannot spell an infinite or NaN scale or bias: expected finite ones")


def cast_function(name: str, job: ExportJob) -> str:
    source, result = job.dtype, job.result_dtype
    number, output = "(value != 0)" if source.kind == "b" else "value", _TYPES[result.name]
    lines = [f"typedef {_TYPES[source.name]} RESTRIDE_ACCESS {name}_input;"]
    lines += [f"typedef {output} RESTRIDE_ACCESS {name}_output;", ""]
    parameters, body = f"{_TYPES[source.name]} value", [f"return ({output}){number};"]
    if job.coefficients is not None:
        working = job.coefficients.dtype
        real = _TYPES[working.name]
        rows = (f"    {{{_literal(scale, working)}, {_literal(bias, working)}}}," for scale, bias in job.coefficients)
        lines += ["/* Scales and biases. */", f"static const {real} {name}_coefficients[][2] = {{", *rows, "};", ""]
        parameters += ", int32_t row"
        total = f"scaled + {name}_coefficients[row][1]"
        body = [
            "/* volatile keeps a compiler from fusing the two roundings into one. */",
            f"const volatile {real} scaled = ({real}){number} * {name}_coefficients[row][0];",
        ]
        if result.kind == "f":
            body.append(f"return {total};" if result == working else f"return ({output})({total});")
        else:
            half = _literal(0.5, working)
            body += [
                f"const volatile {real} sum = {total};",
                *_saturation("sum", working, result, np.iinfo(result).max),
                f"const {output} whole = ({output})sum;",
                f"const {real} rest = sum < 0 ? ({real})whole - sum : sum - ({real})whole;",
                f"if (rest < {half} || (rest == {half} && whole % 2 == 0)) return whole;",
                f"return ({output})(sum < 0 ? whole - 1 : whole + 1);",
            ]
    elif result.kind == "b":
        body = ["return (uint8_t)(value != 0);"]
    elif source.kind == "f" and result.kind != "f":
        body = [*_saturation("value", source, result, np.iinfo(result).max + 1), *body]
    head = f"static inline {output} {name}_cast({parameters})"
    return "\n".join([*lines, head, "{", *(f"    {line}" for line in body), "}"])


def _saturation(value: str, source: np.dtype, result: np.dtype, limit: int) -> list[str]:
    lowest, macro = np.iinfo(result).min, result.name.upper()
    return [
        f"if ({value} != {value}) return 0;",
        f"if ({value} <= {_literal(lowest, source)}) return {f'{macro}_MIN' if lowest else 0};",
        f"if ({value} >= {_literal(limit, source)}) return {macro}_MAX;",
    ]


def _literal(number: float, dtype: np.dtype) -> str:
    return repr(float(number)) + "f" * (dtype.itemsize == 4)

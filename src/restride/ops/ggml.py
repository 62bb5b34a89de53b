"""`quantize` and `dequantize` for GGUF's block types. Their code is imported when it is first needed."""

from typing import Any

from restride.ops.torch.tracing import is_traced


def quantize_ggml(input: Any, name: str, block: tuple[int, ...] | None, out: Any) -> tuple[Any, Any]:
    if out is not None:
        if not isinstance(out, tuple | list) or len(out) != 2 or out[0] is None or out[1] is not None:
            raise TypeError(f"{name} keeps its scales in the data: expected out=(data, None)")
        out = out[0]
    if is_traced(input):
        from restride.ops.torch.ggml import record_quantize

        return record_quantize(input, name, block, out), None
    from restride.runtime.ggml import quantize_now

    return quantize_now(input, name, block, out), None


def dequantize_ggml(data: Any, scale: Any, name: str, block: tuple[int, ...] | None, dtype: Any, out: Any) -> Any:
    if scale is not None:
        raise TypeError(f"scale is a {type(scale).__name__}, but {name} keeps its scales in the data: expected None")
    if is_traced(data):
        from restride.ops.torch.ggml import record_dequantize

        return record_dequantize(data, name, block, dtype, out)
    from restride.runtime.ggml import dequantize_now

    return dequantize_now(data, name, block, dtype, out)

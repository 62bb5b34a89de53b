"""The scales that calibration leaves for a quantised layer's input and output, and for the cache of keys and values."""

import math
import re
from collections.abc import Sequence

from restride.files.blocks import Tensor
from restride.files.checkpoint import Checkpoint, label
from restride.files.conventions import is_beside_codes
from restride.files.lazy import Lazy, reshaped

_LEAF = re.compile(
    r"(\w+_proj_)?((input|output|activation)_(global_)?(scale|zero_point)(_ub)?"
    r"|(k|v|kv|q|prob|prob_output)_(scale|zero_point))"
)


def is_for_whole_layer(name: str, tensor: Tensor) -> bool:
    """Whether it is one number, which is not cut or joined as the layer's weight is."""
    return bool(_LEAF.fullmatch(name.rpartition(".")[2])) and math.prod(tensor.shape) == 1


def shared_by(tensors: Sequence[Tensor]) -> Tensor:
    """The one that serves a layer fused from the layers of these."""
    planes = [reshaped(each, (1,)) for each in tensors if isinstance(each, Lazy) and math.prod(each.shape) == 1]
    if len(planes) < len(tensors) or len({plane.read((range(1),)).item() for plane in planes}) > 1:
        raise ValueError("the parts scale their activations differently, and a layer has one scale: dequantize first")
    return tensors[0]


def drop(checkpoint: Checkpoint, modules: set[str]) -> None:
    """Those of `modules`, which are no longer quantised. Any other scale in such a layer changes its values."""
    still_quantized, dropped = {name.rpartition(".")[0] for name in checkpoint.quantized}, []
    attentions = set() if still_quantized else {module.rpartition(".")[0] for module in modules}
    attentions |= {f"{module}.attn" for module in attentions}
    for name, entry in checkpoint.entries.items():
        module, _, leaf = name.rpartition(".")
        is_for_cache = module in attentions and math.prod(entry.tensor.shape[1:]) == 1 and "att" in module
        is_for_layer = module in modules and module not in still_quantized
        if (is_for_layer or is_for_cache) and _LEAF.fullmatch(leaf):
            dropped.append(name)
        elif "pre_quant_scale" in leaf or (
            is_for_layer and is_beside_codes(leaf) and f"{module}.weight" in checkpoint.entries
        ):
            raise ValueError(f"{label(name)} seems to change its layer's values in a way that restride does not know")
    checkpoint.replace(dict.fromkeys(dropped, ()))

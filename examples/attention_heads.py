"""Splitting attention heads and merging them again, with gradients.

python examples/attention_heads.py
"""

import torch
import torch.nn.functional as F

import restride

BATCH, TOKENS, HEADS, WIDTH = 2, 128, 12, 64


def with_restride(projected: torch.Tensor) -> torch.Tensor:
    query, key, value = restride.rearrange(projected, "b t (part h d) -> part b h t d", part=3, h=HEADS)
    return restride.rearrange(F.scaled_dot_product_attention(query, key, value), "b h t d -> b t (h d)")


def with_torch(projected: torch.Tensor) -> torch.Tensor:
    query, key, value = projected.view(BATCH, TOKENS, 3, HEADS, WIDTH).permute(2, 0, 3, 1, 4).contiguous()
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(BATCH, TOKENS, -1)


torch.manual_seed(0)
projected = torch.randn(BATCH, TOKENS, 3 * HEADS * WIDTH, requires_grad=True)
outputs = with_restride(projected), with_torch(projected)
torch.testing.assert_close(*outputs)
torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), projected) for output in outputs))
print(f"{tuple(outputs[0].shape)}, which matches torch, and so does its gradient")

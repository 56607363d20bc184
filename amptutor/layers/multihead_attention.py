"""Multi-head attention, with PyTorch's arguments and parameter names."""

import math
from collections.abc import Sequence
from typing import Any

from amptutor.formats.dtypes import DType, Shape, boolean
from amptutor.frontend import Tensor, creation
from amptutor.frontend.conversion import as_tensor
from amptutor.frontend.functions.assembly import cat, pad
from amptutor.frontend.functions.linear_algebra import linear
from amptutor.frontend.state import Parameter
from amptutor.layers import init
from amptutor.layers.attention import scaled_dot_product_attention
from amptutor.layers.linear import Linear, dropout
from amptutor.layers.module import Module, empty_parameter
from amptutor.support.checks import check_flag, check_integer, check_number
from amptutor.support.source import locate


class MultiheadAttention(Module):
    """Projects query, key and value, attends in `num_heads` heads, and projects the result.

    Inputs are (length, batch, width), with `batch_first` (batch, length, width), or unbatched.
    A call returns `(output, weights)`. With `need_weights=False` the weights are None, and the
    attention is one `scaled_dot_product_attention`; otherwise a graph shows each of its steps.

    `key_padding_mask` is (batch, keys). `attn_mask` is (queries, keys) or (batch * num_heads,
    queries, keys). A boolean mask is True where attention is **not** allowed, and a floating one
    is added. `is_causal` makes the causal `attn_mask` if none is given.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim = check_integer("embed_dim", embed_dim, at_least=1)
        self.num_heads = check_integer("num_heads", num_heads, at_least=1)
        if embed_dim % num_heads:
            raise ValueError(f"num_heads ({num_heads}) must divide embed_dim ({embed_dim}).")
        self.head_dim = embed_dim // num_heads
        self.kdim = embed_dim if kdim is None else check_integer("kdim", kdim, at_least=1)
        self.vdim = embed_dim if vdim is None else check_integer("vdim", vdim, at_least=1)
        self.dropout = check_number("dropout", dropout, at_least=0, at_most=1)
        self.add_zero_attn = check_flag("add_zero_attn", add_zero_attn)
        self.batch_first = check_flag("batch_first", batch_first)

        def parameter(*shape: int, when: bool) -> Parameter | None:
            return empty_parameter(*shape, device=device, dtype=dtype) if when else None

        is_packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = parameter(3 * embed_dim, embed_dim, when=is_packed)
        self.q_proj_weight = parameter(embed_dim, embed_dim, when=not is_packed)
        self.k_proj_weight = parameter(embed_dim, self.kdim, when=not is_packed)
        self.v_proj_weight = parameter(embed_dim, self.vdim, when=not is_packed)
        self.in_proj_bias = parameter(3 * embed_dim, when=bias)
        self.bias_k = parameter(1, 1, embed_dim, when=add_bias_kv)
        self.bias_v = parameter(1, 1, embed_dim, when=add_bias_kv)
        self.out_proj = Linear(embed_dim, embed_dim, bias=bias, device=device, dtype=dtype)
        for name, tensor in self.named_parameters():
            if name.endswith("proj_weight"):
                init.xavier_uniform_(tensor)
            elif name.startswith("bias_"):
                init.xavier_normal_(tensor)
            elif name.endswith("bias"):
                init.zeros_(tensor)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        self._check_shapes(query.shape, key.shape, value.shape)
        is_batched = query.ndim == 3
        length_axis = int(is_batched and self.batch_first)
        query, key, value = (
            self._split_heads(projected, extra, length_axis)
            for projected, extra in zip(
                self._project(query, key, value), (None, self.bias_k, self.bias_v), strict=True
            )
        )
        mask = self._joint_mask(query, key.shape[-2], attn_mask, key_padding_mask, is_causal)
        if self.add_zero_attn:
            key, value = pad(key, (0, 0, 0, 1)), pad(value, (0, 0, 0, 1))
        if mask is not None and mask.shape[-1] < key.shape[-2]:
            mask = pad(mask, (0, key.shape[-2] - mask.shape[-1]))
        heads, weights = self._attend(query, key, value, mask, need_weights)
        order = (0, 2, 1, 3) if length_axis else (2, 0, 1, 3) if is_batched else (1, 0, 2)
        output = self.out_proj(heads.permute(order).flatten(-2))
        return output, weights.mean(-3) if weights is not None and average_attn_weights else weights

    def _check_shapes(self, query: Shape, key: Shape, value: Shape) -> None:
        widths, batch_axis = (self.embed_dim, self.kdim, self.vdim), int(not self.batch_first)
        if not (
            len(query) == len(key) in (2, 3)
            and key[:-1] == value[:-1]
            and (query[-1], key[-1], value[-1]) == widths
            and (len(query) == 2 or query[batch_axis] == key[batch_axis])
        ):
            layout = "(batch, length, width)" if self.batch_first else "(length, batch, width)"
            raise ValueError(
                f"With batch_first={self.batch_first}, query, key and value must be {layout} or "
                f"(length, width), with widths {widths} and one length for key and value. They "
                f"are {query}, {key} and {value}.{locate()}"
            )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and query is key is value:
            return linear(query, packed, bias).chunk(3, dim=-1)
        separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        weights: Sequence[Any] = separate if packed is None else packed.chunk(3)
        biases = (None, None, None) if bias is None else bias.chunk(3)
        return list(map(linear, (query, key, value), weights, biases))

    def _split_heads(self, x: Tensor, extra: Tensor | None, length_axis: int) -> Tensor:
        """To (batch, heads, length, head_dim), with `extra` as one more position."""
        if extra is not None:
            shape = (*x.shape[:length_axis], 1, *x.shape[length_axis + 1 :])
            x = cat([x, extra.flatten().expand(shape)], dim=length_axis)
        order = (0, 2, 1, 3) if length_axis else (1, 2, 0, 3) if x.ndim == 3 else (1, 0, 2)
        return x.reshape(*x.shape[:-1], self.num_heads, self.head_dim).permute(order)

    def _joint_mask(
        self,
        query: Tensor,
        keys: int,
        attn_mask: Tensor | None,
        key_padding_mask: Tensor | None,
        is_causal: bool,
    ) -> Tensor | None:
        """One mask that broadcasts to (batch, heads, queries, keys), without the added keys."""
        *batch, heads, queries, _ = query.shape
        keys -= self.bias_k is not None
        masks = []
        if attn_mask is not None:
            allowed = [(queries, keys), (math.prod(batch) * heads, queries, keys)]
            mask = _checked_mask("attn_mask", attn_mask, allowed, query.device)
            masks.append(mask if mask.ndim == 2 else mask.reshape(*batch, heads, queries, keys))
        elif is_causal:
            masks.append(creation.ones(queries, keys, dtype=boolean, device=query.device).triu(1))
        if key_padding_mask is not None:
            mask = _checked_mask(
                "key_padding_mask", key_padding_mask, [(*batch, keys)], query.device
            )
            masks.append(mask.reshape(*batch, 1, 1, keys))
        if len(masks) < 2:
            return masks[0] if masks else None
        first, second = sorted(masks, key=lambda mask: mask.dtype is boolean)
        if first.dtype is boolean:
            return first.logical_or(second)
        return first.masked_fill(second, -math.inf) if second.dtype is boolean else first + second

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        p = self.dropout if self.training else 0.0
        if not need_weights:
            mask = ~mask if mask is not None and mask.dtype is boolean else mask
            return scaled_dot_product_attention(query, key, value, mask, dropout_p=p), None
        # Scaling first keeps the scores within float16's range for longer.
        scores = (query * self.head_dim**-0.5) @ key.transpose(-2, -1)
        if mask is not None:
            scores = scores.masked_fill(mask, -math.inf) if mask.dtype is boolean else scores + mask
        weights = dropout(scores.softmax(-1), p) if p else scores.softmax(-1)
        # A float32 mask has widened the weights of a half model.
        return (
            weights if weights.dtype is value.dtype else weights.to(value.dtype)
        ) @ value, weights

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}, batch_first={self.batch_first}"


def _checked_mask(name: str, given: Tensor, shapes: list[Shape], device: str) -> Tensor:
    mask = as_tensor(given, device)
    if mask.dtype.is_integer:
        raise TypeError(
            f"{name} must be boolean, True where attention is not allowed, or floating. For a mask "
            f"with 1 at real tokens and 0 at padding, pass mask == 0.{locate()}"
        )
    if mask.shape not in shapes:
        raise ValueError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, but has {mask.shape}. "
            f"Check batch_first too.{locate()}"
        )
    return mask

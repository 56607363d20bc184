"""What sequence models add: a table of embeddings, and attention."""

from amptutor.formats.dtypes import DType
from amptutor.frontend import Tensor, creation
from amptutor.frontend.dispatch import apply
from amptutor.frontend.grad_mode import no_grad
from amptutor.layers import init
from amptutor.layers.module import Module, empty_parameter
from amptutor.ops import attention, indexing
from amptutor.support.checks import check_flag, check_integer, check_number


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that the integers in `input` name. Row `padding_idx` is not trained."""
    return apply(indexing.embedding, index=input, weight=weight, padding_idx=padding_idx)


class Embedding(Module):
    """`embedding` as a layer. The table starts standard normal, with zeros in row `padding_idx`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings = check_integer("num_embeddings", num_embeddings, at_least=1)
        self.embedding_dim = check_integer("embedding_dim", embedding_dim, at_least=1)
        indexing.check_padding_index(padding_idx, num_embeddings)
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.weight = empty_parameter(num_embeddings, embedding_dim, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            table = self.weight.numpy()
            table[self.padding_idx] = 0
            with no_grad():
                self.weight.copy_(creation.tensor(table))

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(query @ key^T * scale + attn_mask) @ value, for shapes (..., heads, length, width).

    A boolean mask is True where attention is allowed; a floating one is added, and AMP never casts
    it. With `is_causal`, query i sees keys 0 to i. `scale` defaults to 1 / sqrt(width). With
    `enable_gqa`, each head of key and value serves a run of query heads. Dropout applies whenever
    `dropout_p` is above 0, so pass 0 when evaluating.
    """
    if enable_gqa:
        key, value = (_share_heads(shared, query) for shared in (key, value))
    drops = check_number("dropout_p", dropout_p, at_least=0, at_most=1) > 0
    return apply(
        attention.scaled_dot_product_attention,
        query=query,
        key=key,
        value=value,
        mask=attn_mask,
        is_causal=check_flag("is_causal", is_causal),
        scale=None if scale is None else check_number("scale", scale),
        dropout_p=dropout_p,
        **(creation.random_key() if drops else {"seed": None, "step": None, "stream": 0}),
    )


def _share_heads(shared: Tensor, query: Tensor) -> Tensor:
    if min(shared.ndim, query.ndim) < 3 or query.shape[-3] % shared.shape[-3]:
        raise ValueError(
            "With enable_gqa, the number of heads in key and value must divide that in query, "
            f"but got shapes {shared.shape} and {query.shape}."
        )
    return shared.repeat_interleave(query.shape[-3] // shared.shape[-3], dim=-3)

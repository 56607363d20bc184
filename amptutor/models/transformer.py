"""A pre-norm transformer block, and two small models made of it: for images and for tokens."""

from amptutor import nn
from amptutor.frontend import Tensor, creation
from amptutor.support.checks import check_integer


class SelfAttention(nn.Module):
    """Multi-head attention within sequences (N, length, width)."""

    def __init__(self, width: int, *, heads: int, causal: bool, dropout: float) -> None:
        super().__init__()
        if width % check_integer("heads", heads, at_least=1):
            raise ValueError(f"heads ({heads}) must divide width ({width}).")
        self.heads, self.causal, self.dropout = heads, causal, dropout
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        batch, length, width = x.shape
        packed = self.qkv(x).reshape(batch, length, 3, self.heads, width // self.heads)
        query, key, value = packed.permute(2, 0, 3, 1, 4).unbind()
        mixed = nn.functional.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=self.causal,
        )
        result: Tensor = self.out(mixed.transpose(1, 2).reshape(batch, length, width))
        return result


class TransformerBlock(nn.Module):
    """x + attention(norm(x)), then x + mlp(norm(x)), for sequences (N, length, width).

    With `causal`, a position sees only itself and earlier ones. `forward` also takes a mask, as
    `scaled_dot_product_attention` does.
    """

    def __init__(
        self, width: int, *, heads: int = 4, causal: bool = False, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = SelfAttention(width, heads=heads, causal=causal, dropout=dropout)
        self.norm2 = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(p=dropout)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.norm1(x), mask))
        hidden = nn.functional.gelu(self.fc1(self.norm2(x)))
        result: Tensor = x + self.dropout(self.fc2(hidden))
        return result


def _blocks(width: int, depth: int, heads: int, causal: bool, dropout: float) -> nn.Sequential:
    count = check_integer("depth", depth, at_least=1)
    return nn.Sequential(
        *(
            TransformerBlock(width, heads=heads, causal=causal, dropout=dropout)
            for _ in range(count)
        )
    )


class SmallTransformer(nn.Module):
    """Classifies square images (N, C, H, W), or flattened ones, read as sequences.

    Each row is a token, or with `patch_size` each square patch. Under AMP it passes 94% test
    accuracy on the digits after 300 batches of 32, with Adam at an lr of 0.005 and a cosine decay.
    """

    def __init__(
        self,
        *,
        in_channels: int = 1,
        image_size: int = 8,
        patch_size: int | None = None,
        num_classes: int = 10,
        width: int = 32,
        depth: int = 2,
        heads: int = 4,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.in_channels = check_integer("in_channels", in_channels, at_least=1)
        self.image_size = check_integer("image_size", image_size, at_least=1)
        if patch_size is not None and image_size % check_integer(
            "patch_size", patch_size, at_least=1
        ):
            raise ValueError(f"patch_size ({patch_size}) must divide image_size ({image_size}).")
        self.patch = (1, image_size) if patch_size is None else (patch_size, patch_size)
        pixels = self.patch[0] * self.patch[1]
        self.embed = nn.Linear(in_channels * pixels, width)
        self.position = nn.Parameter(creation.zeros(image_size**2 // pixels, width))
        nn.init.normal_(self.position, std=0.2)
        self.blocks = _blocks(width, depth, heads, causal=False, dropout=dropout)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        channels, size, (height, width) = self.in_channels, self.image_size, self.patch
        if x.shape[1:] not in ((channels, size, size), (channels * size * size,)):
            raise ValueError(
                f"Expected images of shape (batch, {channels}, {size}, {size}), but got {x.shape}. "
                "Make the model with their in_channels and image_size."
            )
        grid = x.reshape(len(x), channels, size // height, height, size // width, width)
        shape = (len(x), len(self.position), self.embed.in_features)
        tokens = self.embed(grid.permute(0, 2, 4, 1, 3, 5).reshape(shape)) + self.position
        logits: Tensor = self.head(self.norm(self.blocks(tokens)).mean(dim=1))
        return logits


class CausalTransformer(nn.Module):
    """From tokens (N, length) to logits (N, length, vocabulary_size) for each next token.

    For `cross_entropy`, flatten the first two dimensions of logits and labels.
    """

    def __init__(
        self,
        vocabulary_size: int,
        *,
        max_length: int = 64,
        width: int = 32,
        depth: int = 2,
        heads: int = 4,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary_size, width)
        self.position = nn.Embedding(max_length, width)
        self.blocks = _blocks(width, depth, heads, causal=True, dropout=dropout)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary_size)

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.ndim != 2 or tokens.shape[1] > self.position.num_embeddings:
            raise ValueError(
                f"Expected tokens of shape (batch, length), with a length of at most max_length "
                f"({self.position.num_embeddings}), but got {tokens.shape}."
            )
        x = self.embed(tokens) + self.position.weight[: tokens.shape[1]]
        logits: Tensor = self.head(self.norm(self.blocks(x)))
        return logits

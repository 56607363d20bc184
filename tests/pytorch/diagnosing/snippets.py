"""A few lines each of the code that people write, some sound in half precision and some not."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import arange, bfloat16, float16, nn, rand, randint, randn
from torch.utils.checkpoint import checkpoint

from tests.pytorch.diagnosing.failures import linear

OVERFLOW, PRECISION, HEALTHY = "forward_overflow", "precision_loss", "healthy"
BACKWARD = "backward_overflow"


class Net(nn.Module):
    def __init__(self, function, layer):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, *inputs):
        return self.function(self.layer, *inputs)


class Snippet(NamedTuple):
    function: Callable
    verdict: str
    dtype: torch.dtype
    make: Callable  # gives the layer, then the inputs
    has_half_weights: bool
    trains: bool
    scale: float | None

    @property
    def autocast(self):
        return None if self.has_half_weights else self.dtype

    def build(self):
        layer, *inputs = self.make()
        model = Net(self.function, layer).train(self.trains)
        if self.has_half_weights:
            model.to(self.dtype)
            inputs = [x.to(self.dtype) if x.is_floating_point() else x for x in inputs]
        return model, tuple(inputs)


SNIPPETS = {}


def plain(**options):
    return lambda: (linear(16, 16, **options), randn(32, 16))


def snippet(verdict, dtype, make=None, *, half=False, trains=False, scale=None):
    def register(function):
        found = Snippet(function, verdict, dtype, make or plain(), half, trains, scale)
        SNIPPETS[function.__name__] = found
        return function

    return register


@snippet(PRECISION, bfloat16, lambda: (linear(16, 16), randn(2048, 16)))
def rotary_angles_by_matmul(layer, x):
    angles = arange(len(x)).float()[:, None] @ (1e4 ** -(arange(16) / 16))[None]
    return layer(x) * angles.cos()


@snippet(PRECISION, bfloat16, lambda: (linear(16, 16), randn(1024, 16)), half=True)
def alibi_from_absolute_positions(layer, x):
    bias = 0.5 * arange(len(x), dtype=x.dtype)
    return (layer(x[-4:]) @ x.T / 4 + bias).softmax(-1) @ x


@snippet(OVERFLOW, float16, plain(std=2.0), half=True)
def lowest_mask_added_to_a_padded_row(layer, x):
    mask = torch.zeros(32, 32, dtype=x.dtype)
    mask[0] = torch.finfo(x.dtype).min
    return ((layer(x) @ x.T / 64 - 32 + mask).softmax(-1) @ x).mean(0)


@snippet(OVERFLOW, float16, half=True)
def normalizing_a_zero_row(layer, x):
    return F.normalize(layer(x) * (arange(32) > 0)[:, None], dim=1)


@snippet(OVERFLOW, float16, lambda: (linear(1, 4), randn(40_000, 1)), half=True, trains=True)
def dice_loss_of_many_pixels(layer, x):
    p, target = layer(x).sigmoid(), (x > 0).to(x.dtype)
    return 1 - 2 * (p * target).sum() / (p.sum() + target.sum())


@snippet(PRECISION, bfloat16, lambda: (linear(16, 16, bias=8.0), randn(128, 16)))
def nearest_code_by_expanding_the_square(layer, x):
    z, codes = layer(x).float(), layer(x.flip(1)).float()
    distances = z.square().sum(1, True) + codes.square().sum(1) - 2 * z @ codes.T
    return x[distances.argmin(1)]


@snippet(PRECISION, bfloat16, plain(bias=5.0), half=True)
def variance_as_a_difference(layer, x):
    h = layer(x)
    return (h * h).mean(1) - h.mean(1) * h.mean(1)


@snippet(OVERFLOW, float16)
def areas_of_boxes(layer, x):
    a, b = (600 * layer(x).sigmoid()).chunk(2, 1)
    overlap = torch.min(a, b)[:, 0] * torch.min(a, b)[:, 1]
    return overlap / (a[:, 0] * a[:, 1] + b[:, 0] * b[:, 1] - overlap)


@snippet("raises", bfloat16)
def fourier_transform(layer, x):
    return torch.fft.rfft(layer(x)).abs()


@snippet("raises", float16)
def matrix_inverse(layer, x):
    return torch.linalg.inv(layer(x).view(32, 4, 4) + 4 * torch.eye(4, dtype=layer(x).dtype))


@snippet("raises", float16)
def half_rows_put_into_float32(layer, x):
    merged = x.clone()
    merged[x[:, 0] > 0] = layer(x[x[:, 0] > 0])
    return merged


@snippet("raises", float16)
def experts_added_into_float32(layer, x):
    return torch.zeros_like(x).index_add_(0, arange(32), layer(x))


@snippet("raises", bfloat16)
def a_trip_through_numpy(layer, x):
    return torch.from_numpy(layer(x).detach().numpy()).exp()


@snippet("raises", float16)
def graph_attention_mask(layer, x):
    scores = layer(x)
    scores.masked_fill_(x > 1, -9e15)
    return scores.softmax(1)


@snippet(OVERFLOW, float16, half=True, trains=True)
def contrastive_loss_by_hand(layer, x):
    z = F.normalize(layer(x), dim=1)
    similarity = torch.exp(z @ z.roll(1, 0).T / 0.05)
    return -(similarity.diagonal() / similarity.sum(1)).log().mean()


@snippet("gradient_underflow", float16, trains=True)
def small_loss_with_no_scaler(layer, x):
    return 1e-6 * F.mse_loss(layer(x), x)


@snippet("scale_too_high", float16, trains=True, scale=65536.0)
def summed_loss(layer, x):
    return F.mse_loss(layer(x), x, reduction="sum")


@snippet(BACKWARD, bfloat16, plain(bias=20.0), trains=True)
def angular_margin(layer, x):
    z = F.normalize(layer(x), dim=1)
    cosine = (z @ z.flip(0).T).clamp(-1 + 1e-7, 1 - 1e-7)
    return F.cross_entropy(30 * (cosine.acos() + 0.5).cos(), arange(32))


@snippet(BACKWARD, float16, half=True, trains=True)
def root_of_squares_that_vanish(layer, x):
    return 100 * ((1e-3 * layer(x)).square() + 1e-12).sqrt().mean()


@snippet(PRECISION, bfloat16, lambda: (nn.Embedding(1000, 8), randint(300, 990, (64,))), half=True)
def ids_that_pass_through_a_float(layer, ids):
    return layer(ids.to(layer.weight.dtype).long())


@snippet(PRECISION, bfloat16, lambda: (nn.Embedding(1000, 8), torch.tensor([777])), half=True)
def one_id_that_passes_through_a_float(layer, ids):
    return layer(ids.to(layer.weight.dtype).long())


@snippet(PRECISION, bfloat16, lambda: (linear(2, 2), rand(1, 8, 8, 2), randn(1, 1, 512, 512)))
def sampling_a_large_image(layer, points, image):
    return F.grid_sample(image, layer(points).tanh(), align_corners=False)


@snippet(OVERFLOW, float16, plain(std=1e4))
def overflow_hidden_by_a_clamp_in_a_branch(layer, x):
    h = layer(x)
    if h.isinf().any():
        h = h.clamp(-64_000, 64_000)
    return F.layer_norm(h, (16,))


@snippet(OVERFLOW, float16, plain(std=1e4))
def overflow_hidden_by_nan_to_num(layer, x):
    return F.layer_norm(layer(x).nan_to_num(), (16,))


@snippet(OVERFLOW, float16, plain(std=1e4), trains=True, scale=1.0)
def a_loss_that_is_dropped_when_not_finite(layer, x):
    loss = 1e-4 * layer(x).float().abs().mean()
    return loss if math.isfinite(loss.item()) else 0 * layer.bias.sum()


@snippet(OVERFLOW, float16, plain(std=100.0), half=True)
def a_norm_that_passes_through_python(layer, x):
    h = layer(x)
    return h / math.sqrt((h * h).mean().item())


@snippet(PRECISION, bfloat16, plain(bias=1001.9, std=0.0))
def a_phase_that_passes_through_python(layer, x):
    return x * math.cos(layer(x).max().item())


@snippet(PRECISION, bfloat16, plain(bias=-7.0))
def an_epsilon_that_follows_the_dtype(layer, x):
    p = layer(x).sigmoid()
    return p.clamp(min=torch.finfo(p.dtype).eps).log()


@snippet(PRECISION, bfloat16, plain(bias=7.0))
def a_decay_that_rounds_to_one(layer, x):
    return layer(x).sigmoid().float() ** 1000


@snippet(PRECISION, bfloat16, lambda: (linear(4, 4, bias=1.0), randn(700, 4)))
def a_running_sum_in_a_loop(layer, x):
    rows = layer(x).unbind()
    total = rows[0].clone()
    for row in rows[1:]:
        total += row
    return total


@snippet(PRECISION, bfloat16, lambda: (linear(4, 4, bias=1.0), randn(4000, 4)))
def messages_to_a_hub(layer, x):
    h, target = layer(x), arange(len(x)) % 2
    ones = torch.ones(len(x), dtype=h.dtype)
    degree = torch.zeros(2, dtype=h.dtype).index_add(0, target, ones)
    return h.view(-1, 2, 4).sum(0) / degree[:, None]


@snippet(PRECISION, bfloat16, lambda: (linear(16, 64), randn(16, 512, 16)), half=True, trains=True)
def preference_loss_of_long_sequences(layer, x):
    totals = layer(x).log_softmax(-1)[..., 0].sum(1)
    return -F.logsigmoid(totals[:8] - totals[8:]).mean()


@snippet(OVERFLOW, float16, lambda: (linear(16, 16, std=1e-5), 1e5 * randn(32, 16)))
def raw_features(layer, x):
    return layer(x)


@snippet(PRECISION, float16, lambda: (linear(16, 16, std=1e-8, bias=0.0), randn(32, 16)))
def weights_under_the_smallest_half(layer, x):
    return 1e8 * layer(x).float()


@snippet(PRECISION, float16, lambda: (linear(16, 16), randn(32, 16)), half=True)
def a_product_of_probabilities(layer, x):
    likelihood = (0.5 * layer(x).sigmoid()).prod(1)
    return likelihood / (likelihood.sum() + 1e-7)


@snippet(PRECISION, bfloat16, lambda: (linear(16, 1, bias=2000.0), randn(64, 16)), trains=True)
def regression_to_large_targets(layer, x):
    return F.mse_loss(layer(x), 2000 + x[:, :1])


@snippet(PRECISION, bfloat16, plain(), trains=True)
def finite_differences(layer, x):
    slope = (layer(x + 1e-3).tanh() - layer(x).tanh()) / 1e-3
    return (slope - 1).square().mean()


@snippet(OVERFLOW, float16, lambda: (nn.Conv1d(4, 4, 1), 30 * randn(1, 4, 4096)), trains=True)
def gram_matrix(layer, x):
    h = layer(x)
    return F.l1_loss(h @ h.mT / 4096, torch.zeros(1, 4, 4))


@snippet(OVERFLOW, float16, plain(std=1e4), trains=True, scale=1.0)
def overflow_under_checkpointing(layer, x):
    h = checkpoint(lambda x: F.layer_norm(layer(x), (16,)), x, use_reentrant=False)
    return F.mse_loss(h, x)


@snippet(OVERFLOW, float16, plain(std=1e4), trains=True, scale=1.0)
def overflow_under_reentrant_checkpointing(layer, x):
    start = x.clone().requires_grad_()
    h = checkpoint(lambda x: F.layer_norm(layer(x), (16,)), start, use_reentrant=True)
    return F.mse_loss(h, x)


@snippet("raises", float16, plain(std=1e4))
def sampling_from_overflowed_logits(layer, x):
    return x[torch.multinomial(layer(x).softmax(-1), 1)[:, 0]]


@snippet("raises", float16, plain(bias=-20.0))
def a_deviation_that_becomes_zero(layer, x):
    return torch.distributions.Normal(x, layer(x).sigmoid()).entropy()


@snippet(OVERFLOW, float16, plain(std=2.0), trains=True, scale=1.0)
def squashed_gaussian(layer, x):
    action = layer(x).clamp(-7, 7).tanh()
    return -(1 - action * action + 1e-8).log().mean()


@snippet(OVERFLOW, float16, plain(std=1e4))
def classes_from_overflowed_logits(layer, x):
    return (2 * layer(x)).argmax(1)


@snippet(PRECISION, bfloat16, plain(bias=7.0), trains=True)
def a_gate_whose_slope_rounds_to_zero(layer, x):
    return (layer(x).sigmoid() * x).sum()


@snippet(
    PRECISION, bfloat16, lambda: (nn.Embedding(2, 4), randint(2, (8000,))), half=True, trains=True
)
def gradient_of_a_frequent_token(layer, ids):
    return (layer(ids).float() - 5).square().mean()


@snippet(PRECISION, bfloat16, lambda: (linear(1, 16), 1.7e3 + rand(32, 1)))
def timestamps(layer, t):
    h = layer(t)
    return h - h.mean(0)


@snippet(PRECISION, bfloat16, plain(bias=300.0))
def a_small_output_beside_a_large_one(layer, x):
    h = layer(x)
    return torch.cat([h, h.diff(dim=1)[:, :1]], 1)[:, -1]


@snippet(HEALTHY, float16, trains=True, scale=1024.0)
def masks_of_minus_infinity(layer, x):
    scores = (layer(x) @ x.T).masked_fill(torch.ones(32, 32).triu(1).bool(), -math.inf)
    return F.mse_loss(scores.softmax(-1) @ x, x)


@snippet(HEALTHY, float16, trains=True, scale=1024.0)
def the_lowest_number_as_a_mask(layer, x):
    scores = layer(x) @ x.T
    scores = scores.masked_fill(torch.ones(32, 32).triu(1).bool(), torch.finfo(scores.dtype).min)
    return F.mse_loss(scores.softmax(-1) @ x, x)


@snippet(HEALTHY, float16, half=True)
def a_padded_row_that_attends_to_nothing(layer, x):
    mask = torch.zeros(32, 32, dtype=x.dtype)
    mask[0] = torch.finfo(x.dtype).min
    return (layer(x) @ x.T / 4 + mask).softmax(-1) @ x


@snippet(HEALTHY, float16)
def masked_logits_as_the_output(layer, x):
    logits = layer(x)
    return logits.masked_fill(x > 1, torch.finfo(logits.dtype).min)


@snippet(HEALTHY, float16, plain(std=12.0), half=True)
def a_cube_that_tanh_saturates(layer, x):
    h = layer(x)
    return 0.5 * h * (1 + (0.8 * (h + 0.044715 * h**3)).tanh())


@snippet(HEALTHY, bfloat16, trains=True)
def noise_and_dropout(layer, x):
    h = layer(x)
    return F.mse_loss(F.dropout(h + torch.randn_like(h), 0.5), x)


@snippet(HEALTHY, bfloat16, trains=True)
def hard_gumbel_softmax(layer, x):
    return F.mse_loss(F.gumbel_softmax(layer(x), hard=True), x)


@snippet(HEALTHY, bfloat16, trains=True)
def sampled_actions(layer, x):
    policy = torch.distributions.Categorical(logits=layer(x))
    return -(policy.log_prob(policy.sample()) * x[:, 0]).mean()


@snippet(HEALTHY, bfloat16, trains=True)
def accuracy_for_the_log(layer, x):
    logits = layer(x)
    layer.accuracy = (logits.argmax(1) == x.argmax(1)).float().mean().item()
    return F.cross_entropy(logits, x.argmax(1))


@snippet(HEALTHY, bfloat16, trains=True)
def hardest_negatives(layer, x):
    distances = torch.cdist(layer(x), x)
    return F.relu(distances.diagonal() - distances.topk(3, largest=False).values.mean(1)).mean()


@snippet(HEALTHY, bfloat16, trains=True)
def fake_quantization(layer, x):
    h = layer(x)
    return F.mse_loss(h + ((8 * h).round() / 8 - h).detach(), x)


@snippet(HEALTHY, bfloat16, trains=True)
def spikes(layer, x):
    h = layer(x)
    return F.mse_loss((h > 0.5).to(h.dtype) + h.sigmoid() - h.sigmoid().detach(), x)


@snippet(PRECISION, bfloat16, lambda: (linear(16, 1, bias=7.0), randn(100, 16)))
def a_reranker_whose_scores_tie_at_one(layer, x):
    return layer(x).sigmoid()


@snippet(HEALTHY, bfloat16, trains=True)
def distilling_from_a_close_teacher(layer, x):
    with torch.no_grad():
        teacher = layer(x + 0.3 * x.flip(0)).softmax(1)
    return F.kl_div(layer(x).log_softmax(1), teacher, reduction="batchmean")


@snippet(HEALTHY, float16, trains=True, scale=1024.0)
def a_spectrum_in_float32(layer, x):
    return torch.fft.irfft(torch.fft.rfft(layer(x).float()) * 1j).square().mean()


@snippet(HEALTHY, float16, lambda: (nn.GRU(8, 8), randn(40, 4, 8)), trains=True, scale=1024.0)
def packed_sequences(layer, x):
    packed = nn.utils.rnn.pack_padded_sequence(x, [40, 30, 9, 2])
    return layer(packed)[1].square().mean()


@snippet(HEALTHY, float16, lambda: (linear(8, 6), randn(20, 2, 8)), trains=True, scale=256.0)
def connectionist_temporal_classification(layer, x):
    return F.ctc_loss(
        layer(x).log_softmax(2), torch.tensor([[1, 2, 2], [3, 4, 5]]), [20, 18], [3, 3]
    )


@snippet(
    HEALTHY, bfloat16, lambda: (nn.Embedding(9, 4, sparse=True), randint(9, (8,))), trains=True
)
def sparse_gradients(layer, ids):
    return (layer(ids) @ layer(ids).T).mean()


@snippet(
    HEALTHY, bfloat16, lambda: (nn.utils.spectral_norm(linear(8, 8)), randn(9, 8)), trains=True
)
def power_iteration(layer, x):
    return F.softplus(layer(x)).mean()


@snippet(
    HEALTHY,
    bfloat16,
    lambda: (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), randn(2, 9, 16)),
    half=True,
)
def the_fast_path_of_a_transformer(layer, x):
    return layer(x)


@snippet(HEALTHY, bfloat16, lambda: (linear(16, 1000), randn(256, 16)))
def logits_of_many_classes(layer, x):
    return layer(x)


@snippet(HEALTHY, bfloat16, lambda: (linear(16, 16), randn(256, 16)))
def probabilities_of_many_labels(layer, x):
    return (2 * layer(x)).sigmoid()


@snippet(
    HEALTHY,
    bfloat16,
    lambda: (nn.Conv1d(1, 2, 9), torch.linspace(0, 9, 512).sin().expand(16, 1, -1)),
)
def a_smooth_signal(layer, x):
    return layer(x)


@snippet(HEALTHY, bfloat16, lambda: (linear(16, 32), randn(64, 16)))
def greedy_choices(layer, x):
    return layer(x).argmax(1)


@snippet(HEALTHY, bfloat16, lambda: (linear(16, 1), randn(200, 16)), trains=True)
def the_hardest_examples(layer, x):
    losses = (layer(x) - x[:, :1]).square().flatten()
    return losses.sort(descending=True).values[:50].mean()


@snippet(HEALTHY, float16, trains=True, scale=1024.0)
def a_scale_that_passes_through_python(layer, x):
    h = layer(x)
    return F.mse_loss(h / h.abs().max().item(), x)


@snippet("not_amp", float16, trains=True, scale=1.0)
def a_row_that_is_masked_entirely(layer, x):
    return layer(x).masked_fill(x[:, :1] > 0, -math.inf).softmax(1).mean()


@snippet("not_amp", bfloat16, trains=True)
def the_root_of_zero(layer, x):
    return (layer(x).relu().sqrt() * (layer(x) * 0).sqrt()).mean()


def _normalized_through_python(h):
    return h / h.pow(2).sum().item() ** 0.5


def _large():
    return linear(16, 16, std=8.0), 8 * randn(32, 16)


@snippet(OVERFLOW, float16, _large, half=True)
def a_hidden_overflow_beside_a_padded_row(layer, x):
    h = _normalized_through_python(layer(x))
    mask = torch.zeros(32, 32, dtype=x.dtype)
    mask[0] = torch.finfo(x.dtype).min
    return (h @ h.T + mask).softmax(-1) @ h


@snippet(OVERFLOW, float16, _large, half=True)
def a_hidden_overflow_beside_noise(layer, x):
    return _normalized_through_python(layer(x)) + 1e-4 * torch.rand_like(x)


@snippet(HEALTHY, bfloat16, half=True)
def noise_that_depends_on_the_dtype(layer, x):
    return layer(x) + torch.rand_like(x)


@snippet(PRECISION, bfloat16, lambda: (linear(16, 16), randn(64, 16)), trains=True)
def a_hinge_that_rounding_switches_off(layer, x):
    return F.relu((layer(x)[:, 0] * 0.1 + 100) - 100.1).mean() + 10


@snippet(PRECISION, bfloat16, trains=True)
def a_clipped_ratio_of_long_sequences(layer, x):
    old = F.linear(x.double(), layer.weight.double(), layer.bias.double())[:, 0].float() - 40
    ratio, advantage = (layer(x)[:, 0] - 40 - old.detach()).exp(), x[:, 1]
    return -torch.min(ratio * advantage, ratio.clamp(0.95, 1.05) * advantage).mean()


@snippet(HEALTHY, bfloat16, lambda: (linear(16, 10, std=3.0), randn(256, 16)))
def a_classifier_that_is_sure_of_several_labels(layer, x):
    return layer(x).sigmoid()


@snippet(HEALTHY, bfloat16, lambda: (linear(16, 1, std=3.0), randn(256, 16)))
def a_binary_classifier_that_is_sure(layer, x):
    return layer(x).sigmoid()


@snippet(HEALTHY, bfloat16, lambda: (linear(16, 6, std=1.0), randn(256, 16)))
def actions_at_their_limits(layer, x):
    return layer(x).tanh()


@snippet(HEALTHY, bfloat16, lambda: (linear(16, 16), randn(256, 16)))
def detections_in_the_order_of_their_scores(layer, x):
    boxes = layer(x)
    return boxes[boxes[:, 0].argsort(descending=True)[:100]]

"""What values cannot show: that lowerings keep their layout, share work and use tensor cores."""

import numpy as np

import amptutor as flow
from amptutor import nn
from amptutor.ir.lowering import lower_program
from amptutor.kernels.primitives import Convolution, Map, Matmul, Reduce


def kernels_of_a_step(*layers, shape):
    model = nn.Sequential(*layers)
    sgd = flow.optim.SGD(model.parameters(), lr=0.1)
    graph = nn.TrainGraph(
        model, loss_fn=lambda x, y: (x * y).sum(), optimizer=sgd, amp=flow.float16
    )
    plan = graph.explain(np.ones(shape), flow.tensor(1.0))
    return lower_program(plan._step.compilation.program)[0].kernels  # before any fusion


def operands(kernel):
    loads = [step.operand for step in kernel.formula if step.function == "load"]
    return loads + [store.target for store in kernel.stores]


def test_images_stay_channels_last_between_convolutions():
    kernels = kernels_of_a_step(
        nn.Conv2d(in_channels=1, out_channels=8, kernel_size=1),
        nn.BatchNorm2d(num_features=8),
        nn.ReLU(),
        nn.MaxPool2d(kernel_size=3, stride=2, padding=1),
        nn.GroupNorm(num_groups=2, num_channels=8),
        nn.Maxout(groups=2),
        nn.AvgPool2d(kernel_size=2),
        nn.Conv2d(in_channels=4, out_channels=6, kernel_size=1),
        nn.AdaptiveAvgPool2d(output_size=1),
        shape=(3, 1, 12, 12),
    )
    assert sum(isinstance(kernel, Convolution) for kernel in kernels) == 5
    # A map's last axis is its target's innermost, so a larger stride there is a transposition.
    maps = [kernel for kernel in kernels if isinstance(kernel, Map) and kernel.shape]
    assert {operand.strides[-1] for kernel in maps for operand in operands(kernel)} == {0, 1}


def test_batch_norm_reduces_an_image_twice_forward_and_twice_backward():
    kernels = kernels_of_a_step(
        nn.Conv2d(in_channels=1, out_channels=8, kernel_size=1, bias=False),
        nn.BatchNorm2d(num_features=8),
        nn.Conv2d(in_channels=8, out_channels=2, kernel_size=1, bias=False),
        shape=(3, 1, 5, 5),
    )
    assert sum(isinstance(kernel, Reduce) and kernel.shape == (8, 75) for kernel in kernels) == 4


def test_attention_makes_six_products_of_half_operands():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.inputs = nn.ParameterList(flow.randn(2, 3, 5, 4) for _ in range(3))

        def forward(self, mask):
            attend = nn.functional.scaled_dot_product_attention
            return attend(*self.inputs, attn_mask=mask, dropout_p=0.1, is_causal=True)

    products = [k for k in kernels_of_a_step(Attention(), shape=(5, 5)) if isinstance(k, Matmul)]
    assert [product.left.buffer.dtype for product in products] == [flow.float16] * 6

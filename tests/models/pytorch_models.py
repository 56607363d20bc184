"""The example models, written again in PyTorch."""

import math

import torch
from torch import nn
from torch.nn import functional as F


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(64, 32), nn.Linear(32, 32), nn.Linear(32, 10)

    def forward(self, x):
        return self.fc3(self.fc2(self.fc1(x).relu()).relu())


def convolution(inputs, outputs, size, *, stride=1, bias=False):
    return nn.Conv2d(inputs, outputs, size, stride=stride, padding=size // 2, bias=bias)


class SmallCNN(nn.Module):
    def __init__(self, *, in_channels=1, num_classes=10):
        super().__init__()
        self.conv1, self.bn1 = convolution(in_channels, 16, 3), nn.BatchNorm2d(16)
        self.conv2, self.bn2 = convolution(16, 32, 3, stride=2), nn.BatchNorm2d(32)
        self.conv3, self.bn3 = convolution(32, 32, 3, stride=2), nn.BatchNorm2d(32)
        self.fc = nn.Linear(32, num_classes)

    def forward(self, x):
        for conv, norm in ((self.conv1, self.bn1), (self.conv2, self.bn2), (self.conv3, self.bn3)):
            x = norm(conv(x)).relu()
        return self.fc(x.mean(dim=(2, 3)))


class MaxoutNet(nn.Module):
    def __init__(self, *, in_channels=1, num_classes=10, groups=2):
        super().__init__()
        self.conv1 = convolution(in_channels, 16 * groups, 3, bias=True)
        self.conv2 = convolution(16, 32 * groups, 3, bias=True)
        self.fc = nn.Linear(128, num_classes)

    def forward(self, x):
        x = self.conv1(x).unflatten(1, (16, -1)).max(dim=2).values
        x = self.conv2(F.max_pool2d(x, kernel_size=2)).unflatten(1, (32, -1)).max(dim=2).values
        return self.fc(F.adaptive_max_pool2d(x, output_size=2).flatten(start_dim=1))


class Block(nn.Module):
    """With attention spelled out, so that it shares nothing with ours."""

    def __init__(self, width, *, heads, causal):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norm1 = nn.LayerNorm(width)
        projections = {"qkv": nn.Linear(width, 3 * width), "out": nn.Linear(width, width)}
        self.attention = nn.ModuleDict(projections)
        self.norm2 = nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        parts = self.attention.qkv(self.norm1(x)).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)) for part in parts)
        scores = torch.einsum("bihd,bjhd->bhij", query, key) / math.sqrt(key.shape[-1])
        if self.causal:
            scores = scores + torch.full_like(scores, -math.inf).triu(diagonal=1)
        mixed = torch.einsum("bhij,bjhd->bihd", scores.softmax(dim=-1), value)
        x = x + self.attention.out(mixed.flatten(start_dim=2))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


def blocks(width, *, depth, heads, causal):
    return nn.Sequential(*(Block(width, heads=heads, causal=causal) for _ in range(depth)))


class SmallTransformer(nn.Module):
    def __init__(self, *, in_channels=1, image_size=8, patch_size=None, width=32, depth=2, heads=4):
        super().__init__()
        self.patch = (patch_size, patch_size) if patch_size else (1, image_size)
        self.embed = nn.Linear(in_channels * math.prod(self.patch), width)
        self.position = nn.Parameter(torch.zeros(image_size**2 // math.prod(self.patch), width))
        self.blocks = blocks(width, depth=depth, heads=heads, causal=False)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x):
        tokens = F.unfold(x, kernel_size=self.patch, stride=self.patch).mT
        return self.head(self.norm(self.blocks(self.embed(tokens) + self.position)).mean(dim=1))


class CausalTransformer(nn.Module):
    def __init__(self, *, vocabulary_size):
        super().__init__()
        self.embed, self.position = nn.Embedding(vocabulary_size, 32), nn.Embedding(64, 32)
        self.blocks = blocks(32, depth=2, heads=4, causal=True)
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, vocabulary_size)

    def forward(self, tokens):
        x = self.embed(tokens) + self.position(torch.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x)))


class Residual(nn.Module):
    def __init__(self, inputs, layers):
        """`layers` lists (channels, kernel size, stride)."""
        super().__init__()
        self.pairs, channels = [], inputs
        for number, (outputs, size, stride) in enumerate(layers, start=1):
            conv, norm = (
                convolution(channels, outputs, size, stride=stride),
                nn.BatchNorm2d(outputs),
            )
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", norm)
            self.pairs.append((conv, norm))
            channels = outputs
        stride = max(stride for *_, stride in layers)
        self.downsample = nn.Sequential()
        if stride > 1 or inputs != channels:
            projection = convolution(inputs, channels, 1, stride=stride)
            self.downsample.extend([projection, nn.BatchNorm2d(channels)])

    def forward(self, x):
        branch = x
        for number, (conv, norm) in enumerate(self.pairs):
            branch = norm(conv(branch.relu() if number else branch))
        return (branch + self.downsample(x)).relu()


class ResNet(nn.Module):
    def __init__(self, depths, *, bottleneck, in_channels=3, num_classes=1000):
        super().__init__()
        self.conv1, self.bn1 = convolution(in_channels, 64, 7, stride=2), nn.BatchNorm2d(64)
        channels = 64
        for stage, depth in enumerate(depths):
            width, residuals = 64 * 2**stage, nn.Sequential()
            for position in range(depth):
                stride = 2 if stage and not position else 1
                layers = [(width, 3, stride), (width, 3, 1)]
                if bottleneck:
                    layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                residuals.append(Residual(channels, layers))
                channels = layers[-1][0]
            self.add_module(f"layer{stage + 1}", residuals)
        self.fc = nn.Linear(channels, num_classes)

    def forward(self, x):
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu(), kernel_size=3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean(dim=(2, 3)))


def ResNet18(**settings):
    return ResNet([2, 2, 2, 2], bottleneck=False, **settings)


def ResNet50(**settings):
    return ResNet([3, 4, 6, 3], bottleneck=True, **settings)

"""Residual networks (He and others, 2015), with torchvision's layout and state-dict names."""

from collections.abc import Sequence

from amptutor import nn
from amptutor.frontend import Tensor


def _convolution(inputs: int, outputs: int, kernel_size: int, stride: int = 1) -> nn.Conv2d:
    padding = kernel_size // 2
    layer = nn.Conv2d(inputs, outputs, kernel_size, stride=stride, padding=padding, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    projection = _convolution(inputs, outputs, kernel_size=1, stride=stride)
    return nn.Sequential(projection, nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    """Two 3 x 3 convolutions, added to the input."""

    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _convolution(inputs, width, kernel_size=3, stride=stride)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _convolution(width, width, kernel_size=3)
        self.bn2 = nn.BatchNorm2d(width)
        self.downsample = _shortcut(inputs, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn1(self.conv1(x)).relu()
        total: Tensor = self.bn2(self.conv2(branch)) + self.downsample(x)
        return total.relu()


class Bottleneck(nn.Module):
    """A 3 x 3 convolution between two 1 x 1 ones that narrow and widen, added to the input."""

    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = width * self.expansion
        self.conv1 = _convolution(inputs, width, kernel_size=1)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _convolution(width, width, kernel_size=3, stride=stride)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = _convolution(width, outputs, kernel_size=1)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn1(self.conv1(x)).relu()
        branch = self.bn2(self.conv2(branch)).relu()
        total: Tensor = self.bn3(self.conv3(branch)) + self.downsample(x)
        return total.relu()


class ResNet(nn.Module):
    """A stem, four stages of `depths` blocks that each halve the image, and a classifier."""

    def __init__(
        self,
        block: type[BasicBlock | Bottleneck],
        depths: Sequence[int],
        *,
        in_channels: int,
        num_classes: int,
    ) -> None:
        super().__init__()
        self.conv1 = _convolution(in_channels, 64, kernel_size=7, stride=2)
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(kernel_size=3, stride=2, padding=1)

        def stage(inputs: int, width: int, depth: int, stride: int) -> nn.Sequential:
            first = block(inputs, width, stride=stride)
            rest = (block(width * block.expansion, width, stride=1) for _ in range(depth - 1))
            return nn.Sequential(first, *rest)

        self.layer1 = stage(64, 64, depths[0], stride=1)
        self.layer2 = stage(64 * block.expansion, 128, depths[1], stride=2)
        self.layer3 = stage(128 * block.expansion, 256, depths[2], stride=2)
        self.layer4 = stage(256 * block.expansion, 512, depths[3], stride=2)
        self.avgpool = nn.AdaptiveAvgPool2d(output_size=1)
        self.fc = nn.Linear(512 * block.expansion, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)).relu())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        logits: Tensor = self.fc(self.avgpool(x).flatten(start_dim=1))
        return logits


class ResNet18(ResNet):
    """ResNet-18: 11,689,512 parameters with the default arguments."""

    def __init__(self, *, in_channels: int = 3, num_classes: int = 1000) -> None:
        super().__init__(BasicBlock, [2, 2, 2, 2], in_channels=in_channels, num_classes=num_classes)


class ResNet50(ResNet):
    """ResNet-50: 25,557,032 parameters with the default arguments."""

    def __init__(self, *, in_channels: int = 3, num_classes: int = 1000) -> None:
        super().__init__(Bottleneck, [3, 4, 6, 3], in_channels=in_channels, num_classes=num_classes)

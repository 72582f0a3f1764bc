"""Our networks and augmentation, and ResNet-18, as a PyTorch user would write them."""

import math

import torch
import torch.nn.functional as F
from torch import nn

CLASS_COUNT = 43


class Scale(nn.Module):
    def __init__(self, gain, offset=0.0):
        super().__init__()
        self.gain, self.offset = gain, offset

    def forward(self, x):
        return x * self.gain + self.offset


def create_lenet():
    return nn.Sequential(
        Scale(0.8 / 255, 0.1),
        *(nn.Conv2d(3, 6, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        nn.Flatten(),
        *(
            nn.Linear(400, 120),
            nn.ReLU(),
            nn.Linear(120, 84),
            nn.ReLU(),
            nn.Linear(84, CLASS_COUNT),
        ),
    )


def create_cnn(convs, dense, dropout):
    layers, inputs = [Scale(1 / 255)], 3
    for width, count in zip((32, 64, 128), convs, strict=True):
        for _ in range(count):
            layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(True), nn.BatchNorm2d(width)]
            inputs = width
        layers.append(nn.MaxPool2d(2))
    head = nn.Linear(128 * 36, dense), nn.ReLU(), nn.Dropout(dropout), nn.Linear(dense, CLASS_COUNT)
    return nn.Sequential(*layers, nn.Flatten(), *head)


def create_gaussian_matrix(size, sigma):
    indices = torch.arange(size, device=sigma.device)
    return torch.softmax(-0.5 * ((indices[:, None] - indices) / sigma) ** 2, -1)


class ConvBlock(nn.Module):
    def __init__(self, inputs, outputs, pool=False):
        super().__init__()
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        pooling = nn.MaxPool2d(2) if pool else nn.Identity()
        self.layers = nn.Sequential(conv, pooling, nn.BatchNorm2d(outputs), nn.ReLU(True))

    def forward(self, x):
        y = self.layers(x)
        return x + y if x.shape == y.shape else y


class SignNet(nn.Module):
    def __init__(self, widths, size):
        super().__init__()
        self.register_buffer("blur", create_gaussian_matrix(size, torch.tensor(size / 8)))
        blocks = []
        for stage, (inputs, width) in enumerate(zip((12, *widths), widths, strict=False)):
            blocks += [ConvBlock(inputs, width, stage > 0), ConvBlock(width, width)]
        head = nn.Linear(widths[-1] * (size >> (len(widths) + 1)) ** 2, CLASS_COUNT)
        self.layers = nn.Sequential(*blocks, nn.MaxPool2d(2), nn.Flatten(), head, Scale(0.15))

    def forward(self, x):
        x = torch.log(x + 4)
        x = x - self.blur @ x.mean(1, keepdim=True) @ self.blur.T
        contrast = (self.blur @ (x * x).mean(1, keepdim=True) @ self.blur.T + 1e-6).sqrt()
        x = F.pixel_unshuffle(x / (contrast + 0.3 * contrast.mean((2, 3), keepdim=True)), 2)
        return self.layers(x.contiguous(memory_format=torch.channels_last))


def augment_batch(x, labels, mirror_map, strength, size, zoom):
    n = len(x)
    samples = 2 * torch.rand(24, n, device=x.device) - 1
    is_mirrored = (samples[0] < 0) & (mirror_map[labels] >= 0)
    scale, aspect, angle, shear, shift_x, shift_y = strength * samples[1:7]
    cos, sin = (zoom * (1 + 0.15 * scale) * f(0.2 * angle) for f in (torch.cos, torch.sin))
    scale_x, scale_y = (1 + 0.1 * aspect) * torch.where(is_mirrored, -1, 1), 1 - 0.1 * aspect
    pose = [cos * scale_x, cos * scale_x * 0.1 * shear - sin * scale_y, 0.1 * shift_x]
    pose += [sin * scale_x, sin * scale_x * 0.1 * shear + cos * scale_y, 0.1 * shift_y]
    grid = F.affine_grid(torch.stack(pose, 1).view(n, 2, 3), (n, 3, size, size), False)
    x = F.grid_sample(x, grid, padding_mode="border", align_corners=False)

    d = samples[7:, :, None, None, None]
    grid_x = (torch.arange(size, device=x.device) + 0.5) / size * 2 - 1
    grid_y = grid_x[:, None]
    is_covered = (d[0] < -1 / 3) & ((grid_y - 0.8 * d[1]).abs() < strength * 0.4 * d[2].abs())
    is_covered = is_covered & ((grid_x - 0.8 * d[3]).abs() < strength * 0.2 * d[4].abs())
    x = torch.where(is_covered, 255 * d[5] ** 2, x)
    sigmas = (d[6] < 0) * d[7:9].abs() * strength * size / 20 + 1e-3
    x = create_gaussian_matrix(size, sigmas[0]) @ x @ create_gaussian_matrix(size, sigmas[1]).mT
    distance = (math.pi * d[9]).cos() * grid_x + (math.pi * d[9]).sin() * grid_y - 0.7 * d[10]
    gain = torch.where(d[11] < -1 / 3, (1.3 * strength * d[12]).exp(), 1)
    x = x * (1 + (gain - 1) * (0.5 + 6 * distance).clamp(0, 1))
    x = x * (strength * (0.5 * d[13] + 0.2 * torch.cat(list(d[14:17]), 1))).exp()
    return x.clamp(0, 255), torch.where(is_mirrored, mirror_map[labels], labels)


class ResidualBlock(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        stride = width // inputs
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return (y + self.downsample(x)).relu_()


class ResNet18(nn.Module):
    """Its layers are named as timm's are, so that timm's weights load."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(ResidualBlock(max(64, width // 2), width), ResidualBlock(width, width))
            for width in (64, 128, 256, 512)
        )
        self.head = nn.Linear(512, CLASS_COUNT)
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406])[:, None, None])
        self.register_buffer("std", 255 * torch.tensor([0.229, 0.224, 0.225])[:, None, None])

    def forward(self, x):
        x = F.max_pool2d(self.bn1(self.conv1((x - self.mean) / self.std)).relu_(), 3, 2, 1)
        return self.head(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def load_pretrained_resnet():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    network = ResNet18()
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    result = network.load_state_dict(weights, strict=False)
    assert set(result.missing_keys) == {"head.weight", "head.bias", "mean", "std"}, result
    return network

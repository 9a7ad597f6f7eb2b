"""Your own model and data: a small ResNet, on images of bars at four angles.

    peerfl run --nodes 4 --model examples/own_model.py:model --dataset examples/own_model.py:data

Nothing here knows of peerfl.
"""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.body(x))


def model() -> nn.Module:
    stem = [nn.Conv2d(1, 8, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)]
    return nn.Sequential(*stem, Block(8), Block(8), *head)


def bars(count: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (count,), generator=generator)
    angle = labels.view(-1, 1, 1, 1) * torch.pi / 4
    phase = torch.rand(count, 1, 1, 1, generator=generator) * 2 * torch.pi
    y, x = torch.meshgrid(torch.arange(12), torch.arange(12), indexing="ij")
    images = torch.sin(x * angle.cos() + y * angle.sin() + phase)
    return TensorDataset(images + 1.5 * torch.randn(images.shape, generator=generator), labels)


def data(rank: int, nodes: int) -> tuple[TensorDataset, TensorDataset]:
    """This node's training and test sets."""
    return bars(512, seed=rank + 1), bars(1000, seed=0)

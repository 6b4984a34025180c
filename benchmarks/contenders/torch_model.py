"""`classic` and its data in PyTorch."""

import numpy as np
import torch
from torch import nn


class Classic(nn.Sequential):
    def __init__(self) -> None:
        stack: list[nn.Module] = []
        for input_channels, output_channels in ((1, 32), (32, 64), (64, 128)):
            # Pooling before the ReLU is the same function, and quicker.
            stack += [
                nn.Conv2d(input_channels, output_channels, 3, padding=1),
                nn.MaxPool2d(2, ceil_mode=True),
                nn.ReLU(),
                nn.Dropout(0.3),
            ]
        super().__init__(*stack, nn.Flatten(), nn.Linear(2048, 625), nn.ReLU(), nn.Dropout(0.5), nn.Linear(625, 10))
        self.to(memory_format=torch.channels_last)


def load_batches(path: str, steps: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    data = np.load(path)
    images, labels = torch.tensor(data["x_train"][:, None] / 255).float(), torch.tensor(data["y_train"]).long()
    return list(zip(images.split(100), labels.split(100), strict=True))[:steps]

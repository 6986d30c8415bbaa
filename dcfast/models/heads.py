"""The projection head that whitening and coloring both use."""

from torch import nn

from dcfast.config.schema import HeadSettings


def projection_head(inputs: int, settings: HeadSettings) -> nn.Sequential:
    # No biases: each layer's output is standardised, so their gradient would be rounding noise.
    head = nn.Sequential()
    hidden = settings.hidden_width or settings.width
    for _ in range(settings.layers - 1):
        head.extend(
            [nn.Linear(inputs, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU(inplace=True)]
        )
        inputs = hidden
    return head.append(nn.Linear(inputs, settings.width, bias=False))

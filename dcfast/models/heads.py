"""The heads that the methods and coloring put on an encoder."""

from torch import nn

from dcfast.config.methods import HeadSettings


def projection_head(
    inputs: int, settings: HeadSettings, *, norm: bool = True, activation: type[nn.Module] = nn.ReLU
) -> nn.Sequential:
    # No bias where the output is standardised next: its gradient would be rounding noise.
    head = nn.Sequential()
    hidden = settings.hidden_width or settings.width
    for _ in range(settings.layers - 1):
        head.append(nn.Linear(inputs, hidden, bias=not norm))
        head.extend([nn.BatchNorm1d(hidden) if norm else nn.Identity(), activation()])
        inputs = hidden
    return head.append(nn.Linear(inputs, settings.width, bias=not norm))


def prediction_head(width: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(width, hidden, bias=False),
        nn.BatchNorm1d(hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, width),
    )

"""The heads that the methods and coloring put on an encoder."""

from typing import Annotated

from pydantic import Field
from torch import nn

from dcfast.errors import UserError
from dcfast.settings import Section

MAX_WIDTH = 65_536
Width = Annotated[int, Field(ge=2, le=MAX_WIDTH, description="The head's output width.")]
HiddenWidth = Annotated[
    int | None,
    Field(ge=2, le=MAX_WIDTH, description="The width of its hidden layers. Unset, the output's."),
]
Layers = Annotated[
    int,
    Field(ge=0, le=8, description="Its linear layers, with BatchNorm and ReLU between. 0 is none."),
]
PredictorWidth = Annotated[
    int, Field(ge=2, le=MAX_WIDTH, description="The predictor's hidden width.")
]


class HeadSettings(Section):
    width: Width = 2048
    hidden_width: HiddenWidth = None
    layers: Layers = 3


def projection_head(
    inputs: int, settings: HeadSettings, *, norm: bool = True, activation: type[nn.Module] = nn.ReLU
) -> nn.Sequential:
    if not settings.layers:
        if settings.width != inputs:
            raise UserError(
                f"A head of 0 layers gives what it takes, so its width must be {inputs}, and not "
                f"{settings.width}. Change method.width or coloring.width, or their layers."
            )
        return nn.Sequential()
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

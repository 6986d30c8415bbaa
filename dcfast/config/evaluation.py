"""The settings that judge an encoder. None of them changes what is trained."""

from typing import Literal

from dcfast.config.section import Section, setting


class EvalSettings(Section):
    knn: bool = setting(
        True, "Score kNN before and after pre-training, and probe during it.", free=True
    )
    probe_every: int | None = setting(
        None,
        "Steps between online probes. 0: never. Unset, a twentieth of the run and at least 200.",
        ge=0,
        free=True,
    )
    steps: int | None = setting(
        None, "The steps of a trained evaluation. Unset, its protocol's.", ge=1, free=True
    )
    protocol: Literal["fast", "paper"] = setting(
        "fast",
        "The linear probe: a sweep over learning rates, or the paper's 500 epochs.",
        free=True,
    )
    label_fraction: float = setting(
        1.0, "The share of each class's labels that an evaluation may use.", gt=0, le=1, free=True
    )

"""The settings of the training loop, which every stage shares."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dcfast.settings import (
    EVALUATIONS,
    PRETRAIN,
    RUN,
    TRAINED_EVALUATIONS,
    UNFROZEN_EVALUATIONS,
    OptionalLocation,
    Positive,
    Section,
    setting,
)

SMALLEST_VIEW = 16
Decay = Annotated[float, Field(ge=0, lt=1)]
OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {
    "lars": {"lr": 0.3, "weight_decay": 1e-4},
    "adamw": {"lr": 1e-3, "weight_decay": 0.05},
    "muon": {"lr": 4e-3, "weight_decay": 0.05},
    "sgd": {"lr": 0.03, "weight_decay": 1e-4},
}


class TrainSettings(Section):
    read_by = RUN | UNFROZEN_EVALUATIONS

    epochs: int = setting(
        100,
        "Passes over the training images. With 0, a run only solves for its adapter.",
        PRETRAIN | {"linear", "finetune"},
        ge=0,
    )
    warmup_epochs: float = setting(
        10.0, "The learning rate rises for this long, or for half the run.", PRETRAIN, ge=0
    )
    batch_size: int = setting(
        256, "Images in a step, over all ranks.", RUN | TRAINED_EVALUATIONS, ge=2
    )
    micro_batch_size: int = setting(
        0, "Images held in memory at once, over all ranks. 0 is the whole batch.", ge=0
    )
    view_size: int | None = setting(
        None,
        "The short side of the full views, where that is less than `data.image_size`'s.",
        RUN,
        ge=SMALLEST_VIEW,
    )
    start_size: int | None = setting(
        None,
        "Progressive resizing: views start with this side, and grow each quarter of the run.",
        PRETRAIN,
        ge=SMALLEST_VIEW,
    )
    frozen_batchnorm: bool = setting(
        False,
        "The encoder's BatchNorm keeps the statistics that `model.weights` came with.",
        PRETRAIN,
    )
    recalibrate_batchnorm: bool = setting(
        False, "At the end, take BatchNorm's statistics from 2,048 unaugmented images.", PRETRAIN
    )
    frozen_stages: float = setting(
        0.0,
        "The share of the encoder's stages, from the first, whose weights are not trained.",
        PRETRAIN,
        ge=0,
        lt=1,
    )
    activation_checkpointing: bool = setting(
        False,
        "Recompute the encoder's blocks in the backward pass, to save memory.",
        resumable=True,
    )
    precision: Literal["auto", "fp32", "bf16"] = setting(
        "auto",
        "`auto` is bf16 autocast on a GPU that has it. It is fp32 elsewhere, and for images of "
        "more than 8 bits.",
        resumable=True,
    )

    @model_validator(mode="after")
    def _micro_batches_fill_the_batch(self) -> Self:
        size = self.micro_batch_size
        if size and (size < 2 or self.batch_size % size):
            raise ValueError(
                f"micro_batch_size is {size}, but must be at least 2 "
                f"and divide batch_size, which is {self.batch_size}"
            )
        return self


class OptimizerSettings(Section):
    read_by = PRETRAIN | UNFROZEN_EVALUATIONS

    name: Literal["lars", "adamw", "muon", "sgd"] = setting(
        "lars", "Switching it by a flag brings that optimiser's defaults for this whole section."
    )
    lr: Positive = setting(
        0.3,
        "The peak learning rate at a batch of 256. Unset, AdamW takes 0.001, Muon 0.004 and "
        "SGD 0.03.",
        derived=True,
    )
    encoder_lr_scale: float = setting(
        1.0,
        "The encoder's learning rate, as a share of the heads'. Unset, 0.1 with `model.weights`.",
        PRETRAIN,
        derived=True,
        ge=0,
    )
    batch_power: float = setting(
        1.0, "The peak learning rate is `lr` × (batch size / 256) to this power.", ge=0, le=1
    )
    weight_decay: float = setting(
        1e-4,
        "It never applies to biases and norms. Unset, AdamW and Muon take 0.05.",
        derived=True,
        ge=0,
    )
    decay_embeddings: bool = setting(
        False, "Also decay what a timm model exempts, such as its position embeddings."
    )
    momentum: float = setting(0.9, "The momentum of LARS, SGD and Muon.", ge=0, lt=1)
    betas: tuple[Decay, Decay] | None = setting(
        None, "AdamW's β₁ and β₂, also beside Muon. Unset, `momentum` and 0.999."
    )
    newton_schulz_steps: int = setting(
        5, "The rounds in which Muon evens an update's singular values.", ge=1, le=5
    )
    eta: Positive = setting(0.02, "LARS's trust coefficient.")
    clip: bool = setting(True, "Keep each tensor's LARS rate under the global learning rate.")
    loss_scale: Positive = setting(
        1.0,
        "Multiplies the gradient, and not the logged loss. Unset, LARS and SGD take 0.1 for "
        "VICReg, and about 1 over the first loss for Barlow Twins.",
        derived=True,
    )


class EngineSettings(Section):
    read_by = RUN | {"linear", "finetune"}

    zero_stage: int = setting(
        0, "DeepSpeed's ZeRO stage.", RUN | UNFROZEN_EVALUATIONS, ge=0, le=3, resumable=True
    )
    kernels: Literal["auto", "triton", "torch", "reference"] = setting(
        "auto", "The back end of the losses, E's accumulator and the augmentation.", resumable=True
    )
    compile: bool | None = setting(
        None,
        "`torch.compile` the networks. Unset, it is on for a long stage on one GPU.",
        resumable=True,
    )
    cuda_graph: bool | None = setting(
        None, "Hold the step in a CUDA graph. Unset, it is on for one GPU.", resumable=True
    )
    rendezvous: OptionalLocation = setting(
        None,
        "A shared folder where several nodes meet. Unset, they meet at `MASTER_ADDR`.",
        RUN | EVALUATIONS,
        resumable=True,
    )


class CheckpointSettings(Section):
    read_by = RUN | TRAINED_EVALUATIONS

    every_minutes: Positive = setting(10.0, "The longest time between checkpoints.", resumable=True)
    every_steps: int = setting(
        0, "Also save at multiples of this. 0 is never.", ge=0, resumable=True
    )
    keep: int = setting(2, "How many are kept. The older ones are spares.", ge=2, resumable=True)

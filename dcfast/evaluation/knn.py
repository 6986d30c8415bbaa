"""Weighted nearest-neighbour classification by cosine similarity (Wu et al., 2018)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dcfast.evaluation.features import extract_features
from dcfast.evaluation.labelled import Labelled, accuracy, scoring_splits
from dcfast.evaluation.session import Session
from dcfast.evaluation.stored_features import frozen_features
from dcfast.models.spec import EncoderSpec
from dcfast.runtime.world import World
from dcfast_loaders import Dataset

NEIGHBOURS = 20
TEMPERATURE = 0.07
PROTOCOL = f"kNN on frozen features: cosine, k = {NEIGHBOURS}, temperature {TEMPERATURE}"
SIMILARITIES_AT_ONCE = 1 << 26


def knn_votes(
    queries: Tensor, bank: Tensor, bank_labels: Tensor, classes: int, world: World
) -> Tensor:
    """Each query's weighted votes by class. Ranks have the same queries and a share of the bank."""
    queries, bank = (F.normalize(rows.to(world.device)) for rows in (queries, bank))
    nearest = [
        (part @ bank.T).topk(min(NEIGHBOURS, len(bank)))
        for part in queries.split(max(1, SIMILARITIES_AT_ONCE // max(1, len(bank))))
    ]
    similarities = torch.cat([found.values for found in nearest]).cpu()
    labels = bank_labels[torch.cat([found.indices for found in nearest]).cpu()]
    similarities, labels = (world.gather_rows(rows.T).T for rows in (similarities, labels))
    best = similarities.topk(min(NEIGHBOURS, similarities.shape[1]))
    weights = (best.values / TEMPERATURE).exp()
    return torch.zeros(len(queries), classes).scatter_add_(
        1, labels.gather(1, best.indices), weights
    )


def knn_top1(
    network: nn.Module, spec: EncoderSpec, data: Dataset, world: World, *, workers: int | None
) -> float | None:
    """The accuracy in percent, or None for images without labels."""
    splits = scoring_splits(data)
    if splits is None:
        return None
    bank, queries = (extract_features(network, spec, s, world, workers=workers) for s in splits)
    queries = queries.gathered(world)
    votes = knn_votes(queries.values, bank.values, bank.labels(splits[0]), len(data.classes), world)
    return accuracy(votes, queries.labels(splits[1]))["top1"]


def evaluate_knn(session: Session, data: Labelled) -> dict[str, Any]:
    world = session.world
    bank, queries = frozen_features(session, data.train, data.test)
    share = bank[world.rank :: world.size]
    votes = knn_votes(
        queries.values, share.values, share.labels(data.train), len(data.classes), world
    )
    return {"protocol": PROTOCOL, **accuracy(votes, queries.labels(data.test))}

"""Weighted nearest-neighbour classification by cosine similarity (Wu et al., 2018)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dcfast.evaluation.features import extract_features
from dcfast.models.spec import EncoderSpec
from dcfast.runtime.world import World
from dcfast_loaders import Dataset, Split

NEIGHBOURS = 20
TEMPERATURE = 0.07
HELD_OUT_SHARE = 0.2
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


def knn_splits(data: Dataset) -> tuple[Split, Split] | None:
    """The bank and the queries. With no labelled validation split, a fixed fifth is held out."""
    if data.train.labels is None or len(data.classes) < 2:
        return None
    if data.val is not None and data.val.labels is not None:
        return data.train, data.val
    order = np.random.RandomState(0).permutation(len(data.train))
    held_out = max(1, round(HELD_OUT_SHARE * len(order)))
    return data.train.subset(np.sort(order[held_out:])), data.train.subset(
        np.sort(order[:held_out])
    )


def knn_top1(
    network: nn.Module, spec: EncoderSpec, data: Dataset, world: World, *, workers: int | None
) -> float | None:
    """The accuracy in percent, or None for images without labels."""
    splits = knn_splits(data)
    if splits is None:
        return None
    bank, queries = (extract_features(network, spec, s, world, workers=workers) for s in splits)
    queries = queries.gathered(world)
    votes = knn_votes(queries.values, bank.values, bank.labels(splits[0]), len(data.classes), world)
    return 100 * int((votes.argmax(1) == queries.labels(splits[1])).sum()) / len(votes)

"""Weighted nearest-neighbour classification by cosine similarity (Wu et al., 2018)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dcfast.evaluation.accuracy import Predictions, classification_scores
from dcfast.evaluation.context import Evaluation
from dcfast.evaluation.features import BLOCK_ROWS, Features, frozen_features
from dcfast.evaluation.labelled import Labelled
from dcfast.runtime.console import track
from dcfast.runtime.world import World
from dcfast_kernels.torch_products import product
from dcfast_loaders import to_device

NEIGHBOURS = 20
TEMPERATURE = 0.07
PROTOCOL = f"kNN on frozen features: cosine, k = {NEIGHBOURS}, temperature {TEMPERATURE}"
# The bank crosses to a GPU once for each block of queries, so those are larger there.
GPU_QUERY_ROWS = 8192


def knn_votes(
    queries: Tensor, bank: Tensor, bank_labels: Tensor, classes: int, world: World
) -> Tensor:
    """Each query's weighted votes by class. Ranks have the same queries and a share of the bank.

    The bank streams past the queries a block at a time, and is never copied whole.
    """
    device = world.device
    queries = F.normalize(queries.to(device))
    similarities = queries.new_empty(len(queries), 0)
    labels = torch.empty(len(queries), 0, dtype=torch.int64, device=device)
    for rows, known in zip(bank.split(BLOCK_ROWS), bank_labels.split(BLOCK_ROWS), strict=True):
        block = product(queries, F.normalize(to_device(rows, device)).T)
        found = _nearest(block, to_device(known, device).expand_as(block))
        similarities, labels = _nearest(
            torch.cat([similarities, found[0]], 1), torch.cat([labels, found[1]], 1)
        )
    similarities, labels = _nearest(*(world.all_gather_rows(r.T).T for r in (similarities, labels)))
    weights = (similarities.cpu() / TEMPERATURE).exp()
    return torch.zeros(len(queries), classes).scatter_add_(1, labels.cpu(), weights)


def _nearest(similarities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    best = similarities.topk(min(NEIGHBOURS, similarities.shape[1]))
    return best.values, labels.gather(1, best.indices)


def knn_predictions(bank: Features, queries: Features, data: Labelled, world: World) -> Predictions:
    """`bank` and `queries` are this rank's shares of the training and the test images."""
    known, classes = bank.labels(data.train), len(data.classes)
    rows = GPU_QUERY_ROWS if world.device.type == "cuda" else BLOCK_ROWS
    blocks = track(queries.gathered_blocks(world, rows), "kNN", -(-len(data.test) // rows))
    votes = (
        (knn_votes(block.values, bank.values, known, classes, world), block.labels(data.test))
        for block in blocks
    )
    # Every rank has already seen every query.
    return Predictions.from_scores(votes, World())


def evaluate_knn(evaluation: Evaluation, data: Labelled) -> dict[str, Any]:
    bank, queries = frozen_features(evaluation, data.train, data.test)
    predictions = knn_predictions(bank, queries, data, evaluation.world)
    return {"protocol": PROTOCOL, **classification_scores(predictions, data.classes)}

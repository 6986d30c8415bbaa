"""Which stages, views and target suit these images, by cross-validation on a sample of them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dcfast.adapting.solve import Choice, Moments, Rows, Shares, Solver
from dcfast.config.schema import AdapterSettings
from dcfast.data import each_class
from dcfast.evaluation.knn import knn_votes
from dcfast.models.adapter import Block
from dcfast.runs.comparison import LABELS_PER_CLASS
from dcfast.runtime.world import World
from dcfast_kernels import Backend

FOLDS = 3
# Besides the encoder's own features. Judging more blocks would slow every trial.
JUDGED_COLUMNS = 1024
# Fewer images than this span too few directions to do without the encoder's own features.
FEW_IMAGES = 500
FEWEST_TO_CHOOSE = 4 * FOLDS
# Light enough for handwriting, and heavy enough for most of what turns give elsewhere.
USUAL_TURNS = 0.3
TURNS = (0.0, USUAL_TURNS, 1.5)
OWN = Shares(0.0, 0.0, 1.0)
NEIGHBOURS = 5
PROBES, PROBE_RIDGE = 4, 0.5


class Fold:
    """An adapter's parts from the other folds' images, and the features that they give to all."""

    def __init__(self, rows: Rows, held: Tensor, solver: Solver, mean: Tensor) -> None:
        self.held, self._solver, self._centred = held, solver, rows.pooled.cpu() - mean.float()

    def features(self, choice: Choice) -> Tensor:
        return self._centred @ torch.cat(self._solver.parts(choice), 1).float()


def choose(
    rows: Rows, labels: Tensor, blocks: Sequence[Block], settings: AdapterSettings, backend: Backend
) -> tuple[Choice, bool]:
    """The choice, and whether labels took part in it. `labels` has -1 where there is none."""
    has_teacher = rows.teacher.shape[1] > 0
    new, familiar, others = _candidates(len(rows), has_teacher, settings)
    if len(rows) < FEWEST_TO_CHOOSE:
        return familiar, False
    folds = list(_folds(rows, blocks, settings.rank, backend))
    choice = familiar if has_teacher and _is_familiar(rows, folds, new) else new
    known = labels[labels >= 0]
    if len(known) < FEWEST_TO_CHOOSE or len(known.unique()) < 2:
        return choice, False
    hits = {each: _hits(each, folds, labels) for each in dict.fromkeys([new, familiar, *others])}
    best = max(hits, key=lambda each: float(hits[each].mean()))
    gains = hits[best] - hits[choice]
    # With few labels the best of many is often luck, so it must win by a standard error.
    return best if gains.mean() > gains.std() / len(gains) ** 0.5 else choice, True


def _candidates(
    images: int, has_teacher: bool, settings: AdapterSettings
) -> tuple[Choice, Choice, list[Choice]]:
    """The choice for images that are new to the weights, that for familiar ones, and the rest."""
    few, turns = images < FEW_IMAGES, USUAL_TURNS if settings.turns is None else settings.turns
    new = Shares(0.7, 0.15, 0.15) if few else Shares(0.8, 0.2, 0.0)
    familiar = Shares(0.0, 0.2, 0.8) if few else Shares(0.0, 0.7, 0.3)
    between = Shares(0.4, 0.4, 0.2)
    if not has_teacher:  # Nothing then tells the two kinds apart, so one choice must suit both.
        new, familiar, between = Shares(0.5, 0.0, 0.5), OWN, Shares(1.0, 0.0, 0.0)
    others = [Choice(OWN, 0.0, "late")]
    for shares in (new, between):
        others.append(Choice(shares, turns, "late"))
        tried = TURNS if settings.turns is None else [turns]
        others += [Choice(shares, each, "early") for each in tried]
    return Choice(new, turns, "early"), Choice(familiar, 0.0, "late"), others


def _folds(rows: Rows, blocks: Sequence[Block], rank: int, backend: Backend) -> Iterator[Fold]:
    ends = list(accumulate(block.width for block in blocks))
    ends = [end for end in ends if end <= blocks[0].width + JUDGED_COLUMNS]
    places = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    narrow = rows.cut(torch.arange(len(rows)), ends[-1])
    for fold in range(FOLDS):
        held = places % FOLDS == fold
        moments = Moments.of(rows.cut(~held, ends[-1]), backend)
        yield Fold(narrow, held, Solver(moments, blocks[: len(ends)], rank), moments.mean)


def _is_familiar(rows: Rows, folds: Sequence[Fold], new: Choice) -> bool:
    """Whether the encoder's own features find better neighbours than the invariant ones do.

    The teachers are the judge, so this needs no label.
    """
    teacher = F.normalize(rows.teacher.cpu())

    def likeness(fold: Fold, shares: Shares) -> float:
        features, held = F.normalize(fold.features(new._replace(shares=shares))), fold.held
        nearest = (features[held] @ features[~held].T).topk(NEIGHBOURS).indices
        return float((teacher[held] @ teacher[~held].T).gather(1, nearest).sum())

    invariant = Shares(1.0, 0.0, 0.0)
    return sum(likeness(fold, OWN) - likeness(fold, invariant) for fold in folds) > 0


def _hits(choice: Choice, folds: Sequence[Fold], labels: Tensor) -> Tensor:
    """For each labelled image, the mean of its accuracy by kNN and by probes on a few labels."""
    hits, known, classes = torch.zeros(len(labels)), labels >= 0, int(labels.max()) + 1
    for fold in folds:
        features, asked, taught = fold.features(choice), fold.held & known, ~fold.held & known
        if asked.any() and taught.any():
            problem = features[asked], features[taught], labels[taught], classes
            by_knn = knn_votes(*problem, World()).argmax(1) == labels[asked]
            by_probes = _few_label_answers(*problem) == labels[asked]
            hits[asked] = (by_knn + by_probes.float().mean(0)) / 2
    return hits[known]


def _few_label_answers(queries: Tensor, bank: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Ridge regression stands in for the scores' logistic one, which is far slower."""
    answers = []
    for draw in range(PROBES):
        by_class = each_class(labels.numpy(), draw)
        drawn = np.concatenate([rows[:LABELS_PER_CLASS] for rows in by_class])
        centre, targets = bank[drawn].mean(0), F.one_hot(labels[drawn], classes).float()
        centred = bank[drawn] - centre
        gram = centred @ centred.T
        gram.diagonal().add_(PROBE_RIDGE * gram.diagonal().mean() + 1e-12)
        weights = centred.T @ torch.linalg.solve(gram, targets - targets.mean(0))
        answers.append(((queries - centre) @ weights).argmax(1))
    return torch.stack(answers)

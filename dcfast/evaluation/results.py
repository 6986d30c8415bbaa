"""Results, as `TASK.json`, and their classifiers. The newest never replaces a different one."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dcfast.artifacts.files import check_stamp, digest, load_tensors, stamp, write_bytes, write_json
from dcfast.config.loading import read_json
from dcfast.errors import DamagedFile, UserError
from dcfast.evaluation.accuracy import interval
from dcfast.evaluation.labelled import A_FIFTH, scored_on
from dcfast.export.classifier_file import Classifier, save_classifier, weights_digest
from dcfast.runs.upgrades import IMPLIED_FIT, as_first_named
from dcfast_loaders import locked

log = logging.getLogger(__name__)

TASKS = ("knn", "linear", "finetune", "detect", "segment")
SCORES = {
    "top1": "top-1",
    "top5": "top-5",
    "balanced_accuracy": "balanced accuracy",
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "box_ap": "box AP",
    "box_ap50": "box AP50",
    "box_ap75": "box AP75",
    "mask_ap": "mask AP",
    "mask_ap50": "mask AP50",
    "mask_ap75": "mask AP75",
}


def pretraining_note(share: float | None) -> str:
    """What follows a score's name where pre-training saw this share of the scored images."""
    if not share:
        return ""
    return " on pre-training images" if share >= 1 else " on a mix of new and pre-training images"


def scores_in_words(result: Mapping[str, Any]) -> str:
    where = pretraining_note((result.get("seen_in_pretraining") or 0) / result.get("images", 1))
    words: list[str] = []
    for key, name in SCORES.items():
        if key in result:
            bounds = result.get(f"{key}_interval")
            interval = " (95% interval {:.1f}–{:.1f})".format(*bounds) if bounds else ""
            words.append(f"{name}{'' if words else where} {result[key]:.2f}{interval}")
    return ", ".join(words)


def result_id(task: str, encoder: str, data: str, settings: Mapping[str, Any]) -> str:
    """It stands for all that a result depends on. `encoder` and `data` are their digests."""
    return digest(task, encoder, data, as_first_named(settings))


def save_result(
    folder: Path, result: Mapping[str, Any], classifier: Classifier | None = None
) -> Path:
    task = result["task"]
    path = folder / f"{task}.json"
    # Two evaluations of one encoder may finish together.
    with locked(folder / ".lock"):
        if classifier:
            _store_classifier(path.with_suffix(".safetensors"), classifier, result["id"])
        if path.exists() and (earlier := _id_of(path)) != result["id"]:
            aside = folder / f"{task}-{earlier}.json"
            write_bytes(aside, path.read_bytes())
            log.info("The earlier result, of other data or settings, is kept as %s.", aside)
        write_json(path, {**stamp("evaluation"), **result})
        (folder / f"{task}-{result['id']}.json").unlink(missing_ok=True)
    return path


def _store_classifier(path: Path, classifier: Classifier, identity: str) -> None:
    """An earlier one takes its result's ID. Training twice can give one ID two sets of weights."""
    new = identity, weights_digest(classifier.tensors)
    if path.exists() and (earlier := _classifier_id(path)) != new:
        aside = path.with_stem(f"{path.stem}-{earlier[0]}")
        if earlier[0] == identity or (aside.exists() and _classifier_id(aside) != earlier):
            aside = aside.with_stem(f"{aside.stem}-{earlier[1]}")
        path.replace(aside)
        log.info("The earlier classifier is kept as %s.", aside)
    save_classifier(path, classifier, identity)
    twin = path.with_stem(f"{path.stem}-{identity}")
    if twin.exists() and _classifier_id(twin) == new:
        twin.unlink()


def _classifier_id(path: Path) -> tuple[str, str]:
    """Its result's ID and its weights' digest. Any other file is known by its bytes."""
    with suppress(UserError):
        tensors, record = load_tensors(path, "classifier")
        if str(record.get("id", "")).isalnum():
            return record["id"], weights_digest(tensors)
    contents = digest(path.read_bytes())
    return contents, contents


def read_results(folder: Path) -> list[dict[str, Any]]:
    results = []
    for task in TASKS:
        for path in [*folder.glob(f"{task}.json"), *sorted(folder.glob(f"{task}-*.json"))]:
            try:
                results.append(_read(path))
            except DamagedFile as error:
                log.warning("%s It is left out.", error)
    return results


def _read(path: Path) -> dict[str, Any]:
    result = read_json(path)
    check_stamp(path, result, "evaluation")
    described = all(key in result for key in ("task", "protocol", "images", "data", "settings"))
    numeric = all(isinstance(result.get(key, 0), int | float) for key in SCORES)
    counted = described and isinstance(result["images"], int) and result["images"] > 0
    if not (counted and numeric and str(result.get("id", "")).isalnum()):
        raise DamagedFile(f"{path} is damaged: a part of the result is missing.")
    if "data.eval_crop" in result["settings"]:
        result["settings"].setdefault("data.fit", IMPLIED_FIT)
    return result if "balanced_accuracy" in result else _completed(result)


def _completed(result: dict[str, Any]) -> dict[str, Any]:
    """A result of release 0.1, with what follows from the figures that it has."""
    if "top1" not in result:
        return result
    if result.get("classes", 6) <= 5:
        result.pop("top5", None)
    for key in {"top1", "top5"} & result.keys():
        result[f"{key}_interval"] = interval(result[key], result["images"])
    if result.get("scored_on") == A_FIFTH:
        own, unseen = result.get("transfer") is False, result["settings"].get("data.hold_out")
        seen = (0 if unseen else result["images"]) if own else None
        result["seen_in_pretraining"] = seen
        result["scored_on"] = scored_on(A_FIFTH, seen, result["images"])
    return result


def _id_of(path: Path) -> str:
    with suppress(DamagedFile):
        return _read(path)["id"]
    return digest(path.read_bytes())

"""What the files of an earlier release's run mean today. Each is upgraded as it is read.

No other file knows an old run format. A finished run's files are never rewritten.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dcfast.artifacts.files import FORMAT_VERSIONS, digest
from dcfast.config.keys import bound_settings, flatten
from dcfast.config.loading import Tables, build_config, dotted, read_toml
from dcfast.data import TODAY, ListingRules
from dcfast.models.spec import EncoderSpec
from dcfast_loaders import PixelFormat, Split

CURRENT = FORMAT_VERSIONS["run"]
IMPLIED_FIT = "crop"
# For each format, what its runs did in place of the settings that later ones brought.
IMPLIED_SETTINGS: dict[int, dict[str, Any]] = {2: {"data.fit": IMPLIED_FIT, "adapter.rank": 0}}
IMPLIED_SETTINGS[1] = IMPLIED_SETTINGS[2] | {
    "coloring.scale_weight": False,
    "method.auto_views": 1,
    "optimizer.batch_power": 1.0,
    "optimizer.decay_embeddings": True,
    "target.inputs": "plain",
    "target.min_steps": 0,
    "target.rank": 0,
    "target.require_signal": "never",
}
# Format 2 resized every image alike, whatever the teacher's own filter was.
IMPLIED_OF_TEACHER = {2: {"interpolation": "bicubic"}}
# The entries of `run.json` that say what a run is.
BINDING = ("settings", "data_fingerprint", "scoring_fingerprint", "weights_digest")
UNFAIR_BASELINE = (
    "This is no baseline. Release 0.1 scored it before BatchNorm had seen any image, which alone "
    "can cost tens of points"
)


def implied_settings(version: int, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those that apply to a run with the `stored` settings, by dotted key."""
    implied = dict(IMPLIED_SETTINGS.get(version, {}))
    if stored.get("method.correlation") != "auto":  # Only that variant of Barlow Twins reads it.
        implied.pop("method.auto_views", None)
    return implied


def kept_by_study(versions: Iterable[int]) -> dict[str, Any]:
    """A study that an earlier release began goes on as that did, so that all its runs compare."""
    return dict(IMPLIED_SETTINGS[2]) if any(version <= 2 for version in versions) else {}


def upgrade_settings(tables: Tables, version: int) -> None:
    """The tables of a run's `config.toml`, in place."""
    if version == 1:  # It stored the folder's first location, and the flag that stopped the run.
        for name in ("dir", "stop_after_steps"):
            tables.get("run", {}).pop(name, None)
    for key, value in implied_settings(version, dotted(tables)).items():
        section, name = key.split(".")
        tables.setdefault(section, {}).setdefault(name, value)


def upgrade_record(record: dict[str, Any], settings_file: Path) -> dict[str, Any]:
    version = record["format_version"]
    record = {"began_in_format": version} | record
    if version == 1:
        return record | _record_from_settings(settings_file)
    if version == 2 and isinstance(record.get("settings"), dict):
        # Its checkpoints carry a name for the settings as they were, before any was added.
        record.setdefault("pretrain_checkpoint", {"run": checkpoint_name(record), "step": 0})
        record["settings"] = IMPLIED_SETTINGS[2] | record["settings"]
    return record


def _record_from_settings(path: Path) -> dict[str, Any]:
    """Format 1 kept its settings only in the editable file, and no more than one fingerprint."""
    tables = read_toml(path) if path.exists() else {}
    upgrade_settings(tables, 1)
    settings = flatten(build_config(tables, {"run.dir": path.parent}))
    return {
        "settings": bound_settings(settings),
        "sources": {"data.root": settings["data.root"], "model.weights": None},
        "scoring_fingerprint": None,
        "weights_digest": None,
        "is_partial": True,
    }


def checkpoint_name(record: Mapping[str, Any]) -> str:
    return digest(*(record.get(key) for key in (*BINDING, "target_digest")))


def listing_rules(version: int) -> ListingRules:
    """A run goes on with the samples, and the held-out fifth, that it began with."""
    return TODAY if version >= 3 else ListingRules(revision=version, stratifies=False)


def is_fingerprint_of(fingerprint: str, split: Split, version: int) -> bool:
    return fingerprint == split.fingerprint or (
        version == 1 and fingerprint == split.format_1_fingerprint
    )


def as_first_named(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Settings or a spec, less what format 2 implied, so that their digest is the stored one."""
    implied = {"data.fit": IMPLIED_FIT, "fit": IMPLIED_FIT, "train.view_size": None}
    return {k: v for k, v in entries.items() if k not in implied or v != implied[k]}


def teacher_as_first_named(spec: EncoderSpec) -> dict[str, Any]:
    is_implied = spec.format == PixelFormat(revision=1)
    return as_first_named(spec.model_dump(exclude={"pixel_format"} if is_implied else None))


def upgrade_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has bare scores, and its score before training is no baseline."""
    if "knn" in summary:
        return summary
    unfair = summary.get("knn_top1_untrained")
    return summary | {"knn": None, "knn_top1_untrained": None, "unfair_baseline": unfair}

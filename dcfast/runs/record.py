"""`run.json`: what a run was made from, and what it has noted since."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dcfast.artifacts.files import check_stamp
from dcfast.config.keys import FIELDS, flatten
from dcfast.config.loading import build_config, read_json
from dcfast.data import ListingRules
from dcfast.errors import DamagedFile, UserError
from dcfast.models.spec import StoredFormat
from dcfast.runs import upgrades
from dcfast_loaders import Split


class NotedCheckpoint(BaseModel):
    run: str
    """The name that the stage's checkpoints carry."""
    step: int


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")

    began_in_format: int
    settings: dict[str, Any]
    """Those that may not change, by dotted key."""
    sources: dict[str, str | None]
    """Where the images and the starting weights lay."""
    data_fingerprint: str
    scoring_fingerprint: str | None
    weights_digest: str | None
    program: dict[str, str] = {}
    """The transform and the optimiser that a program gave, in words."""
    pixel_format: StoredFormat | None = None
    target_digest: str | None = None
    teacher_digest: str | None = None
    teacher_features: str | None = None
    adapted_features: str | None = None
    adapter: dict[str, Any] | None = None
    """What was chosen for it."""
    seconds: dict[str, float] = {}
    """Of the passes that are no steps, by name."""
    start_scores: dict[str, Any] | None = None
    target_checkpoint: NotedCheckpoint | None = None
    pretrain_checkpoint: NotedCheckpoint | None = None
    is_partial: bool = Field(False, exclude=True)
    """Its file notes no checkpoint, E or validation split, and `settings` could be edited."""

    @property
    def listing_rules(self) -> ListingRules:
        return upgrades.listing_rules(self.began_in_format)

    @property
    def implied_keys(self) -> list[str]:
        """The settings that its release lacked, and so its own command cannot have named."""
        return list(upgrades.implied_settings(self.began_in_format, self.settings))

    @property
    def implied_of_teacher(self) -> dict[str, Any]:
        return upgrades.IMPLIED_OF_TEACHER.get(self.began_in_format, {})

    def saved_step(self, stage: str) -> int:
        """The step of the stage's latest checkpoint, whether or not it is still there."""
        noted = self._noted(stage)
        return noted.step if noted else 0

    def checkpoint_name(self, stage: str) -> str:
        # Once it is noted it is kept, or it would change with each setting that a release adds.
        if noted := self._noted(stage):
            return noted.run
        # The target stage outlives a change to the settings of pre-training.
        return self.data_fingerprint if stage == "target" else upgrades.checkpoint_name(dict(self))

    def _noted(self, stage: str) -> NotedCheckpoint | None:
        return self.target_checkpoint if stage == "target" else self.pretrain_checkpoint

    def trained_on(self, split: Split) -> bool:
        return upgrades.is_fingerprint_of(self.data_fingerprint, split, self.began_in_format)

    def every_setting(self) -> dict[str, Any]:
        """With today's defaults for any that it lacks, and nothing from `config.toml`."""
        try:
            return flatten(build_config({}, self.settings | self.sources | {"run.dir": "."}))
        except UserError as error:  # An outside method's settings may have been edited since.
            raise UserError(f"The run's recorded settings no longer fit. {error}") from None


def read_record(path: Path, settings_file: Path) -> Record:
    stored = read_json(path)
    check_stamp(path, stored, "run")
    try:
        record = Record.model_validate(upgrades.upgrade_record(stored, settings_file))
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["type"] == "missing":
            raise DamagedFile(f"{path} is damaged: it lacks '{fault['loc'][0]}'.") from None
        raise DamagedFile(f"{path} has a damaged {fault['loc'][0]} ({fault['msg']}).") from None
    except TypeError as error:
        raise DamagedFile(f"{path} has a damaged pixel_format ({error}).") from None
    _require_known(record.settings, path, stored.get("made_by"))
    return record


def _require_known(settings: Mapping[str, Any], path: Path, made_by: object) -> None:
    # A method's own settings are known only where that method is installed.
    for key in sorted(settings):
        if key not in FIELDS and not key.startswith("method."):
            raise UserError(
                f"{path} has the setting {key}, from {made_by}, which this release does not know: "
                "upgrade dcfast."
            )

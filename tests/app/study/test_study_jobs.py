"""Which processes a study starts, and on which cards."""

from types import SimpleNamespace

import pytest
import torch

from dcfast.errors import UserError
from dcfast.study import jobs


@pytest.fixture
def started(monkeypatch):
    """Each process that would start, as its cards and its words."""
    found = []

    def start(words, env, **options):
        found.append((env["CUDA_VISIBLE_DEVICES"], " ".join(words)))
        return SimpleNamespace(poll=lambda: 0)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7,2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(jobs.subprocess, "Popen", start)
    return found


@pytest.mark.parametrize(
    ("at_once", "ranks", "cards"), [(4, 1, ["5", "7", "2", "5"]), (1, 2, ["5,7"] * 4)]
)
def test_a_study_keeps_to_the_visible_cards(started, tmp_path, at_once, ranks, cards):
    list(jobs.run_jobs([jobs.Job("run", [["train"]], tmp_path / "log")] * 4, at_once, ranks))
    assert [own for own, _ in started] == cards
    assert not any("--num_gpus" in words for _, words in started)


def test_more_ranks_than_visible_cards_are_refused(started):
    with pytest.raises(UserError, match="only 3 GPUs"):
        list(jobs.run_jobs([], 1, 4))


def test_a_job_s_commands_run_in_turn_before_the_next_job_s(started, tmp_path):
    two = [jobs.Job(name, [["train", name], ["eval", name]], tmp_path / name) for name in "ab"]
    assert list(jobs.run_jobs(two, 1, 1)) == [(job, None) for job in two]
    commands = [words.partition("-m dcfast ")[2] for _, words in started]
    assert commands == ["train a", "eval a", "train b", "eval b"]

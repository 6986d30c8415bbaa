"""The rows of a summary's `comparison`: one for each encoder's role and each measure."""

from collections.abc import Mapping
from typing import Any

from dcfast.methods.method import MOST_TEACHERS

LABELS_PER_CLASS = 5
MEASURES = {"knn": "kNN", "few_labels": f"linear probe, {LABELS_PER_CLASS} labels a class"}
TEACHERS = {"teacher": "the teacher"}
TEACHERS |= {f"teacher_{number}": f"teacher {number}" for number in range(2, MOST_TEACHERS + 1)}
# What the run made on its way.
OF_THE_RUN = {"closed_form": "the start with an adapter", "backbone": "the result's backbone alone"}
ROLES = {
    "start": "the start",
    "own_size": "the start at its own size",
    "first_start": "the first run's start",
    **TEACHERS,
    **OF_THE_RUN,
}

Rows = dict[str, dict[str, Any]]


def rows_by_role(comparison: Mapping[str, Any]) -> dict[str, Rows]:
    rows = {
        role: {name: row for name in MEASURES if (row := comparison.get(row_key(role, name)))}
        for role in ROLES
    }
    return {role: own for role, own in rows.items() if own}


def row_key(role: str, measure: str) -> str:
    return measure if role == "start" else f"{role}_{measure}"

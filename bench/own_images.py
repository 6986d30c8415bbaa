"""Put a finished `dcfast study own_images` into bench/figures.json."""

import argparse
import json
from pathlib import Path

from dcfast.runs.comparison import MEASURES, rows_by_role
from figures import record


def figures_of(summary):
    rows = rows_by_role(summary["comparison"])
    scores = {role: [own[m]["start"] for m in MEASURES] for role, own in rows.items()}
    scores["result"] = [rows["start"][measure]["end"] for measure in MEASURES]
    return scores | {
        "images": summary["knn"]["images"],
        "pixels": summary["encoders"]["result"]["image_size"],
        "milliseconds": {role: own["milliseconds"] for role, own in summary["encoders"].items()},
        "seconds": summary["seconds"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of the images, as the table shows it")
    parser.add_argument("study", type=Path, help="the study's folder, on the machine that ran it")
    asked = parser.parse_args()
    for path in sorted(asked.study.glob("*/seed-*/summary.json")):
        key = {"data": asked.name, "arm": path.parents[1].name, "seed": path.parent.name}
        record("default run's scores", key, figures_of(json.loads(path.read_bytes())))


if __name__ == "__main__":
    main()

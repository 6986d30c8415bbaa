"""Training on long strips with the subject at either end, and on copies made square by hand.

PYTHONPATH=tests python bench/strips_by_hand.py
"""

import argparse
import logging
import tempfile
from pathlib import Path

from PIL import Image

import dcfast
from support.strips import write_strips


def squashed(strip: Image.Image) -> Image.Image:
    side = round((strip.height * strip.width) ** 0.5)
    return strip.resize((side, side), Image.Resampling.BICUBIC)


ARMS = {
    "strips": (None, {}),
    "squashed by hand": (squashed, {}),
    "strips, with data.fit crop": (None, {"data.fit": "crop"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    seeds = parser.parse_args().seeds
    logging.basicConfig(level=logging.WARNING)

    print("| images | seed | kNN before | kNN after | 5 labels before | 5 labels after |")
    print("|---" * 6 + "|")
    for name, (by_hand, settings) in ARMS.items():
        with tempfile.TemporaryDirectory() as folder:
            images = write_strips(Path(folder, "images"), train=12, val=50, by_hand=by_hand)
            for seed in seeds:
                run = Path(folder, str(seed))
                own = {"run.seed": seed, "adapter.rank": 0, **settings}
                summary = dcfast.pretrain(images, run, settings=own)
                rows = (summary["comparison"][measure] for measure in ("knn", "few_labels"))
                cells = [f"{row[when]:.1f}" for row in rows for when in ("start", "end")]
                print(f"| {name} | {seed} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

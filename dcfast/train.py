"""What a launcher starts: `deepspeed dcfast/train.py --cfg r18_in1k.toml`."""

import sys

from dcfast.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])

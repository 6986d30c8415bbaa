"""The `dcfast` command. Each command imports torch only when it runs, so `--help` is instant."""

import os
import sys
import time
from collections.abc import Sequence

import typer

from dcfast.cli import encoders, images, training
from dcfast.cli.options import TAKES_SETTINGS
from dcfast.errors import user_message
from dcfast.flags import refuse_repeated_flags
from dcfast.runtime.console import show_error
from dcfast.runtime.process import owned_process
from dcfast.runtime.signals import Interrupted

app = typer.Typer(
    help="Pre-train an image encoder without labels, from a teacher or by Direct Coloring.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
app.command(context_settings=TAKES_SETTINGS)(training.train)
app.command(context_settings=TAKES_SETTINGS)(training.target)
app.command(context_settings=TAKES_SETTINGS)(training.study)
app.add_typer(encoders.eval_app, name="eval")
app.command()(encoders.embed)
app.command()(encoders.predict)
app.command()(encoders.export)
app.command()(encoders.report)
app.command()(images.data)
app.command(context_settings=TAKES_SETTINGS)(images.preview)
app.command()(images.pack)
app.command()(training.demo)
app.command()(training.recipes)
app.command()(training.doctor)


def main(arguments: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if arguments is None else arguments
    try:
        refuse_repeated_flags(words)
        # DeepSpeed's launcher adds this flag. The same number is in the environment.
        words = [word for word in words if not word.startswith("--local_rank=")]
        with owned_process():
            app(words, prog_name="dcfast")
    except Interrupted as stop:
        sys.exit(stop.exit_code)
    except Exception as error:
        message = user_message(error)
        if message is None:
            raise
        if os.environ.get("LOCAL_RANK", "0") == "0":
            show_error(message)
        else:
            # The node's first rank has the same message. Were this one to leave now, the launcher
            # would end that rank before it could speak.
            time.sleep(30)
            show_error(message)
        sys.exit(1)

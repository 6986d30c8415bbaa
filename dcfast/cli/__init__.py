"""The `dcfast` command. Each command imports torch only when it runs, so `--help` is instant."""

import os
import sys
import time
from collections.abc import Sequence

import typer

from dcfast.cli import (
    data,
    demo,
    doctor,
    embed,
    export,
    pack,
    preview,
    recipes,
    report,
    study,
    target,
    train,
)
from dcfast.cli import eval as evaluation
from dcfast.cli.options import TAKES_SETTINGS
from dcfast.config.loading import refuse_repeated_flags
from dcfast.errors import user_message
from dcfast.runtime.console import show_error, start_logging
from dcfast.runtime.signals import Interrupted

app = typer.Typer(
    help="Pre-train an image encoder without labels, by Direct Coloring.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
app.command(context_settings=TAKES_SETTINGS)(train.train)
app.command(context_settings=TAKES_SETTINGS)(target.target)
app.command(context_settings=TAKES_SETTINGS)(study.study)
app.add_typer(evaluation.app, name="eval")
app.command()(embed.embed)
app.command()(export.export)
app.command()(report.report)
app.command()(data.data)
app.command(context_settings=TAKES_SETTINGS)(preview.preview)
app.command()(pack.pack)
app.command()(demo.demo)
app.command()(recipes.recipes)
app.command()(doctor.doctor)


def main(arguments: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if arguments is None else arguments
    start_logging()
    try:
        refuse_repeated_flags(words)
        # DeepSpeed's launcher adds this flag. The same number is in the environment.
        app([word for word in words if not word.startswith("--local_rank=")], prog_name="dcfast")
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

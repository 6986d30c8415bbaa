import typer

from dcfast.cli.options import Recipe
from dcfast.config import load_config
from dcfast.config.loading import parse_flags


def train(context: typer.Context, cfg: Recipe) -> None:
    """Pre-train an encoder, or resume doing so.

    Any setting can follow as `--section.key VALUE`, such as `--data.root photos`.
    `dcfast recipes NAME` shows them all.
    """
    config = load_config(cfg, context.args)

    from dcfast.pretraining.run import pretrain
    from dcfast.runtime.launch import join_world

    engine = config.engine
    with join_world(rendezvous=engine.rendezvous, zero_stage=engine.zero_stage) as world:
        pretrain(config, world, parse_flags(context.args))

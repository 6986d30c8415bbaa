import typer

from dcfast.cli.options import Recipe
from dcfast.config import load_config
from dcfast.config.loading import parse_flags


def target(context: typer.Context, cfg: Recipe) -> None:
    """Train the VAEs and save the coloring target E, without pre-training.

    Settings are as for `train`. The target goes to `target.safetensors` in the run folder.
    """
    config = load_config(cfg, context.args)

    from dcfast.pretraining.run import make_target
    from dcfast.runtime.launch import join_world

    engine = config.engine
    with join_world(rendezvous=engine.rendezvous, zero_stage=engine.zero_stage) as world:
        make_target(config, world, parse_flags(context.args))

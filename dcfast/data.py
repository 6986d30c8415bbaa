"""The loaders, set up from a run's settings."""

from dcfast.config import Config
from dcfast.errors import UserError
from dcfast.runtime.world import World
from dcfast_loaders import Dataset, Loader, Split, ViewSpec, make_loader, open_dataset


def open_data(config: Config) -> Dataset:
    root = config.data.root
    if not root.exists():
        raise UserError(
            f"There are no images at {root}. Set data.root to your own, "
            "with --data.root FOLDER or under [data] in the recipe."
        )
    return open_dataset(root, classes=config.data.classes)


def view_specs(config: Config, count: int) -> list[ViewSpec]:
    views = config.views
    shared = views.model_dump(exclude={"blur", "solarize"})
    return [
        ViewSpec(size=config.data.image_size, blur=blur, solarize=solarize, **shared)
        for blur, solarize in zip(views.blur[:count], views.solarize[:count], strict=True)
    ]


def training_loader(config: Config, split: Split, world: World, *, views: int) -> Loader:
    train = config.train
    for key, size in [
        ("batch_size", train.batch_size),
        ("micro_batch_size", train.micro_batch_size),
    ]:
        if 0 < size < world.size:
            raise UserError(f"train.{key} is {size}, which leaves some of {world.size} ranks idle.")
    return make_loader(
        config.data.loader,
        split,
        view_specs(config, views),
        batch_size=train.batch_size,
        seed=config.run.seed,
        mean=config.data.mean,
        std=config.data.std,
        device=world.device,
        rank=world.rank,
        world_size=world.size,
        workers=config.data.workers,
    )

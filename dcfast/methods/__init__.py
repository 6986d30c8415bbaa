"""Self-supervised methods: the built-in ones, and the registry that is open to others."""

from dcfast.methods.barlow import Barlow, BarlowSettings
from dcfast.methods.byol import Byol
from dcfast.methods.dino import Dino
from dcfast.methods.distill import Distill
from dcfast.methods.registry import AnyMethod, Registry
from dcfast.methods.simclr import Simclr
from dcfast.methods.simsiam import Simsiam
from dcfast.methods.swav import Swav
from dcfast.methods.vicreg import Vicreg
from dcfast.methods.wmse import Wmse

METHODS = Registry([Barlow, Byol, Dino, Distill, Simclr, Simsiam, Swav, Vicreg, Wmse])
DEFAULT_METHOD = BarlowSettings()


def register_method(method: AnyMethod) -> AnyMethod:
    """Make a `Method` selectable by its settings' `name`. A second one of that name replaces it."""
    METHODS.register(method)
    return method

"""Self-supervised methods. Importing a method's class here is all that registers it."""

import operator
from functools import reduce
from typing import TYPE_CHECKING, Annotated, get_type_hints

from pydantic import Field

from dcfast.methods.barlow import Barlow as Barlow
from dcfast.methods.byol import Byol as Byol
from dcfast.methods.dino import Dino as Dino
from dcfast.methods.distill import Distill as Distill
from dcfast.methods.method import Method, MethodSettings
from dcfast.methods.simclr import Simclr as Simclr
from dcfast.methods.simsiam import Simsiam as Simsiam
from dcfast.methods.swav import Swav as Swav
from dcfast.methods.vicreg import Vicreg as Vicreg
from dcfast.methods.wmse import Wmse as Wmse

METHODS: dict[str, type[Method]] = {
    get_type_hints(method)["settings"]().name: method for method in Method.__subclasses__()
}
METHOD_SETTINGS: dict[str, type[MethodSettings]] = {
    name: get_type_hints(method)["settings"] for name, method in METHODS.items()
}
DEFAULT_METHOD = METHOD_SETTINGS["barlow"]()

if TYPE_CHECKING:
    AnyMethodSettings = MethodSettings
else:
    AnyMethodSettings = Annotated[
        reduce(operator.or_, METHOD_SETTINGS.values()), Field(discriminator="name")
    ]

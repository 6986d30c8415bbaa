"""Self-supervised methods, and coloring as an add-on to them."""

from dcfast.methods.barlow import Barlow
from dcfast.methods.byol import Byol
from dcfast.methods.dino import Dino
from dcfast.methods.method import Method
from dcfast.methods.simclr import Simclr
from dcfast.methods.simsiam import Simsiam
from dcfast.methods.swav import Swav
from dcfast.methods.vicreg import Vicreg
from dcfast.methods.wmse import Wmse

METHODS: dict[str, type[Method]] = {
    "barlow": Barlow,
    "simclr": Simclr,
    "byol": Byol,
    "simsiam": Simsiam,
    "swav": Swav,
    "wmse": Wmse,
    "dino": Dino,
    "vicreg": Vicreg,
}

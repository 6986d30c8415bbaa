"""What a method returns, held to its contract, so that a slip is named and never trained on."""

from typing import Any

from torch import Tensor

from dcfast.engine.task import Tensors
from dcfast.errors import UserError
from dcfast.methods.method import Method

# The run has outputs and metrics of these names, which a method's own would replace.
TAKEN_OUTPUTS = ("features", "colored")
TAKEN_TERMS = (
    *("coloring", "step", "epoch", "lr", "seconds", "images_per_second", "skipped"),
    *("spread", "effective_rank", "dead_columns", "target_sharpness"),
    *("online_knn_top1", "online_linear_top1", "online_pretraining_images"),
)


def checked_outputs(method: Method, outputs: Any, samples: int) -> Tensors:
    where = f"{type(method).__name__}.forward"
    _check_names(where, outputs, TAKEN_OUTPUTS)
    for name, output in outputs.items():
        if output.shape[:1] != (samples,):
            raise UserError(
                f"{where} returned '{name}' with the shape {tuple(output.shape)}, but each output "
                f"needs a row for each of the {samples} samples."
            )
    if "embeddings" not in outputs or outputs["embeddings"].ndim != 3:
        raise UserError(f"{where} must return 'embeddings', shaped (samples, views, width).")
    return outputs


def checked_terms(method: Method, terms: Any) -> Tensors:
    """A term called `loss` takes the method's name, since `loss` is the sum of them all."""
    where = f"{type(method).__name__}.losses"
    _check_names(where, terms, TAKEN_TERMS)
    for name, term in terms.items():
        if term.ndim:
            raise UserError(
                f"{where} returned '{name}' with the shape {tuple(term.shape)}, but each term is "
                "one number. `self.mean_of_rows` gives the mean over the samples of all ranks."
            )
    own = f"{method.settings.name}_loss"
    return {own if name == "loss" else name: term for name, term in terms.items()}


def _check_names(where: str, returned: Any, taken: tuple[str, ...]) -> None:
    is_dict = isinstance(returned, dict) and len(returned) > 0
    if not (is_dict and all(isinstance(value, Tensor) for value in returned.values())):
        raise UserError(f"{where} must return a dict of tensors, by name.")
    for name in taken:
        if name in returned:
            raise UserError(f"{where} returned '{name}', a name that dcfast uses. Choose another.")

"""The steps in torch operators; `steps.Steps` says what each one does.

Half-precision inputs are widened to fp32 first. Most work is in place, because on a CPU a fresh
buffer costs more than a pass over it.
"""

from dcfast_kernels.torch_steps.columns import (
    center_and_merge,
    center_with_hinge,
    standardize,
    standardize_with_diagonal,
)
from dcfast_kernels.torch_steps.finishing import finish, finish_with_products
from dcfast_kernels.torch_steps.products import (
    add_product,
    add_product_with_dots,
    grams,
    matmul,
    residual,
)

__all__ = [
    "add_product",
    "add_product_with_dots",
    "center_and_merge",
    "center_with_hinge",
    "finish",
    "finish_with_products",
    "grams",
    "matmul",
    "residual",
    "standardize",
    "standardize_with_diagonal",
]

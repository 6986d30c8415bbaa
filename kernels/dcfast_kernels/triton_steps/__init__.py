"""The steps as Triton kernels, one launch each; `steps.Steps` says what each one does.

No kernel uses atomics or autotuning, so the same input always gives the same bits.
"""

from dcfast_kernels.triton_steps.columns import (
    center_and_merge,
    center_with_hinge,
    standardize,
    standardize_with_diagonal,
)
from dcfast_kernels.triton_steps.launching import check_can_run
from dcfast_kernels.triton_steps.products import (
    add_product,
    add_product_with_dots,
    finish,
    finish_with_products,
    grams,
    matmul,
    residual,
)

__all__ = [
    "add_product",
    "add_product_with_dots",
    "center_and_merge",
    "center_with_hinge",
    "check_can_run",
    "finish",
    "finish_with_products",
    "grams",
    "matmul",
    "residual",
    "standardize",
    "standardize_with_diagonal",
]

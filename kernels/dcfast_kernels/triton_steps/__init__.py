"""The steps as Triton kernels, one launch each; `steps.Steps` says what each one does.

No kernel uses atomics or autotuning, so the same input always gives the same bits.
"""

from dcfast_kernels.triton_steps.finishing import finish, finish_with_products
from dcfast_kernels.triton_steps.gram import grams
from dcfast_kernels.triton_steps.hinge import center_with_hinge
from dcfast_kernels.triton_steps.launching import check_can_run
from dcfast_kernels.triton_steps.merging import center_and_merge
from dcfast_kernels.triton_steps.product import add_product, add_product_with_dots, matmul
from dcfast_kernels.triton_steps.residuals import residual
from dcfast_kernels.triton_steps.standardizing import standardize, standardize_with_diagonal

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

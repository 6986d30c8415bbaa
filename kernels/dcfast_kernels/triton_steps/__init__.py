"""The steps as Triton kernels around cuBLAS's products; `steps.Steps` says what each one does.

No kernel uses atomics or autotuning, so the same input always gives the same bits.
"""

from dcfast_kernels.triton_steps.columns import center_and_merge, center_with_hinge, standardize
from dcfast_kernels.triton_steps.finishing import column_dots, finish, finish_with_products
from dcfast_kernels.triton_steps.launching import check_can_run, operand_dtype
from dcfast_kernels.triton_steps.products import add_product, grams, product, residual
from dcfast_kernels.triton_steps.views import dots_of_views, merge_views, spread_over_views

__all__ = [
    "add_product",
    "center_and_merge",
    "center_with_hinge",
    "check_can_run",
    "column_dots",
    "dots_of_views",
    "finish",
    "finish_with_products",
    "grams",
    "merge_views",
    "operand_dtype",
    "product",
    "residual",
    "spread_over_views",
    "standardize",
]

"""Each loss with its hand-derived gradient, written once for both back ends.

X and Y are the standardised views over √M, so the correlation is R = XᵀY. The feature side builds
R. The batch side never does: it uses ‖R‖² = ⟨XXᵀ, YYᵀ⟩, from two M×M Gram matrices.

Every function returns the loss of the joined batch and, if asked, its (views, rows, width) gradient
in this rank's rows.
"""

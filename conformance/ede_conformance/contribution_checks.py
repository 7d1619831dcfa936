"""Checks of a sample model's node covers and SHAP values."""

import numpy as np

from ede_conformance.subjects import CheckFailedError, CheckSkippedError, SampleSubject, require
from ede_core import reference
from ede_core.contributions import ScaledTrees, build_explained_margin, compute_reference_contributions
from ede_core.errors import ModelError
from ede_core.trees import Trees
from ede_engine.contributions.engine import ContributionEngine
from ede_engine.contributions.layout import build_contribution_layout

_ROW_COUNT = 24
_RELATIVE_TOLERANCE = 1e-5
_COVER_TOLERANCE = 1e-4
"""Relative to the largest cover. Frameworks store covers in float32, or as text with few digits."""


def check_contributions(subject: SampleSubject) -> None:
    """Check that covers add up, and that SHAP values match the reference and sum to the margin."""
    try:
        margin = build_explained_margin(subject.sequence)
    except ModelError as error:
        raise CheckSkippedError(str(error)) from None
    for member in margin.members:
        _require_additive_covers(member)
    edge_indices = np.linspace(0, len(subject.edge_features) - 1, _ROW_COUNT).astype(int)
    features = np.vstack([subject.features[:_ROW_COUNT], subject.edge_features[edge_indices]])
    expected = compute_reference_contributions(margin, features)
    tolerance = _RELATIVE_TOLERANCE * np.abs(expected).sum(axis=2).max()
    engine = ContributionEngine(build_contribution_layout(margin))
    results = {
        "a batch": engine.compute_contributions(features),
        "single rows": np.vstack([engine.compute_contributions(row[None]) for row in features]),
    }
    for description, actual in results.items():
        error_size = np.abs(actual - expected).max()
        require(
            error_size <= tolerance,
            f"the contributions of {description} differ from the reference by {error_size:g}",
        )
    if isinstance(subject.sequence, Trees):
        error_size = np.abs(
            expected.sum(axis=2) - reference.compute_margins(subject.sequence, features)
        ).max()
        require(
            error_size <= tolerance, f"the sum of the contributions differs from the margin by {error_size:g}"
        )


def _require_additive_covers(member: ScaledTrees) -> None:
    """Covers that were read from the wrong nodes give wrong SHAP values that still sum to the margin."""
    trees, tree = member.trees, member.trees.tree_of_split[:, None]
    assert trees.split_covers is not None
    covers = np.concatenate([trees.split_covers, member.leaf_covers])
    leaves = len(trees.split_covers) + trees.leaf_starts[tree] + ~trees.children
    sums = covers[np.where(trees.children < 0, leaves, trees.split_starts[tree] + trees.children)].sum(axis=1)
    errors = np.abs(sums - trees.split_covers)
    if errors.max(initial=0) > _COVER_TOLERANCE * covers.max():
        split = errors.argmax()
        raise CheckFailedError(
            f"a split of tree {tree[split, 0]} has the cover {covers[split]:g}, but its children's covers "
            f"sum to {sums[split]:g}"
        )

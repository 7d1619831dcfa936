"""A generated composite that uses every part of format version 2."""

from dataclasses import replace

import numpy as np

import ede
from ede_core import (
    Column,
    CompositeBuilder,
    Head,
    Interpolation,
    Linear,
    Lookup,
    Reduction,
    Schema,
    Step,
    build_linear_model,
)
from ede_core.steps import Piecewise
from support.forests import generate_plan, generate_trees

NAMES = ("a", "b", "c", "d", "e")


def generate_composite(seed=0, class_count=2):
    """Two tree members with different schemas and precisions, one of them calibrated, and a linear member."""
    rng, output_count = np.random.default_rng(seed), 1 if class_count == 2 else class_count
    columns = tuple(Column(name) for name in NAMES[:-1])
    steps = (
        Lookup((4,), np.arange(2.0), np.array([[0.5], [-1.0], [0.25], [1.5]])),
        Piecewise((0,), np.array([-1.0, 0.5]), np.array([-1.5, 0.25, 1.0, np.nan])),
        Linear((1, 2), np.array([[0.5, -1.0]]), np.array([0.25]), targets=(5,)),
    )
    schemas = (
        Schema((*columns, Column("e", ("x", "y"), "other")), steps=steps, selected=(0, 5, 2, 3, 4)),
        Schema((Column("e", ("z", "y", "x")), *columns[::-1]), "float32"),
    )
    members = [
        replace(
            generate_trees(seed + index, outputs=output_count, vector=index and class_count > 2),
            schema=schema,
        )
        for index, schema in enumerate(schemas)
    ]
    classes = members[0].head.classes
    members = [
        replace(m, head=replace(m.head, link="sigmoid" if class_count == 2 else "softmax")) for m in members
    ]
    filled = Schema(columns[:2], steps=(Step("fill", (0, 1), (0.0, 0.0)),))
    linear_head = replace(members[0].head, base=(0.0,) * output_count, offset=(0.25,) * output_count)
    members.append(build_linear_model(filled, linear_head, rng.integers(1, 5, (output_count, 2)) / 4))

    builder, weights = CompositeBuilder(), (0.5, 0.25, 0.25)
    probabilities = [
        member.head.add_probabilities(builder, builder.add_model(member, weight=weight))
        for member, weight in zip(members, weights, strict=True)
    ]
    calibrated = builder.add_step(
        Interpolation(probabilities[0], np.array([0, 0.3, 1]), np.array([0.1, 0.5, 0.9]))
    )
    probabilities[0] = builder.add_step(Reduction("normalize", calibrated))
    return builder.build(
        builder.add_mean(probabilities, weights), Head((0.0,) * class_count, classes=classes)
    )


def generate_composite_predictor(seed=0, class_count=2, update="weighted"):
    composite = generate_composite(seed, class_count)
    plan = generate_plan(seed, composite, update)
    plan.bounds[-1] = np.inf
    report = ede.Report("generated", composite.n_stages, (), "per-class", 0.01, 0.95, "random", 0, 2.0)
    return ede.Predictor(composite, plan, report, guard=False)


def generate_records(count, seed=0):
    """Mappings with binary fractions, missing values and unseen levels."""
    rng = np.random.default_rng(seed)
    numbers, levels = [*(np.arange(-32, 33) / 16).tolist(), None], ["x", "y", "z", "unseen", None]
    return [
        {name: (levels if name == "e" else numbers)[rng.integers(5 if name == "e" else 66)] for name in NAMES}
        for _ in range(count)
    ]

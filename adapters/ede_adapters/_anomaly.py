"""The score of an isolation forest, shared by the scikit-learn and Treelite adapters."""

import math

from ede_core import Composite, CompositeBuilder, Head, Step, Trees


def build_isolation_forest(depths: Trees, offset: float) -> Composite:
    """Build the detector whose `score_samples` is `-2 ** -depth`, and whose label is -1 below `offset`.

    depths: trees whose margin is the mean path length, divided by its expected value.
    """
    builder = CompositeBuilder()
    exponent = builder.apply("multiply", builder.add_model(depths), -math.log(2))
    score = builder.apply("multiply", builder.apply("exp", exponent), -1)
    head = Head(
        (0.0,),
        classes=(-1, 1),
        cutoff=math.nextafter(0, -1),
        steps=(Step("add", (0,), (offset,)),),
        is_anomaly_detector=True,
    )
    return builder.build(builder.apply("subtract", score, offset), head)

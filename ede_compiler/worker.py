"""The subprocess that builds one CPU variant: `python -m ede_compiler.worker PREDICTOR.pickle VARIANT`.

It writes VARIANT.image, a pickled `VariantImage`, beside the predictor.
"""

import pickle
import sys
from pathlib import Path

from ede_compiler.cross_codegen import install_cross_codegen
from ede_compiler.targets import TARGETS


def build_variant(predictor_path: Path, variant_name: str) -> None:
    variants = next(group for group in TARGETS.values() if variant_name in [v.name for v in group])
    variant = next(variant for variant in variants if variant.name == variant_name)
    install_cross_codegen(variant)
    from ede_compiler.objects import build_variant_image  # The engine reads the CPU's features on import.

    image = build_variant_image(pickle.loads(predictor_path.read_bytes()), variant, variants)
    predictor_path.with_name(f"{variant_name}.image").write_bytes(pickle.dumps(image))


if __name__ == "__main__":
    build_variant(Path(sys.argv[1]), sys.argv[2])

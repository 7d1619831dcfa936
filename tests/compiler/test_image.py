"""Builds a library's data without compiling anything, so that the default run notices engine changes."""

import numpy as np

from ede_compiler.assembly import assemble_library
from ede_compiler.c_api.layout import CONSTANTS_BASE, CONTEXT_BASE, KERNEL_BASE
from ede_compiler.image import ImageWriter
from ede_compiler.metadata import describe_model
from ede_compiler.requests import build_context, is_writable
from ede_compiler.targets import TARGETS
from ede_engine.native.structs import KernelReference
from support.deployment import make_churn_predictor


def test_variants_share_constants_and_every_pointer_is_in_range(monkeypatch):
    predictor, variants = make_churn_predictor(), TARGETS["x86_64-linux"]
    monkeypatch.setattr(KernelReference, "address", 0)
    writer = ImageWriter(is_writable, lambda reference: reference.dispatcher.__name__)
    assert writer.write_struct(build_context(predictor)) == 0
    arguments = predictor.sequence.schema, describe_model(predictor)
    library, symbols = assemble_library(*arguments, variants, [writer.image] * len(variants))
    single_variant, _ = assemble_library(*arguments, variants[:1], [writer.image])

    assert {"run_request", "predict_classes", "record_audits", "compute_contributions"} <= set(symbols)
    assert len(library.constants) < 1.01 * len(single_variant.constants)
    relocations, context_size = library.relocations, writer.image.context_size
    assert (relocations["offset"] + 8 <= context_size).all()
    assert (library.copies["offset"] + library.copies["size"] <= context_size).all()
    limits = {
        CONTEXT_BASE: context_size,
        CONSTANTS_BASE: len(library.constants),
        KERNEL_BASE: len(symbols) - 1,
    }
    assert np.all(relocations["addend"] <= [limits[base] for base in relocations["base"]])

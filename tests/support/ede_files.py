"""`.ede` files for tests: the committed files of version 1, generated files, and an independent parser."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ede
from support.forests import generate_plan, generate_trees

VERSION_1_FILES = sorted(Path(__file__).parent.with_name("version_1").glob("*.ede"))
TYPES = {
    "BOOL": "?",
    "U8": "u1",
    "I8": "i1",
    "I16": "<i2",
    "I32": "<i4",
    "I64": "<i8",
    "F32": "<f4",
    "F64": "<f8",
}


def load_expected_results(path):
    return json.loads(path.with_suffix(".json").read_text())


def generate_contents(seed=0, update="weighted", **shape):
    trees = generate_trees(seed, **shape)
    report = ede.Report("generated", trees.n_stages, (), "per-class", 0.01, 0.95, "random", 0, 2.0)
    return ede.Predictor(trees, generate_plan(seed, trees, update), report, guard=False)


def split_header(content):
    """The safetensors header and the data."""
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def join_header(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@dataclass
class FileParts:
    """A file's mutable metadata and arrays. Shares no code with the product's reader and writer."""

    metadata: dict
    arrays: dict

    @classmethod
    def from_bytes(cls, content):
        header, data = split_header(content)
        metadata = json.loads(header.pop("__metadata__")["ede"])
        arrays = {
            name: np.frombuffer(data[slice(*entry["data_offsets"])], TYPES[entry["dtype"]])
            .reshape(entry["shape"])
            .copy()
            for name, entry in header.items()
            if name != "checksum"
        }
        for name, dtype in metadata.pop("dtypes", {}).items():
            arrays[name] = arrays[name].astype(TYPES[dtype])
        return cls(metadata, arrays)

    def to_bytes(self, text=None):
        """The file's bytes, with a valid checksum."""
        text = json.dumps(self.metadata) if text is None else text
        names = {np.dtype(code): name for name, code in TYPES.items()}
        digest, header, data = hashlib.sha256(text.encode()), {"__metadata__": {"ede": text}}, bytearray()

        def add_array(name, array):
            offsets = [len(data), len(data) + array.nbytes]
            header[name] = {"dtype": names[array.dtype], "shape": array.shape, "data_offsets": offsets}
            data.extend(array.tobytes())

        for name, array in sorted(self.arrays.items()):
            add_array(name, array)
            digest.update(f"\n{name} {names[array.dtype]} {','.join(map(str, array.shape))}\n".encode())
            digest.update(array.tobytes())
        add_array("checksum", np.frombuffer(digest.digest(), np.uint8))
        return join_header(header, bytes(data))

import io

import numpy as np
import pytest
from scipy import sparse

from ede_core import Column, InputError, Schema

SCHEMA = Schema((Column(),) * 2)
X = np.array([[1, 0], [3, 4.5]])


def serialize_arrays(save, *arrays, **named):
    stream = io.BytesIO()
    save(stream, *arrays, **named)
    return stream.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        serialize_arrays(np.save, X),
        serialize_arrays(np.save, np.asfortranarray(X, ">f4")),
        serialize_arrays(np.savez, X),
        serialize_arrays(np.savez_compressed, X=X, y=np.array([None, None])),
        serialize_arrays(sparse.save_npz, sparse.csc_matrix(X)),
    ],
    ids=["npy", "other layout", "only array", "X among others", "sparse"],
)
def test_numpy_and_sparse_files_are_read(read_table, content):
    assert read_table(content, SCHEMA).rows == X.tolist()


def test_other_arrays_can_be_kept(read_table):
    assert read_table(serialize_arrays(np.savez, X=X, id=["007", "b"]), SCHEMA, keep=["id"]).kept == [
        ("007",),
        ("b",),
    ]
    with pytest.raises(InputError, match="X has 2 rows, but 'id'"):
        read_table(serialize_arrays(np.savez, X=X, id=[1]), SCHEMA, keep=["id"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (serialize_arrays(np.save, X.astype(object)), "Python objects"),
        (serialize_arrays(np.savez, a=X, b=X), "no array named 'X'"),
        (serialize_arrays(np.save, X[0]), "must hold rows and columns"),
        (serialize_arrays(np.save, X[:, :1]), "takes 2 columns"),
        (serialize_arrays(np.save, X)[:-3], "corrupt or truncated"),
        (serialize_arrays(np.savez, X=X)[:-30], "corrupt or truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_array_files_are_refused(read_table, content, message):
    with pytest.raises(InputError, match=message):
        read_table(content, SCHEMA)

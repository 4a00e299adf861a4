"""Pickling for a process that does not run the user's script or notebook, so that its definitions go by value."""

import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cloudpickle

from zoo.utils.errors import ZooError


def serialize_object(value: Any, get_reference: Callable[[Any], int | None], remedy: str) -> bytes:
    """Pickle `value`, including the classes and functions that `__main__` defines.

    Args:
        value: The object to pickle.
        get_reference: Called with each object in `value`. It returns a key to store instead of the object, or None.
        remedy: The end of the error message.

    Raises:
        ZooError: `value` holds an object that cannot be pickled, such as an open file.
    """

    class Pickler(cloudpickle.Pickler):
        persistent_id = staticmethod(get_reference)

    try:
        # With protocol 5, all empty NumPy arrays load at one address, and `torch.save` rejects their tensors.
        Pickler(buffer := io.BytesIO(), protocol=4).dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise ZooError(
            f"The data, model, transform and callbacks are sent to other processes, which failed: {error}. Create that "
            f"object where it is used, instead of keeping it in an attribute or a global variable, or {remedy}."
        ) from error
    return buffer.getvalue()


def materialize_iterators(source: Any) -> Any:
    """Return `source` as a list if it is an iterator, which cannot be pickled, and likewise the values of a dict."""
    if type(source) is dict:
        return {split: materialize_iterators(items) for split, items in source.items()}
    return list(source) if isinstance(source, Iterator) else source


def deserialize_object(content: bytes, references: Mapping[int, Any]) -> Any:
    """Unpickle the `content` that another process of this run serialized, and resolve its keys with `references`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return references[key]

    return Unpickler(io.BytesIO(content)).load()

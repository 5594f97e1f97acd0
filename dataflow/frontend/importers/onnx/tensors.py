"""From a model's tensors to arrays, within limits and from its own folder alone."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from dataflow.frontend.importers.onnx.protos import Refusal, plain_value, tensors_of

MAX_TENSOR_BYTES = 16 << 30
MAX_DERIVED_BYTES = 1 << 30
"""For what no file holds: sparse tensors made dense, and attributes that inlining repeats."""

_MAX_REREADS = 4
_LISTED_DTYPES = {
    AttributeProto.INT: np.int64,
    AttributeProto.INTS: np.int64,
    AttributeProto.FLOAT: np.float32,
    AttributeProto.FLOATS: np.float32,
    AttributeProto.STRING: object,
    AttributeProto.STRINGS: object,
}
_DATA_FIELDS = "raw_data float_data int32_data string_data int64_data double_data uint64_data"


class Tensors:
    """The reader of one model's tensors, inline or in files beside it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._read: Counter[Path] = Counter()
        self._derived = 0
        self._decoded: dict[int, tuple[Any, Any]] = {}
        """By the `id` of a message, which is kept so that the `id` stays its own."""

    def array(self, message: TensorProto | SparseTensorProto | AttributeProto) -> Any:
        """A read-only array. All calls of a function share one for each of its constants."""
        if id(message) not in self._decoded:
            array = self._decode(message)
            array.flags.writeable = False
            self._decoded[id(message)] = message, array
        return self._decoded[id(message)][1]

    def embed(self, attribute: AttributeProto) -> None:
        """Check an attribute's tensors, and move any external data into it."""
        for tensor in tensors_of(attribute):
            if tensor.ByteSize():
                self._decode(tensor)

    def charge(self, size: int) -> None:
        self._derived += size
        if self._derived > MAX_DERIVED_BYTES:
            raise Refusal(
                "is too large: its sparse tensors and attributes expand to over "
                f"{MAX_DERIVED_BYTES:,} bytes."
            )

    def _decode(self, message: TensorProto | SparseTensorProto | AttributeProto) -> Any:
        if isinstance(message, SparseTensorProto):
            return self._densify(message)
        if isinstance(message, AttributeProto):
            if message.type in _LISTED_DTYPES:
                return np.array(plain_value(message), _LISTED_DTYPES[message.type])
            return self._decode(message.t if message.HasField("t") else message.sparse_tensor)
        return self._dense(message)

    def _dense(self, tensor: TensorProto) -> Any:
        if tensor.data_location == TensorProto.EXTERNAL:
            # onnx would read it relative to the working directory.
            tensor.raw_data = self._external(tensor)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        stored = sum(len(getattr(tensor, field)) for field in _DATA_FIELDS.split())
        if min(tensor.dims, default=0) < 0 or math.prod(tensor.dims) > 8 * stored:
            raise Refusal(f"is damaged: the tensor {tensor.name!r:.80} lacks its data.")
        return numpy_helper.to_array(tensor)

    def _densify(self, sparse: SparseTensorProto) -> Any:
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(sparse.values.data_type))
        self.charge(abs(math.prod(sparse.dims)) * dtype.itemsize)
        values, indices = self._decode(sparse.values), self._decode(sparse.indices)
        dense = np.zeros(tuple(sparse.dims), dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense

    def _external(self, tensor: TensorProto) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location: str = entries["location"]
        path = (self._folder / location).resolve()
        if not path.is_relative_to(self._folder):
            raise Refusal(f"has external data outside its own folder, at {location!r:.200}.")
        if not path.is_file():
            raise Refusal(f"needs its external data beside it, in the file {location!r:.200}.")
        size, offset = path.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise Refusal(f"is damaged: its external data in {location!r:.200} is cut short.")
        self._read[path] += length
        if self._read.total() > MAX_TENSOR_BYTES or self._read[path] > _MAX_REREADS * size:
            raise Refusal(
                f"is too large: it may take {MAX_TENSOR_BYTES:,} bytes of external data, and each "
                f"file at most {_MAX_REREADS} times over."
            )
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)

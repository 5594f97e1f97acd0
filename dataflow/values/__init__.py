"""What the library knows of the values that a run holds, by their types."""

from dataflow.values import (
    function_types,
    handlers,
    instance_types,
    numpy_types,
    pandas_types,
    progress_types,
    python_types,
    scientific_types,
    standard_types,
    tensor_types,
    training_types,
    user_types,  # noqa: F401 (it registers)
)

handlers.register(
    *tensor_types.HANDLERS,
    *numpy_types.HANDLERS,
    *python_types.HANDLERS,
    *standard_types.HANDLERS,
    *training_types.HANDLERS,
    *function_types.HANDLERS,
    *pandas_types.HANDLERS,
    *progress_types.HANDLERS,
    *scientific_types.HANDLERS,
    *instance_types.HANDLERS,  # Last, as most of the types above are classes of this kind too.
)

"""What the library knows of the values that a run holds, by their types."""

from dataflow.values import handlers, numpy_types, python_types, user_types  # noqa: F401 (it registers)

handlers.register(*numpy_types.HANDLERS, *python_types.HANDLERS)

"""The calls that have a native form, by operation. Any other raises `NoNativeForm`."""

from dataflow.backends.native.forms import (
    binning,
    creation,
    draws,
    elementwise,
    products,
    python,
    reducing,
    shapes,
)
from dataflow.backends.native.translation.calls import NativeForm, is_draw
from dataflow.ops.base import Kernel

_COMPUTING = binning.FORMS | elementwise.FORMS | products.FORMS | reducing.FORMS
_ARRANGING = creation.FORMS | shapes.FORMS
FORMS = _COMPUTING | _ARRANGING | draws.FORMS | python.FORMS


def form_of(kernel: Kernel) -> NativeForm | None:
    """Any of NumPy's ufuncs has one, if only a call of its own loop."""
    if kernel.ufunc:
        return elementwise.apply
    if is_draw(kernel):
        return FORMS.get(f"generator.{kernel.method}")
    is_outer = kernel.module.startswith("numpy.") and kernel.label == "outer"
    return FORMS.get(kernel.operation, elementwise.outer if is_outer else None)


def computes(kernel: Kernel) -> bool:
    """Whether it has a form that goes through the elements of arrays."""
    is_ufunc = bool(kernel.ufunc) or form_of(kernel) is elementwise.outer
    return is_ufunc or (kernel.operation in _COMPUTING and kernel.module != "math")


def arranges(kernel: Kernel) -> bool:
    """Whether it has a form that makes, describes or indexes arrays."""
    return kernel.operation in _ARRANGING and kernel.module != "dataflow"

"""The registry's entries for the functions and methods of tensors.

One entry serves every library that has the name, so it claims only what holds in all of them. The
operations are named `tensor.*`, and no rule or back end of NumPy's takes them for its own.
"""

import functools
import sys
from typing import Any

from dataflow.ops.base import Kernel
from dataflow.ops.definitions import OF_TENSORS, Category, Cost, OpDef, ResultKind
from dataflow.ops.library import table
from dataflow.values.handlers import ValueCategory, is_within, tensors_are_known

FUNCTIONS: dict[str, dict[str, OpDef]] = {}
"""By module, and then by name."""
METHODS: dict[ValueCategory, dict[str, OpDef]] = {
    ValueCategory.ARRAY: {},
    ValueCategory.GENERATOR: {},
}

_STANDARD = "torch jax.numpy cupy array_api_strict array_api_compat.torch array_api_compat.cupy"
_LINALG, _FFT = (" ".join(f"{x}.{part}" for x in _STANDARD.split()) for part in ("linalg", "fft"))
_LAYERS = "torch.nn.functional jax.nn"
_HOMES = ("torch", "jax", "jaxlib", "ml_dtypes", "cupy", "array_api_strict", "array_api_compat")
"""The packages that define their functions."""
_RECEIVERS = {"method": ValueCategory.ARRAY, "generator": ValueCategory.GENERATOR}


def _define(modules: str, names: str, *traits: dict[str, Any], **more: Any) -> None:
    fields = {key: x for one in (*traits, more) for key, x in one.items()}
    for name in names.split():
        definition = OpDef(operation=OF_TENSORS + name, **fields)
        for module in modules.split():
            if module in _RECEIVERS:
                METHODS[_RECEIVERS[module]][name] = definition
            else:
                FUNCTIONS.setdefault(module, {})[name] = definition


def _in_place(names: str) -> str:
    return " ".join(f"{name}_" for name in names.split())


_VIEW = {"result": ResultKind.VIEW_OF_ANY}
_DESCRIPTION = {"result": ResultKind.IMMUTABLE, "cost": Cost.NOTHING}
_WRITES = {"writes_first": True}
_MEMORY = {"cost": Cost.MEMORY}
_DRAW = {"pure": False, "ordered": True}
"""Given a `generator`, it writes into that, and needs no other order."""

# fmt: off

_ARITHMETIC = """
    abs add addcdiv addcmul bitwise_and bitwise_invert bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor clamp clamp_max clamp_min clip copysign div divide floor_divide
    fmod lerp logical_and logical_not logical_or logical_xor masked_fill mul multiply neg negative
    nextafter reciprocal remainder sign square sub subtract tril triu true_divide
"""
_ELEMENTWISE = """
    acos acosh asin asinh atan atan2 atanh cos cosh erf exp expm1 hypot lgamma log log10
    log1p log2 pow relu rsqrt sigmoid sin sinh sqrt tan tanh
"""
_ROUNDING = "ceil floor round trunc"
"""Of integers, some libraries give the tensor itself."""
_PRODUCTS = "addmm addmv addr"

_define(f"{_STANDARD} method", _ARITHMETIC, _MEMORY)
_define(f"{_STANDARD} method", f"{_ELEMENTWISE} {_PRODUCTS}")
_define("method", _in_place(f"{_ARITHMETIC} copy fill fill_diagonal zero"), _WRITES, _MEMORY)
_define("method", _in_place(f"{_ELEMENTWISE} {_PRODUCTS} {_ROUNDING}"), _WRITES)
_define(f"{_STANDARD} method", _ROUNDING, _VIEW)
_define(f"{_STANDARD} method", """
    all amax amin any argmax argmin count_nonzero max mean min nanmax nanmean nanmin nansum norm
    prod std sum trace var
""", category=Category.REDUCTION)
_define(f"{_STANDARD} method", """
    absolute clone copy eq equal ge greater greater_equal gt isfinite isinf isnan le less less_equal
    fabs fmax fmin lt maximum minimum mod ne not_equal repeat roll signbit where
""", _MEMORY)
_define(f"{_STANDARD} method", """
    allclose arccos arcsin arctan arctan2 argsort array_equal bmm cdist cross cumprod cumsum det
    dist dot gather index_select inner inverse isclose kron log_softmax logaddexp logsumexp matmul
    median mm mv nonzero outer power searchsorted softmax sort take take_along_axis tensordot tile
    topk unique vdot vecdot
""")
_define(_STANDARD, """
    argwhere convolve corrcoef cov cumulative_prod cumulative_sum interp isin quantile unique_all
    unique_counts unique_inverse unique_values
""")
_define("torch jax.numpy", "nan_to_num", _MEMORY)  # CuPy's may write into its argument.
_define(_STANDARD, """
    append arange cat column_stack concat concatenate empty empty_like eye full full_like hstack
    identity isdtype linspace logspace ones ones_like stack tensor vstack zeros zeros_like
""", _MEMORY)
_define("method", "new_full new_ones new_zeros", _MEMORY)
_define(f"{_STANDARD} method", """
    as_tensor asarray array astype broadcast_to conj conj_physical diag diagonal diff einsum
    expand_dims flatten flip from_numpy imag matrix_transpose moveaxis movedim narrow permute
    permute_dims positive ravel real reshape squeeze swapaxes t transpose unsqueeze
""", _VIEW)
_define(_STANDARD, "atleast_1d atleast_2d from_dlpack", _VIEW)
_define("jax.numpy", """
    bfloat16 bool complex64 complex128 float16 float32 float64 int8 int16 int32 int64 pad uint8
    uint32
""", _VIEW)
_define("method", """
    bfloat16 block_until_ready bool contiguous cpu cuda detach double expand expand_as float half
    int long numpy reshape_as to type_as view_as
""", _VIEW)
_define(f"{_STANDARD} method", "chunk meshgrid split unbind unstack", result=ResultKind.ANYTHING)
_define(_STANDARD, "broadcast_arrays", result=ResultKind.ANYTHING)
_define(_STANDARD, """
    broadcast_shapes can_cast device finfo iinfo is_tensor ndim numel result_type shape size
""", _DESCRIPTION)
_define("method", "dim is_contiguous is_floating_point numel size stride", _DESCRIPTION)
_define("method", "set", _WRITES)  # As in JAX's `x.at[i].set(v)`. CuPy's does write.

_define(_LINALG, "det norm trace vector_norm", category=Category.REDUCTION)
_define(_LINALG, """
    cholesky cross eig eigh eigvals eigvalsh inv lstsq matmul matrix_norm matrix_rank outer pinv qr
    slogdet solve solve_triangular svd svdvals tensordot vecdot
""")
_define(_LINALG, "diagonal matrix_power matrix_transpose", _VIEW)
_define(_FFT, """
    fft fft2 fftfreq fftn fftshift hfft ifft ifft2 ifftn ifftshift ihfft irfft irfft2 irfftn rfft
    rfft2 rfftfreq rfftn
""", _VIEW)
_define(_LAYERS, """
    avg_pool2d binary_cross_entropy binary_cross_entropy_with_logits conv1d conv2d cosine_similarity
    cross_entropy elu gelu l1_loss layer_norm leaky_relu linear log_softmax logsumexp max_pool2d
    mse_loss nll_loss normalize one_hot pad relu sigmoid silu softmax softplus tanh
""")

# Random numbers. JAX's draws are functions of their keys.

_define("torch", """
    bernoulli multinomial normal poisson rand rand_like randint randint_like randn randn_like
    randperm
""", _DRAW)
_define("method", "bernoulli multinomial", _DRAW)
_define("method", _in_place("bernoulli exponential normal random uniform"), _DRAW, _WRITES)
_define("torch.nn.functional", "dropout", _DRAW, _VIEW)
_define("torch", "Generator", result=ResultKind.GENERATOR, pure=False)
_define("generator", "manual_seed", _WRITES, result=ResultKind.GENERATOR, pure=False)
_define("cupy.random", "normal rand randint randn random standard_normal uniform", _DRAW)
_define("jax.random", """
    PRNGKey bernoulli categorical choice fold_in key normal permutation randint split uniform
""")

# fmt: on


def function_kernel(function: Any) -> Kernel | None:
    """It goes by identity: `cupy.add` calls itself `cupy_add`, and `torch.linalg.inv` likewise."""
    home = getattr(function, "__module__", type(function).__module__)
    if not (tensors_are_known.get() and is_within(home, *_HOMES)):
        return None
    for module, entries in FUNCTIONS.items():
        members = getattr(_imported(module), "__dict__", {})
        if names := [name for name in entries if members and members.get(name) is function]:
            own = getattr(function, "__name__", None)
            return _function_kernel(module, own if own in names else names[0], function)
    return None


def _imported(module: str) -> Any:
    """The strict library keeps its extensions under private names."""
    return sys.modules.get(module) or sys.modules.get(module.replace("strict.", "strict._"))


@functools.lru_cache(maxsize=4096)
def _function_kernel(module: str, name: str, function: Any) -> Kernel:
    is_ufunc = module.endswith("cupy") and hasattr(function, "nin")
    parameters = ("",) * function.nin + ("out",) if is_ufunc else table.positional_names(function)
    return table.spell(f"{module}.{name}", function, FUNCTIONS[module][name], parameters=parameters)


def method_kernels(name: str, parts: set[ValueCategory | None]) -> list[Kernel]:
    """What a method does, if its receiver is a tensor or one of PyTorch's generators."""
    spelled = table.method_kernel(name, maybe_random=False)
    return [
        table.spell(spelled.name, spelled.function, table.of_receiver(entries[name]))
        for part, entries in METHODS.items()
        if part in parts and name in entries
    ]

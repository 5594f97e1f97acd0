"""The registry of operations: what is known of each function and method that a graph may call.

To add one, put its name into the entry that has its traits, or write a new entry. Whatever is not
here is an unknown call, which may do anything. NumPy's ufuncs need no entry.

A spelling is `module.name`. `method` and `attribute` stand for those of arrays, numbers and sparse
matrices, `container` for the methods of lists and the like, and `generator` for those of random
generators. One name under `numpy`, `operator`, `method` and `attribute` is one operation.
"""

from dataclasses import replace
from typing import Any

from dataflow.ops.definitions import Category, Cost, OpDef, Raising, ResultKind

UNKNOWN = OpDef(pure=False, ordered=True, unknown=True, result=ResultKind.VIEW_OF_ANY)

DEFINITIONS: dict[str, OpDef] = {}
"""By spelling."""

OPERATOR_OF_UFUNC = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
    "power": "pow",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "matmul": "matmul",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "left_shift": "lshift",
    "right_shift": "rshift",
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
"""The ufuncs that are other spellings of binary operators."""
UNARY_OPERATOR_OF_UFUNC = {
    "absolute": "abs",
    "negative": "neg",
    "positive": "pos",
    **dict.fromkeys(["invert", "bitwise_invert", "bitwise_not"], "invert"),
}

BEFORE_CHECKS: dict[str, dict[str, Any]] = {
    "builtins.round": {"result": ResultKind.IMMUTABLE},
    **{
        f"scipy.linalg.{name}": {"pure": True, "ordered": False}
        for name in ("clarkson_woodruff_transform", "fractional_matrix_power", "logm")
    },
}
"""The traits that some entries had wrongly, with which their old checkpoints were planned."""

_OF_ARRAYS = ("numpy", "operator", "method", "attribute")


def definition_of(spelling: str) -> OpDef | None:
    """The entry for a name, or the one for all of its module."""
    if spelling in DEFINITIONS:
        return DEFINITIONS[spelling]
    module = spelling.rpartition(".")[0]
    general = DEFINITIONS.get(f"{module}.*")
    return general and replace(general, operation=spelling)


def _define(
    modules: str, names: str, *traits: dict[str, Any], prefix: str = "", **more: Any
) -> None:
    """One operation for each name, spelled in each of the modules."""
    fields: dict[str, Any] = {"loadable": True}
    for one in (*traits, more):
        fields |= one
    first = modules.split()[0].removeprefix("numpy.")
    prefix = prefix or ("" if first in _OF_ARRAYS else f"{first}.")
    for name in names.split():
        definition = OpDef(operation=prefix + name, **fields)
        for module in modules.split():
            assert f"{module}.{name}" not in DEFINITIONS, f"{module}.{name} has two entries"
            DEFINITIONS[f"{module}.{name}"] = definition


_VIEW = {"result": ResultKind.VIEW_OF_ANY}
"""Some give a view only in a corner, as `diff(x, 0)` does. A method's is of its receiver."""
_NUMBER = {"result": ResultKind.IMMUTABLE}
_WRITES = {"writes_first": True}
_EFFECT = {"pure": False, "ordered": True, "loadable": False}
_QUICK = {"quick": True}
_BOUNDED = {"grows": False}
_MEMORY = {"cost": Cost.MEMORY}
_FREE = {"cost": Cost.NOTHING}
_PARTIAL = {"raising": Raising.VALUES}
_TOTAL = {"raising": Raising.SHAPES}
_ADDS = {"raising": Raising.ADDITIONS}
_SPARES = {"spares_sparse": True}
_DENSE = {"densifies": True}
_REDUCTION = {"category": Category.REDUCTION}
_DESCRIPTION = {"category": Category.DESCRIPTION} | _SPARES | _DENSE
_ARITHMETIC = {"category": Category.ELEMENTWISE} | _QUICK | _MEMORY

# The entries are a table, which the formatter would spread out.
# fmt: off

# Operators.

_define("operator", "add", _ARITHMETIC, _TOTAL, _SPARES, ufunc="add")
_define("operator", "sub", _ARITHMETIC, _TOTAL, _SPARES, ufunc="subtract")
_define("operator", "mul", _ARITHMETIC, _TOTAL, _SPARES, ufunc="multiply")
_define("operator", "neg", _ARITHMETIC, _TOTAL, _SPARES, ufunc="negative")
_define("operator builtins", "abs", _ARITHMETIC, _TOTAL, ufunc="absolute")
_define("operator", "truediv", _ARITHMETIC, raising=Raising.DIVISOR, ufunc="divide")
_define("operator", "floordiv mod", _ARITHMETIC, raising=Raising.DIVISOR)
_define("operator", "and eq ge gt invert le lt ne or pos xor", _ARITHMETIC, _TOTAL)
_define("operator", "lshift rshift", _ARITHMETIC)
_define("operator", "pow", _ARITHMETIC, _PARTIAL, cost=Cost.COMPUTATION)
_define("operator", "matmul", _QUICK, _TOTAL, _SPARES)
_INDEXING = {"category": Category.INDEXING, "raising": Raising.INDEX} | _QUICK | _MEMORY
_define("operator", "getitem", _INDEXING, result=ResultKind.VIEW_OF_FIRST)
_define("operator", "setitem", _INDEXING, _WRITES)

# NumPy's functions that make a new array, and the methods of arrays that do.

_define("numpy method", "all any argmax argmin max min", _REDUCTION, _BOUNDED, _TOTAL)
_define("numpy method", "mean sum", _REDUCTION, _BOUNDED, _TOTAL, _DENSE)
_define("method", "item", _REDUCTION, _TOTAL)
_define("numpy method", "argsort cumprod prod trace", _BOUNDED)
_define("numpy method", "cumsum", _BOUNDED, keeps_order=True)
_define("numpy method", "copy", _BOUNDED, _MEMORY, _SPARES, _TOTAL, keeps_order=True)
_define("numpy", "concatenate", _BOUNDED, _MEMORY, keeps_order=True)
_define("numpy", "hstack roll stack vstack", _BOUNDED, _MEMORY)
_define("numpy", "identity sort", _BOUNDED)
_define("method", "flatten", _BOUNDED)
_define("numpy", "append", _MEMORY, _ADDS)
_define("numpy", "empty empty_like pad", _MEMORY)
_define("numpy", "full ones zeros", _MEMORY, category=Category.FILL)
_define("numpy", "full_like", _MEMORY, category=Category.FILL_LIKE)
_define("numpy", "ones_like zeros_like", _MEMORY, category=Category.FILL_LIKE, keeps_order=True)
_define("numpy method", "take", raising=Raising.INDEX)
_define("numpy", "delete", _PARTIAL)
_define("numpy method", """
    argpartition choose clip compress count_nonzero nonzero repeat searchsorted std var
""")
_define("numpy method", "dot", _TOTAL, _SPARES)
_define("method", "bit_count bit_length byteswap dumps is_integer tobytes tolist")
_define("method", "toarray todense", _SPARES, _DENSE)
_define("method", "maximum minimum multiply power", prefix="sparse.")
_define("numpy", """
    allclose amax amin angle arange argwhere array_equal array_equiv average bincount block
    busday_count busday_offset can_cast column_stack common_type convolve corrcoef correlate cov
    cross cumulative_prod cumulative_sum datetime_as_string diag_indices_from diagflat digitize
    dstack ediff1d einsum_path extract eye fix flatnonzero fromstring geomspace gradient i0 inner
    insert interp intersect1d is_busday isclose iscomplex isin isneginf isposinf isreal kron lexsort
    linspace logspace may_share_memory median min_scalar_type nanargmax nanargmin nancumprod
    nancumsum nanmax nanmean nanmedian nanmin nanpercentile nanprod nanquantile nanstd nansum nanvar
    outer packbits partition percentile poly polyadd polydiv polyfit polymul polysub polyval ptp
    quantile ravel_multi_index resize roots select setdiff1d setxor1d shares_memory sinc
    sort_complex take_along_axis tensordot tile trapezoid tri tril tril_indices_from triu
    triu_indices_from union1d unique unique_all unique_counts unique_inverse unique_values
    unpackbits unravel_index unwrap vander vdot where
""")
_define("numpy.linalg", "det", _REDUCTION, _BOUNDED, _TOTAL)
_define("numpy.linalg", "norm", _REDUCTION, _BOUNDED, raising=Raising.OPTIONS)  # Some take an SVD.
_define("numpy.linalg", "cholesky inv", _PARTIAL, _BOUNDED)
_define("numpy.linalg", "solve", _PARTIAL)
_define("numpy.linalg", """
    cond cross eig eigh eigvals eigvalsh lstsq matmul matrix_norm matrix_rank multi_dot outer pinv
    qr slogdet svd svdvals tensordot tensorinv tensorsolve trace vecdot vector_norm
""")
_define("numpy.fft", """
    fft fftfreq fftshift hfft ifft ifftshift ihfft irfft irfft2 irfftn rfft rfft2 rfftfreq rfftn
""")
_define("numpy.lib.scimath", "arccos arcsin arctanh log log10 log2 logn power sqrt")
_define("numpy.polynomial.polynomial", "polygrid2d polyval2d polyvalnd")
_define("numpy.char", "equal greater greater_equal less less_equal not_equal")
_define("numpy.strings", """
    _join _rsplit _split _splitlines capitalize center decode encode expandtabs ljust lower mod
    multiply partition replace rjust rpartition swapcase title translate upper zfill
""")
_define("numpy", """
    bartlett blackman diag_indices hamming hanning indices tril_indices triu_indices
""", result=ResultKind.COMPUTED)
_define("numpy", "ndenumerate ndindex", result=ResultKind.TUPLES)

# Those that may give a view.

_REARRANGEMENT = {"category": Category.REARRANGEMENT} | _VIEW | _SPARES
_define("numpy method", "swapaxes transpose", _REARRANGEMENT, _BOUNDED)
_define("numpy", "expand_dims", _REARRANGEMENT, _BOUNDED)
_define("numpy", "matrix_transpose", _REARRANGEMENT)
_define("attribute", "T", _REARRANGEMENT, _BOUNDED, _TOTAL)
_define("attribute", "mT", _REARRANGEMENT)
_define("numpy attribute", "imag real", _VIEW, _BOUNDED)
_define("numpy method", "astype ravel reshape squeeze", _VIEW, _BOUNDED)
_define("numpy method", "diagonal", _VIEW, _BOUNDED, _SPARES, _DENSE)
_define("numpy", "array asarray flip", _VIEW, _BOUNDED)
_define("numpy method", "round", _VIEW, _PARTIAL)
_define("numpy", """
    around asanyarray ascontiguousarray asfortranarray atleast_1d atleast_2d atleast_3d
    broadcast_arrays broadcast_to diag diff einsum fliplr flipud frombuffer histogram
    histogram_bin_edges histogram2d histogramdd ix_ moveaxis nan_to_num polyder polyint
    real_if_close require rollaxis rot90 trim_zeros unstack
""", _VIEW)
_define("method", """
    asformat conj conjugate filled getfield to_device tobsr todia todok tolil view
""", _VIEW)
_define("method", "tocoo tocsc tocsr", _VIEW, _SPARES)
_define("numpy", "array_split dsplit hsplit meshgrid split vsplit", result=ResultKind.ANYTHING)
_define("numpy", """
    bool complex64 complex128 float16 float32 float64 int8 int16 int32 int64 longdouble uint8 uint16
    uint32 uint64
""", _VIEW, _QUICK)
_define("numpy.linalg", "diagonal matrix_power matrix_transpose", _VIEW)
_define("numpy.fft", "fft2 fftn ifft2 ifftn", _VIEW)
_define("numpy.lib.stride_tricks", "sliding_window_view", _VIEW)
_define("numpy.lib.recfunctions", """
    append_fields drop_fields find_duplicates join_by merge_arrays rec_append_fields rec_drop_fields
    rec_join rename_fields repack_fields require_fields stack_arrays structured_to_unstructured
    unstructured_to_structured
""", _VIEW)

# Those that describe an array, that write into one, or that have effects.

_define("numpy", "ndim shape size", _DESCRIPTION, _NUMBER, _QUICK, _BOUNDED)
_define("numpy", "iscomplexobj isrealobj result_type", _DESCRIPTION)
_define("numpy", "dtype finfo iinfo isscalar issubdtype", _NUMBER, _QUICK)
_define("attribute", "dtype ndim shape size", _DESCRIPTION, _BOUNDED, _TOTAL, prefix="attribute.")
_define("attribute", "itemsize nbytes strides", _DESCRIPTION, prefix="attribute.")
_define("attribute", "nnz", _SPARES, _DENSE, prefix="attribute.")
_define("numpy method", "put", _WRITES)
_define("numpy", "copyto fill_diagonal place put_along_axis putmask", _WRITES)
_define("method", """
    eliminate_zeros fill partition setdiag setfield setflags sort sort_indices sum_duplicates
""", _WRITES, prefix="in_place.")
# These use files or print options, or call the user's code.
_define("numpy", """
    apply_along_axis apply_over_axes array2string array_repr array_str fromfile fromfunction
    fromiter genfromtxt loadtxt piecewise save savetxt savez savez_compressed
""", _EFFECT)
_define("numpy.lib.recfunctions", "apply_along_fields", _EFFECT)
_define("numpy.lib.recfunctions", """
    assign_fields_by_name recursive_fill_fields
""", _EFFECT, _VIEW, unknown=True)

# Random numbers.

_DRAWS = """
    beta binomial bytes chisquare choice dirichlet exponential f gamma geometric gumbel
    hypergeometric integers laplace logistic lognormal logseries multinomial
    multivariate_hypergeometric multivariate_normal negative_binomial noncentral_chisquare
    noncentral_f normal pareto permutation permuted poisson power rand randint randn random
    random_sample rayleigh standard_cauchy standard_exponential standard_gamma standard_normal
    standard_t triangular uniform vonmises wald weibull zipf
"""
_define("generator", f"{_DRAWS} shuffle", _WRITES, pure=False)
_define("numpy.random", _DRAWS, _EFFECT)
_define("numpy.random", "shuffle", _EFFECT, _WRITES)
_define("numpy.random", "seed", _EFFECT, _NUMBER)
_define("numpy.random", "RandomState default_rng", result=ResultKind.GENERATOR, pure=False)
_define("random", """
    expovariate gauss randint random randrange seed uniform
""", _EFFECT, _NUMBER, prefix="python.random.")

# Python's own functions.

_BUILTIN = _QUICK | _MEMORY
_define("builtins", """
    ascii bin callable complex format hash hex issubclass oct ord range repr str
""", _BUILTIN, _NUMBER)
_define("builtins", "isinstance", _BUILTIN, _NUMBER, _SPARES)
_define("builtins", "float", _BUILTIN, _NUMBER, _TOTAL)
_define("builtins", "bool", _BUILTIN, _NUMBER, _BOUNDED, _TOTAL)
_define("builtins", "len", _BUILTIN, _NUMBER, _BOUNDED, _DESCRIPTION, _FREE, _TOTAL)
_define("builtins", "all any", _BUILTIN, _NUMBER, _REDUCTION)
_define("builtins", "chr int", _BUILTIN, _NUMBER, _PARTIAL)
_define("builtins", "sum", _BUILTIN, _REDUCTION)
_define("builtins", "pow round", _BUILTIN, _PARTIAL)
_define("builtins", "divmod", _BUILTIN, raising=Raising.DIVISOR)
_define("builtins", "max min", _BUILTIN, result=ResultKind.ITEM)
_define("builtins", "next", _BUILTIN, _PARTIAL, result=ResultKind.ITEM)
_define("builtins", "dict frozenset list set sorted tuple", _MEMORY, result=ResultKind.COLLECTION)
_define("builtins", "iter", _BUILTIN, result=ResultKind.ITERATOR)
_define("builtins", "reversed", _BUILTIN, _FREE, result=ResultKind.ITERATOR)
_define("builtins", "enumerate zip", _BUILTIN, _FREE, result=ResultKind.TUPLES)
_define("builtins", "slice", _MEMORY)  # As an index, it picks many items, as an array does.
_define("builtins", "print", _EFFECT, _NUMBER, _MEMORY)
_define("math", "*", _QUICK, _PARTIAL, _NUMBER)
_define("math", "prod", _QUICK, _PARTIAL)
_define("cmath", "*", _QUICK, _PARTIAL, _NUMBER)
_define("bisect", "bisect_left bisect_right", _QUICK, _NUMBER)
_define("bisect", "insort_left insort_right", _QUICK, _NUMBER, _WRITES)
_define("collections", "deque", result=ResultKind.COLLECTION)
# A sparse matrix's shallow copy shares its data.
_define("copy", "copy", _MEMORY, result=ResultKind.ANYTHING)
_define("copy", "deepcopy", result=ResultKind.COMPUTED)
_define("fractions", "Fraction", _NUMBER)
_define("heapq", """
    heapify heappush heappushpop heapreplace
""", _QUICK, _WRITES, result=ResultKind.ITEM)
_define("heapq", "heappop", _QUICK, _WRITES, _PARTIAL, result=ResultKind.ITEM)
_define("itertools", "chain count cycle islice", _QUICK, result=ResultKind.ITERATOR)
_define("itertools", "combinations pairwise permutations product", result=ResultKind.TUPLES)
_define("time", "monotonic perf_counter process_time sleep time", _EFFECT, _NUMBER)

# The methods of containers.

_define("container", "count isdisjoint issubset issuperset", _NUMBER)
_define("container", "index", _NUMBER, _PARTIAL)
_define("container", "get", result=ResultKind.ITEM)
_define("container", """
    copy difference intersection symmetric_difference union
""", result=ResultKind.COLLECTION)
_define("container", "keys values", result=ResultKind.ITERATOR)
_define("container", "items", result=ResultKind.TUPLES)
_define("container", "setdefault", _WRITES, result=ResultKind.ITEM)
_define("container", "pop popleft", _WRITES, _PARTIAL, result=ResultKind.ITEM)
_define("container", "popitem", _WRITES, _PARTIAL, result=ResultKind.ANYTHING)
_define("container", "remove", _WRITES, _NUMBER, _PARTIAL)
_define("container", "add append appendleft extend", _WRITES, _NUMBER, _MEMORY, _ADDS, _SPARES)
_define("container", "clear discard insert reverse rotate sort update", _WRITES, _NUMBER, _MEMORY)

# SciPy.

_define("scipy.linalg", """
    bandwidth block_diag cdf2rdf cho_factor cho_solve cho_solve_banded cholesky cholesky_banded
    circulant companion convolution_matrix coshm cosm cossin dft diagsvd eig eig_banded eigh
    eigh_tridiagonal eigvals eigvals_banded eigvalsh eigvalsh_tridiagonal expm expm_cond
    expm_frechet fiedler fiedler_companion find_best_blas_type funm hadamard hankel helmert hilbert
    inv invhilbert invpascal ishermitian issymmetric khatri_rao kron ldl leslie lstsq lu lu_factor
    lu_solve matmul_toeplitz matrix_balance null_space ordqz orth orthogonal_procrustes pascal pinv
    pinvh polar qr qr_delete qr_insert qr_multiply qr_update qz rq rsf2csf schur signm sinhm sinm
    solve solve_banded solve_circulant solve_continuous_are solve_continuous_lyapunov
    solve_discrete_are solve_discrete_lyapunov solve_lyapunov solve_sylvester solve_toeplitz
    solve_triangular solveh_banded sqrtm subspace_angles svd svdvals tanhm tanm toeplitz
""", _PARTIAL)
_define("scipy.linalg", "det norm", _PARTIAL, _REDUCTION)
_define("scipy.linalg", "hessenberg", _PARTIAL, _VIEW)
# These draw from NumPy's global generator, the last two to estimate a norm.
_DRAWING = _EFFECT | _PARTIAL | {"loadable": True}
_define("scipy.linalg", "clarkson_woodruff_transform logm", _DRAWING)
_define("scipy.linalg", "fractional_matrix_power", _DRAWING, _VIEW)
_define("scipy.special", """
    ai_zeros assoc_laguerre bei_zeros beip_zeros ber_zeros bernoulli berp_zeros bi_zeros chebyc
    chebys chebyt chebyu comb diric ellip_harm ellip_harm_2 ellip_normal erf_zeros euler factorial
    factorial2 factorialk fresnel_zeros fresnelc_zeros fresnels_zeros gegenbauer genlaguerre h1vp
    h2vp hermite hermitenorm ivp jacobi jn_zeros jnjnp_zeros jnp_zeros jnyn_zeros jvp kei_zeros
    keip_zeros kelvin_zeros ker_zeros kerp_zeros kvp laguerre lambertw legendre lmbda log_softmax
    logsumexp lqmn lqn mathieu_even_coef mathieu_odd_coef multigammaln obl_cv_seq pbdn_seq pbdv_seq
    pbvv_seq perm polygamma pro_cv_seq riccati_jn riccati_yn roots_chebyc roots_chebys roots_chebyt
    roots_chebyu roots_gegenbauer roots_genlaguerre roots_hermite roots_hermitenorm roots_jacobi
    roots_laguerre roots_legendre roots_sh_chebyt roots_sh_chebyu roots_sh_jacobi roots_sh_legendre
    sh_chebyt sh_chebyu sh_jacobi sh_legendre sinc softmax softplus spherical_in spherical_jn
    spherical_kn spherical_yn stirling2 y0_zeros y1_zeros y1p_zeros yn_zeros ynp_zeros yvp zeta
    assoc_legendre_p assoc_legendre_p_all legendre_p legendre_p_all sph_harm_y sph_harm_y_all
    sph_legendre_p sph_legendre_p_all
""")
_define("scipy.sparse", """
    coo_array coo_matrix csc_array csc_matrix csr_array csr_matrix diags diags_array
""", _VIEW)
_define("scipy.sparse", "eye eye_array hstack identity kron vstack")
_define("scipy.sparse", "issparse", _SPARES, _DENSE)

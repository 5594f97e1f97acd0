"""NumPy's functions and methods, sorted by what they do to their arguments.

A function's name is its module's, less `numpy.`, then its own. Whatever is not here is
treated as an unknown call.
"""


def _names(text: str, module: str = "") -> frozenset[str]:
    return frozenset(f"{module}.{name}" if module else name for name in text.split())


FRESH_FUNCTIONS = (
    _names("""
        all allclose amax amin angle any append arange argmax argmin argpartition argsort
        argwhere array_equal array_equiv average bincount block busday_count busday_offset
        can_cast choose clip column_stack common_type compress concatenate convolve copy
        corrcoef correlate count_nonzero cov cross cumprod cumsum cumulative_prod
        cumulative_sum datetime_as_string delete diag_indices_from diagflat digitize dot dstack
        ediff1d einsum_path empty empty_like extract eye fix flatnonzero fromstring full
        full_like geomspace gradient hstack i0 identity inner insert interp
        intersect1d is_busday isclose iscomplex iscomplexobj isin isneginf isposinf isreal
        isrealobj kron lexsort linspace logspace max may_share_memory mean median min
        min_scalar_type nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian
        nanmin nanpercentile nanprod nanquantile nanstd nansum nanvar ndim nonzero ones
        ones_like outer packbits pad partition percentile poly polyadd polydiv polyfit polymul
        polysub polyval prod ptp quantile ravel_multi_index repeat resize result_type roll
        roots searchsorted select setdiff1d setxor1d shape shares_memory sinc size sort
        sort_complex stack std sum take take_along_axis tensordot tile trace trapezoid tri
        tril tril_indices_from triu triu_indices_from union1d unique unique_all unique_counts
        unique_inverse unique_values unpackbits unravel_index unwrap vander var vdot vstack
        where zeros zeros_like
    """)
    | _names(
        """
        cholesky cond cross det eig eigh eigvals eigvalsh inv lstsq matmul matrix_norm
        matrix_rank multi_dot norm outer pinv qr slogdet solve svd svdvals tensordot tensorinv
        tensorsolve trace vecdot vector_norm
        """,
        "linalg",
    )
    | _names("fft fftshift hfft ifft ifftshift ihfft irfft irfft2 irfftn rfft rfft2 rfftn", "fft")
    | _names("arccos arcsin arctanh log log10 log2 logn power sqrt", "lib.scimath")
    | _names("polygrid2d polyval2d polyvalnd", "polynomial.polynomial")
    | _names("equal greater greater_equal less less_equal not_equal", "char")
    | _names(
        """
        _join _rsplit _split _splitlines capitalize center decode encode expandtabs ljust lower
        mod multiply partition replace rjust rpartition swapcase title translate upper zfill
        """,
        "strings",
    )
)

# Some of these return their argument only in a corner, such as `diff(x, 0)` or `round(ints)`.
VIEW_FUNCTIONS = (
    _names("""
        around array array_split asanyarray asarray ascontiguousarray asfortranarray astype
        atleast_1d atleast_2d atleast_3d broadcast_arrays broadcast_to diag diagonal diff dsplit
        einsum expand_dims flip fliplr flipud frombuffer histogram histogram_bin_edges
        histogram2d histogramdd hsplit imag ix_ matrix_transpose meshgrid moveaxis nan_to_num
        polyder polyint ravel real real_if_close require reshape rollaxis rot90 round split
        squeeze swapaxes transpose trim_zeros unstack vsplit
    """)
    | _names("diagonal matrix_power matrix_transpose", "linalg")
    | _names("fft2 fftn ifft2 ifftn", "fft")
    | _names("sliding_window_view", "lib.stride_tricks")
    | _names(
        """
        append_fields drop_fields find_duplicates join_by merge_arrays rec_append_fields
        rec_drop_fields rec_join rename_fields repack_fields require_fields stack_arrays
        structured_to_unstructured unstructured_to_structured
        """,
        "lib.recfunctions",
    )
)

WRITING_FUNCTIONS = _names("copyto fill_diagonal place put put_along_axis putmask")

# These use files or print options, or call the user's code. They change no argument.
IMPURE_FUNCTIONS = _names("""
    apply_along_axis apply_over_axes array2string array_repr array_str fromfile fromfunction
    fromiter genfromtxt loadtxt piecewise save savetxt savez savez_compressed
    lib.recfunctions.apply_along_fields
""")

UNKNOWN_FUNCTIONS = _names("assign_fields_by_name recursive_fill_fields", "lib.recfunctions")

# Methods of arrays, scalars and SciPy's sparse matrices.
FRESH_METHODS = _names("""
    all any argmax argmin argpartition argsort bit_count bit_length byteswap choose clip
    compress copy count_nonzero cumprod cumsum dot dumps flatten is_integer item max maximum
    mean min minimum multiply nonzero power prod repeat searchsorted std sum take toarray
    tobytes todense tolist trace var
""")
VIEW_METHODS = _names("""
    asformat astype conj conjugate diagonal filled getfield ravel reshape round squeeze swapaxes
    to_device tobsr tocoo tocsc tocsr todia todok tolil transpose view
""")
WRITING_METHODS = _names("""
    eliminate_zeros fill partition put setdiag setfield setflags sort sort_indices sum_duplicates
""")

# Methods of random generators: each changes its generator.
RANDOM_METHODS = _names("""
    beta binomial bytes chisquare choice dirichlet exponential f gamma geometric gumbel
    hypergeometric integers laplace logistic lognormal logseries multinomial
    multivariate_hypergeometric multivariate_normal negative_binomial noncentral_chisquare
    noncentral_f normal pareto permutation permuted poisson power rand randint randn random
    random_sample rayleigh shuffle standard_cauchy standard_exponential standard_gamma
    standard_normal standard_t triangular uniform vonmises wald weibull zipf
""")

# Attributes that describe an array, and share no memory with it.
DESCRIBING_ATTRIBUTES = _names("dtype itemsize nbytes ndim nnz shape size strides")

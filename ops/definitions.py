"""`OpDef`: all that any layer may assume about one operation."""

import enum
from dataclasses import dataclass

from dataflow.values.abstract_types import AbstractType

OF_TENSORS = "tensor."
"""How the names of the operations of tensors start."""


class ResultKind(enum.Enum):
    """What a kernel's result is, and so which arguments it may share memory with."""

    FRESH = enum.auto()
    VIEW_OF_FIRST = enum.auto()
    VIEW_OF_ANY = enum.auto()
    IMMUTABLE = enum.auto()
    """A number, a string or the like."""
    ITEM = enum.auto()
    """An item of the first argument, or else one of the other arguments."""
    HOLDER = enum.auto()
    """A new container that holds the arguments."""
    COLLECTION = enum.auto()
    """A new container that holds the arguments' items."""
    ITERATOR = enum.auto()
    """An iterator over the arguments' items, or a live view of them."""
    TUPLES = enum.auto()
    """The same, with the items in tuples."""
    COMPUTED = enum.auto()
    """New arrays or containers. They may hold what the arguments hold."""
    ANYTHING = enum.auto()
    """The same, or any part of the arguments."""
    GENERATOR = enum.auto()
    """A random generator."""
    OUTSIDE = enum.auto()
    """A value that the caller has too, such as a global, of `OpDef.abstract_type`."""
    CLOSURE = enum.auto()
    """A function that keeps the arguments, and may do anything to them when it is called."""


class Category(enum.Enum):
    """How the shape of an operation's result follows from its arguments."""

    ELEMENTWISE = enum.auto()
    REDUCTION = enum.auto()
    """Of one array alone, it gives one number."""
    REARRANGEMENT = enum.auto()
    """It moves or adds axes, whatever their lengths."""
    INDEXING = enum.auto()
    FILL = enum.auto()
    """Its first argument is the shape."""
    FILL_LIKE = enum.auto()
    """Its first argument has the shape."""
    DESCRIPTION = enum.auto()
    """It tells the shape or the type of its argument, and nothing of its contents."""
    OTHER = enum.auto()


class Cost(enum.Enum):
    """What an operation spends its time on. Only speed may depend on this."""

    NOTHING = enum.auto()
    """It takes next to no time, even on a whole array."""
    MEMORY = enum.auto()
    """Two of these at once take more memory, and hardly less time."""
    COMPUTATION = enum.auto()


class Raising(enum.Enum):
    """On what it depends whether an operation raises, given numbers and arrays of numbers.

    Floating-point errors are apart: any operation of NumPy's raises them if it is told to.
    """

    UNKNOWN = enum.auto()
    """On anything."""
    VALUES = enum.auto()
    """The same, and that is a common way for a loop to end: it has a domain, or takes items."""
    SHAPES = enum.auto()
    """Only on types and shapes, which also decide those of its result. A reduction's arguments
    after the first, and all keywords, are options, whose values count."""
    OPTIONS = enum.auto()
    """The same without options, and on anything with them."""
    INDEX = enum.auto()
    """On types and shapes, and on its second argument."""
    DIVISOR = enum.auto()
    """The same, if they are Python's own numbers."""
    ADDITIONS = enum.auto()
    """It adds to its first argument, and that one's length and contents do not count."""


@dataclass(frozen=True, eq=False, kw_only=True)
class OpDef:
    """One operation, however it is spelled: `np.sum(x)` and `x.sum()` are one."""

    operation: str = ""
    """The name by which rules and back ends know it. A user's op, or an unknown call, has none."""
    category: Category = Category.OTHER

    pure: bool = True
    """It touches nothing but its arguments."""
    ordered: bool = False
    """It keeps program order with all other ordered operations."""
    unknown: bool = False
    """It may change any argument."""
    inert: bool = False
    """It only passes its arguments on or tells them apart, so none of their own code runs."""
    writes_first: bool = False
    """It changes its first argument. Any operation may also change its `out`."""
    spares_sparse: bool = False
    """It is known not to sort a sparse matrix in place, as many of SciPy's reads do."""
    densifies: bool = False
    """Its result is never sparse."""

    result: ResultKind = ResultKind.FRESH
    abstract_type: AbstractType = frozenset()
    grows: bool = True
    """Its result may have far more elements than its arguments together."""
    keeps_order: bool = False
    """Of arrays in C order it makes one in C order, whose dtype and rank follow from theirs."""
    ufunc: str = ""
    """The ufunc that gives the same bits on arrays of floats."""

    raising: Raising = Raising.UNKNOWN
    check: bool = False
    """It exists to raise, so it runs although nothing uses its result."""

    cost: Cost = Cost.COMPUTATION
    quick: bool = False
    """It takes next to no time, unless an argument is a whole array."""
    loadable: bool = False
    """A graph file may name it. It touches no file or process, and gives nothing callable."""

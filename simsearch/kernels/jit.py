"""How kernels are compiled and cached. Every use of Numba's private parts is here."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.extending import intrinsic, register_jitable
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray

from simsearch.progress import progress

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])
int64 = cast(Callable[[Any], int], np.int64)  # in a kernel, the two types are one
ZERO = int64(0)  # for a literal 0, Numba would compile the callee again

# Without Numba's runtime nothing can be allocated, but no array view pays for a reference count either.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


class _FilePerSignature(IndexDataCacheFile):  # type: ignore[misc]
    """Name each cached file after what it holds.

    Numba numbers them in a shared index, which two processes compiling at once can cross, and which does not notice
    an edit to a helper in another file.
    """

    def _name(self, key: object) -> str:
        digest = _SOURCES.copy()
        digest.update(repr((key, numba.__version__, numba.config.BOUNDSCHECK)).encode())
        return f"{Path(self._index_name).stem}.{digest.hexdigest()[:24]}.nbc"

    def save(self, key: object, data: object) -> None:
        with suppress(OSError):
            self._save_data(self._name(key), data)

    def load(self, key: object) -> object:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            return self._load_data(self._name(key))
        return None


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any], allocates: bool) -> None:
        super().__init__(function)
        self._cache_file.__class__ = _FilePerSignature
        self._allocates = allocates

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load without first importing the whole compiler, which takes longer than all the kernels do."""
        if self._allocates:
            rtsys.initialize(context)
        return self._load_overload(signature, context)


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """Says on a terminal what the wait is. Numba compiles on one thread at a time, and only what is not cached."""

    def __init__(self) -> None:
        self._dispatcher, self._shown = None, ExitStack()

    def on_start(self, compiling: Any) -> None:
        dispatcher = compiling.data["dispatcher"]
        if self._dispatcher is None and str(dispatcher.py_func.__module__).startswith(f"{__package__}."):
            self._dispatcher = dispatcher
            self._shown.enter_context(progress("Compiling for this CPU (first use only)", None, at_once=True))

    def on_end(self, compiling: Any) -> None:
        if compiling.data["dispatcher"] is self._dispatcher:
            self._dispatcher = None
            self._shown.close()


event.register("numba:compile", _CompileNotice())


def kernel(function: Function, *, allocates: bool = False) -> Function:
    """Compile on first use, for calls from Python. The code is cached on disk if any cache folder is writable."""
    dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS | {"_nrt": allocates})(function)
    with suppress(RuntimeError):
        dispatcher._cache = _Cache(function, allocates)
    return cast(Function, dispatcher)


def allocating_kernel(function: Function) -> Function:
    """A kernel that makes its own scratch arrays, which saves a small call much Python. Keep its hot loops in helpers.

    It must not return one: that runs Python code, in which a Ctrl-C would turn into a SystemError.
    """
    return kernel(function, allocates=True)


def helper(function: Function) -> Function:
    """Compile as a part of the kernels that call it."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def subroutine(function: Function) -> Function:
    """Like `helper`, for a long function with several callers, which is then compiled only once."""
    return cast(Function, register_jitable(forceinline=False, **_OPTIONS)(function))


def instruction(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Declare a Numba intrinsic: a function whose LLVM code we emit ourselves."""
    return cast(Callable[..., Any], intrinsic(typer))


def compile_target() -> tuple[str, str, str]:
    """Return LLVM's triple, CPU name and features for the code that Numba makes."""
    return cast(tuple[str, str, str], cpu_target.target_context.codegen().magic_tuple())


def one_row(context: Any, builder: Any, matrix_type: Any, pointer: Any, width: Any) -> Any:
    """Return the memory at a pointer as a matrix of one row."""
    matrix = context.make_array(matrix_type)(context, builder)
    size = width.type(context.get_abi_sizeof(context.get_data_type(matrix_type.dtype)))
    data = builder.bitcast(pointer, matrix.data.type)
    populate_array(matrix, data, [width.type(1), width], [builder.mul(width, size), size], size, None)
    return matrix._getvalue()


def frozen(array: Array) -> Array:
    """Return a read-only view: one compiled version then serves both kinds of array, and cannot write to either."""
    view = array.view()
    view.setflags(write=False)
    return view

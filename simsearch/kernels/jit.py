"""How kernels are compiled and cached."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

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


def instruction(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Declare a Numba intrinsic: a function whose LLVM code we emit ourselves."""
    return cast(Callable[..., Any], intrinsic(typer))


def frozen(array: Array) -> Array:
    """Return a read-only view: one compiled version then serves both kinds of array, and cannot write to either."""
    view = array.view()
    view.setflags(write=False)
    return view

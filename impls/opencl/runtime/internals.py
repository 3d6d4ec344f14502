"""All that we use of pyopencl beyond its public interface. pyproject.toml keeps it below the first untested version."""

import ctypes
import sys
from functools import cache

import pyopencl._cl


@cache
def driver_function(name: str) -> int:
    """The address of an OpenCL function, in the very loader that pyopencl's objects come from.

    pyopencl's own launch always makes an event, and takes 3 microseconds longer for that and for its arguments.
    """
    # Windows has one loader. Elsewhere a wheel brings its own, and a look-up in a module finds what that is linked to.
    library = ctypes.CDLL("OpenCL" if sys.platform == "win32" else pyopencl._cl.__file__)
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0

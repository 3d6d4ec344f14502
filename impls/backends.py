"""The back ends. Of candidates with the same price, the one that comes first here is chosen."""

from dispatch.core.backend import Backend
from dispatch.impls.numba.backend import NumbaBackend
from dispatch.impls.opencl.backend import OpenClBackend
from dispatch.impls.reference.backend import ReferenceBackend

REFERENCE = ReferenceBackend()
#: Its runner executes the launches of every back end.
NATIVE = NumbaBackend()
BACKENDS: tuple[Backend, ...] = (REFERENCE, NATIVE, OpenClBackend())

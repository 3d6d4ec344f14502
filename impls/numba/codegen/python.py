"""Python's C interface, for the numba code that reads a call's objects. Each object is its address."""

from dispatch.core.table import WORD_BYTES
from dispatch.impls.numba.codegen.hooks import external
from dispatch.impls.numba.internals import inline

#: In NumPy's C interface, the pointer to an array's data is the first word after the object's header.
DATA = object.__basicsize__ // WORD_BYTES

allocate, free, no_memory = map(external, ("PyMem_RawMalloc", "PyMem_RawFree", "PyErr_NoMemory"))
release_gil, take_gil = external("PyEval_SaveThread"), external("PyEval_RestoreThread")
bytes_of, list_size, list_item = map(external, ("PyBytes_AsString", "PyList_Size", "PyList_GetItem"))
attribute, hold, let_go = map(external, ("PyObject_GetAttr", "Py_IncRef", "Py_DecRef"))
int_value, new_int = external("PyLong_AsLongLong"), external("PyLong_FromLongLong")


@inline
def int_attribute(owner: int, name: int) -> int:
    found = attribute(owner, name)
    value = int_value(found)
    let_go(found)
    return value

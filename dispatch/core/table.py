"""Tables that Python writes and native code reads. Each is declared once, as a class, and both sides use its names."""

from typing import Self

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

WORD_BYTES = 8
#: Gives the words of a table.
words = astuple


class Table(Struct):
    """Each field is a 64-bit word, in the order of the declaration."""

    @classmethod
    def nbytes(cls) -> int:
        return WORD_BYTES * len(cls.__struct_fields__)

    @classmethod
    def offsets(cls) -> Self:
        """The table whose value for each field is that field's offset in bytes."""
        return cls(*range(0, cls.nbytes(), WORD_BYTES))

    @classmethod
    def dtype(cls) -> np.dtype:
        return np.dtype([(name, np.int64) for name in cls.__struct_fields__], align=True)

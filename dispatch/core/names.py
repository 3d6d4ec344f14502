"""The error for a name that is not known."""

from collections.abc import Iterable
from difflib import get_close_matches

#: Other libraries' names for what is an argument here.
_ELSEWHERE = dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_tanh", "gelu_pytorch_tanh", "gelu_approximate"),
    'that is gelu with approximate="tanh", or as a post-op ("gelu", "tanh")',
)


def _is_slip(given: str, name: str) -> bool:
    """Whether `given` can be a mistyped `name`. With more or fewer letters at an end or other digits, as in "log2",
    "tan" and "conv1d", it is more likely another function.
    """
    same_digits = [*filter(str.isdigit, given)] == [*filter(str.isdigit, name)]
    return given == name or (same_digits and given not in name and name not in given)


def unknown(kind: str, name: object, known: Iterable[str]) -> ValueError:
    names, given = sorted(known), str(name)[:64].lower()
    close = [other for other in get_close_matches(given, names, cutoff=0.88) if _is_slip(given, other)]
    close += [other for other in names if sorted(other) == sorted(given)]
    hint = f"did you mean {close[0]!r}?" if close else f"the names are {', '.join(names)}"
    return ValueError(f"unknown {kind} {name!r:.80}; {_ELSEWHERE.get(given, hint) if 'gelu' in names else hint}")

"""The source of a kernel that runs several maps in turn."""

import re
from collections.abc import Sequence

from dispatch.impls.ir.program import Program
from dispatch.impls.opencl.codegen.expressions import c_type
from dispatch.impls.opencl.codegen.source import FAULT_PARAMETERS, Writer, fill
from dispatch.impls.opencl.planning.arrange import Variant

_MACROS = re.compile(r"^#define (\w+)", re.MULTILINE)
_FUNCTIONS_AND_TYPES = re.compile(r"^(?:INLINE \w+|(?:typedef .*)?}) (\w+)[(;]", re.MULTILINE)


def _numbered(source: str, number: int) -> str:
    """C has one space of names, so each map's get its number, and its macros end with it."""
    names = dict.fromkeys(_FUNCTIONS_AND_TYPES.findall(source))
    source = "".join([f"#define {name} {name}_{number}\n" for name in names]) + "#define CHAINED\n" + source
    return source + "".join([f"#undef {name}\n" for name in dict.fromkeys(_MACROS.findall(source))])


def chain_source(maps: Sequence[tuple[Program, Variant]]) -> str:
    """Its arguments are those of the maps, kind by kind. A null pointer stands for the first map's first store."""
    parts, parameters, lines = [], [], []
    base = f"p0_{maps[0][0].stores[0][0]}"
    for number, (program, variant) in enumerate(maps):
        writer = Writer(program, variant)
        pointers = {f"p{number}_{n}": f"global {c_type(program.slots[n].dtype)} *" for n in writer.memory}
        given = [f"{name} ? {name} : ({kind}){base}" for name, kind in pointers.items()]
        given += ["faults", "own_fault"] * ("checked" in program.ops)
        parts.append(_numbered(writer.map(), number))
        parameters += [kind + name for name, kind in pointers.items()]
        lines.append(f"MAP({number}, (group, shapes.of{number}, calls.of{number}, {', '.join(given)}))")
    parameters += FAULT_PARAMETERS * any(["checked" in program.ops for program, _ in maps])
    return fill(
        "chain",
        parts=parts,
        shapes=[f"Shape_{number} of{number};" for number in range(len(maps))],
        calls=[f"Call_{number} of{number};" for number in range(len(maps))],
        group=maps[0][1].group,
        parameters=", ".join(parameters),
        maps=lines,
    )

"""The terms of launches on a device."""

import math
from collections.abc import Iterable

from dispatch.core.device import DeviceFacts
from dispatch.core.dtypes import F64
from dispatch.core.implementation import Terms
from dispatch.impls.lowering.attention import keys_seen
from dispatch.impls.opencl.planning import arrange
from dispatch.impls.opencl.planning.arrange import BUSY_ITEMS, DEPTH, NUMBER, Arrangement, Flash, Tile

#: The unit in which a GPU reads memory.
SECTOR_BYTES = 32
#: The order of a GPU's last cache. OpenCL does not report it.
CACHE_BYTES = 32 << 20


def _select_terms(arranged: Arrangement, per_unit: int, waves: int) -> dict[str, float]:
    launch, variant = arranged.launch, arranged.variant
    capacity = variant.entries * arranged.team
    kept = min(launch.k, capacity // 2)
    # After a sort the bar is so much higher that the row goes on for `capacity / kept` times as long until the next.
    # A large team finds its first bar by counting, for a whole trip.
    first = max(capacity, arranged.team * DEPTH * variant.lanes * (arranged.team >= arrange.COUNTING_TEAM))
    sorts, rounds = 1 + math.log(max(launch.piece / first, 1), capacity / kept), -(-launch.k // kept)
    if launch.piece < capacity:
        rounds = 1
    steps = rounds * sorts * math.comb(capacity.bit_length(), 2)
    return {
        "trips in turn": waves * rounds * -(-arranged.piece // (arranged.team * DEPTH)),
        "sorting steps in turn": waves * steps,
        "exchanges of the busiest unit": per_unit * steps * variant.group * variant.entries / 2,
    }


def launch_terms(arranged: Arrangement, facts: DeviceFacts) -> dict[str, float]:
    program, variant = arranged.launch.program, arranged.variant
    elements = arranged.launch.nest.rows * arranged.launch.nest.length
    # A stack is the one reduced axis of its map, and the last kept one counts its parts.
    axes = (*arranged.kept[: -1 if variant.stacked else None], *arranged.reduced)
    passes = len(program.stages) + program.stores_elements
    nbytes = wasted = accesses = 0.0
    for n, slot in enumerate(program.slots):
        if slot.use != "index" and variant.modes[n] != NUMBER:
            size, stride = slot.dtype.itemsize, abs(arranged.lane_strides[n])
            own = math.prod([axis.size for axis in axes if axis.strides[n]]) * (variant.lanes if stride else 1)
            nbytes += own * size
            accesses += own / (1 if variant.modes[n] == arrange.STRIDED else variant.lanes)
            if variant.skeleton != "transpose" and stride > 1:
                wasted += own * (min(stride * size, SECTOR_BYTES) - size)
    operations = program.operations[0] / (min(arranged.tiles, DEPTH) if variant.stacked else 1)
    lead = elements * program.itemsizes[0]
    # Units take groups whole, so the busiest one has its share rounded up; with few groups the rest of a GPU idles.
    per_unit = -(-arranged.groups // facts.units)
    waves = -(-per_unit * variant.group // BUSY_ITEMS)
    terms = {
        "launches": 1,
        "bytes": nbytes,
        "bytes beyond the cache": max(nbytes - CACHE_BYTES, 0),
        "wasted bytes": wasted,
        "bytes of the busiest unit": nbytes * per_unit / arranged.groups,
        "accesses of the busiest unit": accesses * per_unit / arranged.groups,
        "operations of the busiest unit": elements * operations * per_unit / arranged.groups,
    }
    if variant.skeleton == "select":
        return terms | _select_terms(arranged, per_unit, waves)
    if variant.skeleton != "fold":
        # Stored models have this name for a transpose's waves.
        return terms | {"map waves" if variant.skeleton == "map" else "turn waves": waves}
    inner = (arranged.kept if variant.columns else arranged.reduced)[0].size
    together = min(inner, variant.group // arranged.team if variant.columns else arranged.team)
    stretch = together * variant.lanes * program.itemsizes[0]
    trips = -(-arranged.piece // (arranged.team * DEPTH))
    rounds = len(program.stages) * (1 + (arranged.team.bit_length() + 1) // 3)
    if program.scans:
        rounds = trips * (2 + arranged.team.bit_length() // 2)
    return terms | {
        "bytes read again": 0 if variant.held else lead * (passes - 1),
        "bytes in short stretches": lead
        * (passes if not variant.held else 1)
        * max(0, 1 - stretch / (4 * SECTOR_BYTES)),
        "trips in turn": waves * trips * (1 if variant.held else passes),
        "barriers in turn": waves * rounds,
        "folded lanes of the busiest unit": per_unit
        * variant.group
        * rounds
        * (variant.lanes if variant.columns else 1),
    }


def tile_terms(arranged: Arrangement, tile: Tile, facts: DeviceFacts) -> Terms:
    per_unit = -(-arranged.groups * arranged.launch.pieces // facts.units)
    steps, program = arranged.piece // tile.step, arranged.launch.program
    fetches = sum(tile.side * tile.step // factor.width for factor in (tile.a, tile.b))
    return {
        "launches": 1,
        f"{'float64 ' * (F64 in program.dtypes)}steps of the busiest unit": per_unit * steps,
        "fetches of the busiest unit": per_unit * steps * fetches,
        "steps in turn": -(-per_unit * arranged.variant.group * (tile.item // 4) // BUSY_ITEMS) * steps,
        "stores of the busiest unit": per_unit * tile.side**2 / arranged.variant.lanes,
        "operations of the busiest unit": per_unit * tile.side**2 * sum(program.operations),
    }


def attention_terms(arranged: Arrangement, flash: Flash, facts: DeviceFacts) -> Terms:
    (features, keys), queries = (axis.size for axis in arranged.reduced), arranged.kept[1].size
    rows, step, group = flash.down * flash.own_rows, flash.across * flash.own_keys, arranged.variant.group
    seen = keys_seen(queries, keys, rows, flash.causal)
    per_unit, blocks = -(-arranged.groups * arranged.layers // facts.units), -(-seen // (step * arranged.layers))
    both, program = features + flash.slices * flash.across * flash.run, arranged.launch.program
    return {
        "launches": 1,
        f"{'float64 ' * (F64 in program.dtypes)}attention products of the busiest unit": per_unit
        * blocks
        * rows
        * step
        * both,
        "keys of the busiest unit": per_unit * blocks * step * both,
        "scores of the busiest unit": per_unit * blocks * rows * step,
        "chunks in turn": -(-per_unit * group * 2 // BUSY_ITEMS)
        * blocks
        * (-(-features // flash.chunk) + flash.slices),
    }


def query_terms(arranged: Arrangement, flash: Flash, facts: DeviceFacts) -> Terms:
    features, keys = (axis.size for axis in arranged.reduced)
    seen, per_unit = keys_seen(arranged.kept[1].size, keys, 1, flash.causal), -(-arranged.groups // facts.units)
    waves, loads = -(-per_unit * arranged.variant.group // BUSY_ITEMS), -(-features // flash.chunk) + 1
    return {
        "launches": 1,
        "queries in turn": waves,
        "blocks of keys in turn": waves * -(-seen // (flash.down * flash.own_keys)) * loads,
        "key vectors of the busiest unit": per_unit * seen * loads * flash.chunk / flash.widths[1],
    }


def summed_terms(arrangements: Iterable[Arrangement], facts: DeviceFacts) -> Terms:
    total: dict[str, float] = {"calls": 1}
    for arranged in arrangements:
        tile, flash = arranged.variant.tile, arranged.variant.flash
        if flash:
            terms = (query_terms if arranged.variant.skeleton == "query" else attention_terms)(arranged, flash, facts)
        else:
            terms = tile_terms(arranged, tile, facts) if tile else launch_terms(arranged, facts)
        for name, amount in terms.items():
            total[name] = total.get(name, 0) + amount
    return total

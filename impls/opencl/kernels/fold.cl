// Reductions and norms. A team of work-items shares each row, or one piece of it, and a group holds several teams.
//
// With COLUMNS the lanes of a vector are different rows, and so are neighbouring work-items; without, both run along
// one row. With HELD a row fits its team's registers, and is read from memory once for all passes.

#define ROW_LANES (COLUMNS ? LANES : 1)
#define ROW (COLUMNS ? lane : 0)
#define RADIX 8
// The global fence is for calls in place: every work-item has read what it samples before another overwrites it.
#define SYNCHRONISE barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

// The vectors of this work-item, DEPTH at a time. Past the end it loads its first one again, and does not use it.
#define TRIPS for (uint step = first + member; step < end; step = HELD ? end : step + DEPTH * team)
#define EXISTS(d) (step + (d) * team < end)
#define PLACE(name, index) Place name = origin; LOCATE(name, reduced, 0, REDUCED, index)

// Kahan's summation, so that a long row does not drift. An infinite sum has no error to carry.
#define ADD_UP(T, total, lost, term) { \
    const T corrected = (term) - lost, sum = total + corrected; \
    lost = isfinite(sum) ? (sum - total) - corrected : 0; \
    total = sum; \
}

typedef struct {
    Place place;
    $members
} Item;

$combiners

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void run($parameters) {
    $prologue
    local int repeat;
    $row_values
    const uint id = get_local_id(0), team = 1 << shape.team_bits, teams = GROUP >> shape.team_bits;
    const uint member = COLUMNS ? id >> (GROUP_BITS - shape.team_bits) : id & (team - 1);
    const uint spacing = COLUMNS ? teams : 1, leader = id - member * spacing;
    const uint piece = quotient(get_group_id(0), shape.blocks), block = get_group_id(0) - piece * shape.blocks.size;
    const uint row = block * teams + (COLUMNS ? id & (teams - 1) : id >> shape.team_bits);
    const uint first = piece * shape.piece, last = min(shape.length, first + shape.piece) - 1;
    const uint count = (last + 1 - first) * (LANES / ROW_LANES);
    // A team past the last row has no elements, but has to reach every barrier.
    const bool active = row < shape.rows;
    const uint end = active ? last + 1 : first;

    Place origin;
    EACH(slot, SLOTS) origin.at[slot] = (int)piece * shape.piece_stride[slot];
    LOCATE(origin, kept, 0, KEPT, min(row, shape.rows - 1))
    Item head, item[DEPTH];
    $head_loads

    $stages

#if STORES_ELEMENTS
    TRIPS {
        EACH(d, DEPTH) {
            PLACE(place, EXISTS(d) ? step + d * team : step)
            item[d].place = place;
            $loads
        }
        EACH(d, DEPTH) if (EXISTS(d)) {
            const Place place = item[d].place;
            EACH(lane, LANES) {
                $formulas
            }
            $stores
        }
    }
#else
    if (active && member == 0) {
        const Place place = origin;
        EACH(lane, ROW_LANES) {
            $formulas
        }
        $stores
    }
#endif
}

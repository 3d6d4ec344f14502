// Reductions and norms, by a team of work-items for each row.
//
// With COLUMNS the lanes of a vector are different rows, and so are neighbouring work-items; without, both run along
// one row. With HELD a row fits its team's registers, and is read from memory once for all passes.

#define RADIX 8
// The global fence is for calls in place: every work-item has read what it samples before another overwrites it.
#define SYNCHRONISE barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

// The vectors of this work-item, DEPTH at a time. Past the end it loads its first one again, and does not use it.
#define TRIPS for (uint step = first + member; step < end; step = HELD ? end : step + DEPTH * team)
#define EXISTS(d) (step + (d) * team < end)

typedef struct {
    Place place;
    $members
} Item;

$combiners

KERNEL run($parameters) {
    $prologue
    local int repeat;
    $row_values
    $team
    const uint count = (last + 1 - first) * (LANES / ROW_LANES);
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

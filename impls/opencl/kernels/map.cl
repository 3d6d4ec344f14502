// An elementwise map. A group takes `piece` vectors, and each work-item every GROUP-th of them.
//
// With STACKED, a work-item's vectors follow each other along the outermost axis, which is also the one reduced axis. The
// index slots in STAYING do not move along it, so what is made of them alone is worked out once.

#if STACKED
#define EXISTS(d) (quotient(first, shape.blocks) * DEPTH + (d) < shape.length)
#else
#define EXISTS(d) (first + (d) * GROUP < end)
#endif

typedef struct {
    Place place;
    $members
} Item;

KERNEL run($parameters) {
    $prologue
    const uint first = get_group_id(0) * shape.piece + get_local_id(0);
    const uint end = min(shape.rows, (uint)(get_group_id(0) + 1) * shape.piece);
    if (first >= end) return;

    // All loads come first, with no branch among them, so that they are in flight together.
    Item item[DEPTH];
    EACH(d, DEPTH) {
        Place place = {{0}};
#if STACKED
        LOCATE(place, kept, 0, KEPT, first)
        EACH(slot, SLOTS) if (!STAYING(slot)) place.at[slot] += (EXISTS(d) ? d : 0) * shape.reduced[0].stride[slot];
#else
        LOCATE(place, kept, 0, KEPT, EXISTS(d) ? first + d * GROUP : first)
#endif
        item[d].place = place;
        $loads
    }
    EACH(d, DEPTH) {
        const Place place = item[d].place;
        $gathers
    }
    EACH(d, DEPTH) if (EXISTS(d)) {
        const Place place = item[d].place;
        EACH(lane, LANES) {
            $formulas
        }
        $stores
    }
}

// An elementwise map. A group takes `piece` vectors, and each work-item every GROUP-th of them.
//
// With STACKED, a work-item takes `tiles` vectors that follow each other along the outermost axis, which is also the one
// reduced axis. The index slots in STAYING do not move along it, so what is made of them alone is worked out once.

#if STACKED
#define EXISTS(d) (done + (d) < height)
#else
#define EXISTS(d) (first + (d) * GROUP < end)
#endif

typedef struct {
    Place place;
    $members
} Item;

// With CHAINED it is a part of chain.cl.
#ifdef CHAINED
INLINE void run(const uint group, $parameters) {
#else
KERNEL run($parameters) {
    const uint group = get_group_id(0);
#endif
    $prologue
    const uint first = group * shape.piece + get_local_id(0);
    const uint end = min(shape.rows, (group + 1) * shape.piece);
    if (first >= end) return;

    Place corner = {{0}};
#if STACKED
    LOCATE(corner, kept, 0, KEPT, first)
    const uint height = min(shape.tiles.size, shape.length - quotient(first, shape.blocks) * shape.tiles.size);
    for (uint done = 0; done < height; done += DEPTH)
#endif
    {
        // All loads come first, with no branch among them, so that they are in flight together.
        Item item[DEPTH];
        EACH(d, DEPTH) {
            Place place = corner;
#if STACKED
            const int step = EXISTS(d) ? done + d : done;
            EACH(slot, SLOTS) if (!STAYING(slot)) place.at[slot] += step * shape.reduced[0].stride[slot];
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
}

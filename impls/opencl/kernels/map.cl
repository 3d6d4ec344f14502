// An elementwise map. A group takes `piece` vectors, and each work-item every GROUP-th of them.

typedef struct {
    Place place;
    $members
} Item;

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void run($parameters) {
    $prologue
    const uint first = get_group_id(0) * shape.piece + get_local_id(0);
    const uint end = min(shape.rows, (uint)(get_group_id(0) + 1) * shape.piece);
    if (first >= end) return;

    // All loads come first, with no branch among them, so that they are in flight together.
    Item item[DEPTH];
    EACH(d, DEPTH) {
        Place place = {{0}};
        LOCATE(place, kept, 0, KEPT, first + d * GROUP < end ? first + d * GROUP : first)
        item[d].place = place;
        $loads
    }
    EACH(d, DEPTH) {
        const Place place = item[d].place;
        $gathers
    }
    EACH(d, DEPTH) if (first + d * GROUP < end) {
        const Place place = item[d].place;
        EACH(lane, LANES) {
            $formulas
        }
        $stores
    }
}

// A map whose operand is contiguous along axis 1, while the result is along axis 0.
//
// A work-item takes DEPTH x LANES elements, loaded along one axis and stored along the other, so the transposition
// happens in its registers. A group covers a tile that is wide enough both ways to use whole cache lines.

typedef struct {
    Place place;
    $members
} Item;

#define LOAD_transposed(n, T, Word, words) EACH(lane, LANES) { \
    VECTOR(T, DEPTH, Word, words) column; \
    EACH(w, words) column.word[w] = ((global const Word *)(p##n + corner.at[n] + lane * shape.lane_stride[n]))[w]; \
    EACH(d, DEPTH) item[d].x##n.lane[lane] = column.lane[d]; \
}

KERNEL run($parameters) {
    $prologue
    const uint strip = quotient(get_group_id(0), shape.blocks), outer = quotient(strip, shape.tiles);
    const uint width = 1 << shape.team_bits, height = GROUP >> shape.team_bits;
    const uint column = (get_group_id(0) - strip * shape.blocks.size) * width + (get_local_id(0) & (width - 1));
    const uint row = ((strip - outer * shape.tiles.size) * height + (get_local_id(0) >> shape.team_bits)) * DEPTH;
    const uint rows = shape.kept[1].divisor.size;
    if (column >= shape.kept[0].divisor.size || row >= rows) return;

    Place corner;
    EACH(slot, SLOTS) corner.at[slot] = (int)column * shape.kept[0].stride[slot] + (int)row * shape.kept[1].stride[slot];
    LOCATE(corner, kept, 2, KEPT, outer)

    Item item[DEPTH];
    $transposed_loads
    EACH(d, DEPTH) {
        Place place = corner;
        EACH(slot, SLOTS) place.at[slot] += (row + d < rows ? d : 0) * shape.kept[1].stride[slot];
        item[d].place = place;
        $loads
    }
    EACH(d, DEPTH) if (row + d < rows) {
        const Place place = item[d].place;
        EACH(lane, LANES) {
            $formulas
        }
        $stores
    }
}

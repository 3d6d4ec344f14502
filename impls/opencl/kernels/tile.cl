// Matrix products and convolutions. A group computes TILE x TILE of the product, and a work-item ITEM x ITEM of that.
//
// The kept axes are COLUMN_AXES along which only factor B moves, then ROW_AXES along which only A does, then the batch.
// The reduced axes are the inner index, and `piece` of it is one group's share. A convolution's patches are never
// copied: they are just more axes, and its padding is a test of each position.

#define SIDE (TILE / ITEM)
#define FOURS (ITEM / 4)
// Four more than a row needs, so that work-items which store down a column meet different banks.
#define PITCH (TILE + 4)

typedef struct {
    $members
} Item;

// Each factor is fetched WIDTH elements at a time, by neighbours that lie along the inner index or across it.
#define FETCHES(X) (TILE * STEP / (X##_WIDTH * GROUP))
#define INNER_OF(X, j) (X##_ALONG ? (id + (j) * GROUP) % (STEP / X##_WIDTH) * X##_WIDTH : (id + (j) * GROUP) / (TILE / X##_WIDTH))
#define OUTER_OF(X, j) (X##_ALONG ? (id + (j) * GROUP) / (STEP / X##_WIDTH) : (id + (j) * GROUP) % (TILE / X##_WIDTH) * X##_WIDTH)

// Past the edge of the product a fetch repeats the last position, and its sums are never stored.
#define AIM(X, first_axis, end_axis, start, count) \
    Place X##_place[FETCHES(X)]; \
    T X##_next[FETCHES(X)][X##_WIDTH]; \
    EACH(j, FETCHES(X)) { \
        X##_place[j] = origin; \
        LOCATE(X##_place[j], kept, first_axis, end_axis, min(start + OUTER_OF(X, j), count - (X##_ALONG ? 1 : X##_WIDTH))) \
    }

#define FETCH(X, from) EACH(j, FETCHES(X)) { \
    Place place = X##_place[j]; \
    LOCATE(place, reduced, 0, REDUCED, from + INNER_OF(X, j)) \
    X##_Vector raw; \
    EACH(lane, X##_WIDTH) raw.lane[lane] = 0; \
    if (from + INNER_OF(X, j) < end && X##_INSIDE) X##_LOAD(raw, place.at[X##_SLOT]); \
    EACH(lane, X##_WIDTH) X##_next[j][lane] = X##_value(raw.lane[lane]); \
}

#define PUBLISH(X, buffer) EACH(j, FETCHES(X)) { \
    local T *to = (local T *)X##_tile[buffer] + INNER_OF(X, j) * PITCH + OUTER_OF(X, j); \
    if (X##_WIDTH == 4 && !X##_ALONG) *(local T4 *)to = vload4(0, X##_next[j]); \
    else EACH(lane, X##_WIDTH) to[lane * PITCH] = X##_next[j][lane]; \
}

// A work-item's elements come in fours, half a tile apart, so that neighbours read neighbouring local memory.
#define WITHIN(position, n) ((n) / 4 * (TILE / FOURS) + (position) * 4 + (n) % 4)

// A large item has no registers to spare for its earlier sums. `team_bits` is 0 in a tile, but to the compiler this
// index changes from step to step, so it leaves them in memory.
#define EARLIER(n, from) earlier[(n) + (ITEM > 4 ? shape.team_bits & (from) : 0)]
// Four vectors are loaded at a time, so that their waits overlap.
#define ADD_EARLIER(from) EACH(batch, ITEM * FOURS / 4) { \
    union { T4 four[4]; T lane[16]; } some; \
    EACH(n, 4) some.four[n] = EARLIER(4 * batch + n, from); \
    EACH(n, 16) sum[(16 * batch + n) / ITEM][n % ITEM] += some.lane[n]; \
}

$factors

KERNEL run($parameters) {
    $prologue
    local T4 A_tile[2][STEP * PITCH / 4], B_tile[2][STEP * PITCH / 4];
    const uint id = get_local_id(0);
    // 32 neighbouring work-items cover 8 x 4 positions, which is the least that they can read between them.
    const uint x = id % 8 + id / 32 % (SIDE / 8) * 8, y = id / 8 % 4 + id / (4 * SIDE) * 4;
    const uint strip = quotient(get_group_id(0), shape.blocks), layer = quotient(strip, shape.tiles);
    const uint first_column = (get_group_id(0) - strip * shape.blocks.size) * TILE, first_row = (strip - layer * shape.tiles.size) * TILE;
    const uint first = get_group_id(1) * shape.piece, end = min(shape.length, first + shape.piece);
    uint columns = 1, rows = 1;
    EACH(axis, COLUMN_AXES) columns *= shape.kept[axis].divisor.size;
    EACH(axis, ROW_AXES) rows *= shape.kept[COLUMN_AXES + axis].divisor.size;

    Place origin;
    EACH(slot, SLOTS) origin.at[slot] = (int)get_group_id(1) * shape.piece_stride[slot];
    LOCATE(origin, kept, COLUMN_AXES + ROW_AXES, KEPT, layer)
    AIM(A, COLUMN_AXES, COLUMN_AXES + ROW_AXES, first_row, rows)
    AIM(B, 0, COLUMN_AXES, first_column, columns)

    // So that a long sum does not drift, it moves to `earlier` after every TERMS_PER_ACCUMULATOR terms.
    T sum[ITEM][ITEM];
    T4 earlier[ITEM * FOURS];
    EACH(i, ITEM) EACH(j, ITEM) sum[i][j] = 0;
    FETCH(A, first)
    FETCH(B, first)
    int buffer = 0;
    for (uint from = first; from < end;) {
        for (const uint stop = min(end, from + TERMS_PER_ACCUMULATOR); from < stop; from += STEP, buffer ^= 1) {
            // With two buffers one barrier does: nobody can be two steps ahead of one who still reads.
            PUBLISH(A, buffer)
            PUBLISH(B, buffer)
            barrier(CLK_LOCAL_MEM_FENCE);
            FETCH(A, from + STEP)
            FETCH(B, from + STEP)
            EACH(k, STEP) {
                union { T4 four[FOURS]; T lane[ITEM]; } a, b;
                EACH(q, FOURS) {
                    a.four[q] = A_tile[buffer][(k * PITCH + q * (TILE / FOURS)) / 4 + y];
                    b.four[q] = B_tile[buffer][(k * PITCH + q * (TILE / FOURS)) / 4 + x];
                }
                EACH(i, ITEM) EACH(j, ITEM) sum[i][j] = fma(a.lane[i], b.lane[j], sum[i][j]);
            }
        }
        if (from < end) {
            if (from - first > TERMS_PER_ACCUMULATOR) ADD_EARLIER(from)
            EACH(i, ITEM) EACH(q, FOURS) {
                EARLIER(i * FOURS + q, from) =
                    (T4)(sum[i][4 * q], sum[i][4 * q + 1], sum[i][4 * q + 2], sum[i][4 * q + 3]);
                EACH(lane, 4) sum[i][4 * q + lane] = 0;
            }
        }
    }
    if (end - first > TERMS_PER_ACCUMULATOR) ADD_EARLIER(end)

    EACH(i, ITEM) EACH(j, ITEM / LANES) {
        const uint row = first_row + WITHIN(y, i), column = first_column + WITHIN(x, j * LANES);
        if (row < rows && column < columns) {
            Place place = origin;
            LOCATE(place, kept, 0, COLUMN_AXES, column)
            LOCATE(place, kept, COLUMN_AXES, COLUMN_AXES + ROW_AXES, row)
            Item item;
            $loads
            EACH(lane, LANES) {
                $formulas
            }
            $stores
        }
    }
}

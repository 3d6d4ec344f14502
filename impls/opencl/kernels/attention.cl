// Attention. A group takes ROWS queries of one head of keys, and goes through its piece of the keys KEYS at a time.
//
// The work-items stand DOWN by ACROSS. Each has OWN_ROWS queries, and of those the scores of OWN_KEYS keys, and the
// weighted sums of SLICES runs of RUN features. lowering/attention.py says what a peak and a total are.
// The kept axes are the values' features, the queries, the query heads of a group, and the batch. The reduced ones are
// the features and the keys.

#define ROWS (DOWN * OWN_ROWS)
#define KEYS (ACROSS * OWN_KEYS)
#define SLICE (ACROSS * RUN)
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
// Four more than a row needs, so that work-items which read down a column meet different banks.
#define PITCH (LARGER(CHUNK, KEYS) + 4)
// With one row of work-items no value is used twice, so the values are read where they lie.
#define STAGES_VALUES (DOWN > 1)
#define KEY_PITCH (LARGER(CHUNK, STAGES_VALUES * SLICE) + 4)
#define STRIDE(axes, axis, slot) shape.axes[axis].stride[slot]
#define ROW_OF(i) (y + (i) * DOWN)
#define KEY_OF(j) (x + (j) * ACROSS)

// A GPU keeps arrays in registers only if the loops over them are unrolled. For the largest, PoCL then takes minutes.
#ifdef ON_CPU
#define UNROLLED(how) _Pragma("nounroll")
#else
#define UNROLLED(how) _Pragma(how)
#endif
#define EVERY(name, count) UNROLLED("unroll") for (int name = 0; name < (count); name++)

typedef $real T;
typedef ${real}4 T4;
typedef union { T4 four; T lane[4]; } Four;
typedef struct {
    $members
} Item;

$functions

// `rows` by `columns` elements of operand X go to local memory by way of registers, X_WIDTH at a time, so that all the
// loads are in flight together. What does not exist is zero.
#define FETCHES(X, rows, columns) (((rows) * (columns) - 1) / (GROUP * X##_WIDTH) + 1)
#define EACH_FETCH(X, rows, columns, body) EACH(fetch, FETCHES(X, rows, columns)) { \
    const uint n = (id + fetch * GROUP) * X##_WIDTH, row = n / (columns), column = n % (columns); \
    if ((rows) * (columns) % (GROUP * X##_WIDTH) == 0 || row < (rows)) { body } \
}
#define FETCH(X, rows, columns, exists, offset) EACH_FETCH(X, rows, columns, \
    EACH(lane, X##_WIDTH) X##_next[fetch].lane[lane] = 0; \
    if (exists) X##_LOAD(X##_next[fetch], offset);)
#define PUBLISH(X, rows, columns, to, pitch) EACH_FETCH(X, rows, columns, \
    Four own; \
    EACH(lane, X##_WIDTH) own.lane[lane] = X##_value(X##_next[fetch].lane[lane]); \
    if (X##_WIDTH == 4) to[(row * (pitch) + column) / 4] = own.four; \
    else ((local T *)to)[row * (pitch) + column] = own.lane[0];)
#define FETCH_VALUES(start) FETCH(V, KEYS, SLICE, row < count && start + column < width, \
    origin.at[V_SLOT] + (int)(key + row) * STRIDE(reduced, 1, V_SLOT) + (int)(start + column) * STRIDE(kept, 0, V_SLOT))

// A sum so far, scaled to a new peak, and that of a block.
#if LONG
#define CARRY(so_far, lost, shrink, more) { so_far *= shrink; lost *= shrink; ADD_UP(T, so_far, lost, more) }
#else
#define CARRY(so_far, lost, shrink, more) so_far = fma(so_far, shrink, more);
#endif

// The block's weighted sums of one slice. A hidden key has the weight -0, and with `careful` it is left out.
#define ADD_VALUES(careful) UNROLLED("unroll 2") for (uint first = 0; first < count; first += 4) { \
    Four weights[OWN_ROWS]; \
    EACH(i, OWN_ROWS) weights[i].four = queries[(ROW_OF(i) * PITCH + first) / 4]; \
    EVERY(j, 4) { \
        Four values; \
        VALUES(values, first + j) \
        EACH(i, OWN_ROWS) EACH(lane, RUN) { \
            const T weight = weights[i].lane[j]; \
            if (!(careful && weight == 0 && signbit(weight))) more[i][lane] = fma(weight, values.lane[lane], more[i][lane]); \
        } \
    } \
}
#if !STAGES_VALUES
#define VALUES(to, own) EACH(lane, RUN) { \
    const int offset = origin.at[V_SLOT] + (int)(key + own) * STRIDE(reduced, 1, V_SLOT) + (int)(start + x * RUN + lane) * STRIDE(kept, 0, V_SLOT); \
    to.lane[lane] = own < count && start + x * RUN + lane < width ? V_value(V_AT(offset)) : 0; \
}
#elif RUN == 4
#define VALUES(to, own) to.four = keys[(own) * (KEY_PITCH / 4) + x];
#else
#define VALUES(to, own) EACH(lane, RUN) to.lane[lane] = ((local T *)keys)[(own) * KEY_PITCH + x * RUN + lane];
#endif

KERNEL run($parameters) {
    $prologue
    // `queries` later holds the weights, and `keys` the values.
    local T4 queries[ROWS * PITCH / 4], keys[KEYS * KEY_PITCH / 4];
    local T gathered[ROWS][ACROSS + 1], combined[ROWS];
    local int starts[ROWS], spoilt;

    const uint id = get_local_id(0), x = id % ACROSS, y = id / ACROSS;
    const uint strip = quotient(get_group_id(0), shape.blocks), layer = quotient(strip, shape.tiles);
    const uint first_feature = (get_group_id(0) - strip * shape.blocks.size) * SLICES * SLICE;
    // Under a causal mask the last queries take longest, so they start first.
    const uint first_row = ((layer + 1) * shape.tiles.size - 1 - strip) * ROWS, piece = get_group_id(1);
    const uint width = shape.kept[0].divisor.size, features = shape.reduced[0].divisor.size;
    const uint positions = shape.kept[1].divisor.size, rows = positions * shape.kept[2].divisor.size;

    Place origin;
    EACH(slot, SLOTS) origin.at[slot] = (int)piece * shape.piece_stride[slot];
    LOCATE(origin, kept, 3, KEPT, layer)
    T scale;
    int length;
    {
        const Place place = origin;
        const int lane = 0;
        Item head;
        $head_loads
        $head
        scale = $scale;
        length = $length;
    }

    // The pieces divide the valid keys, and not the room for them.
    const uint share = (length + KEYS * get_num_groups(1) - 1) / (KEYS * get_num_groups(1)) * KEYS;
    const uint first_query = first_row - quotient(first_row, shape.kept[1].divisor) * positions;
    const int seen = CAUSAL ? length - (int)(positions - min(first_query + ROWS, positions)) : length;
    const uint end = min((uint)max(seen, 0), (piece + 1) * share);

    // A group that sticks out past the last query repeats it.
    for (uint row = id; row < ROWS; row += GROUP) {
        Place place = origin;
        LOCATE(place, kept, 1, 3, min(first_row + row, rows - 1))
        starts[row] = place.at[Q_SLOT];
    }
    int mask_at[OWN_ROWS], ends[OWN_ROWS];
    EACH(i, OWN_ROWS) {
        const uint row = min(first_row + ROW_OF(i), rows - 1);
        Place place = origin;
        LOCATE(place, kept, 1, 3, row)
        mask_at[i] = place.at[MASK_SLOT];
        const int later = (quotient(row, shape.kept[1].divisor) + 1) * positions - 1 - row;
        ends[i] = min((int)end, length - (CAUSAL ? later : 0));
    }
    if (id == 0) spoilt = 0;
    barrier(CLK_LOCAL_MEM_FENCE);

    T peak[OWN_ROWS], total[OWN_ROWS], sums[SLICES][OWN_ROWS][RUN], total_lost[OWN_ROWS], lost[SLICES][OWN_ROWS][RUN];
    // A weight of 0 still makes NaN of a value that is not finite. So where keys are hidden and a sum is not finite, the
    // group starts again with care.
    for (int careful = 0;; careful = 1) {
        EACH(i, OWN_ROWS) {
            peak[i] = $lowest;
            total[i] = total_lost[i] = 0;
            EACH(slice, SLICES) EACH(lane, RUN) sums[slice][i][lane] = lost[slice][i][lane] = 0;
        }
        for (uint key = piece * share; key < end; key += KEYS) {
            const uint count = min(end - key, (uint)KEYS);
            T scores[OWN_ROWS][OWN_KEYS];
            EACH(i, OWN_ROWS) EACH(j, OWN_KEYS) scores[i][j] = 0;
            for (uint start = 0; start < features; start += CHUNK) {
                Q_Vector Q_next[FETCHES(Q, ROWS, CHUNK)];
                K_Vector K_next[FETCHES(K, KEYS, CHUNK)];
                FETCH(Q, ROWS, CHUNK, start + column < features, starts[row] + (int)(start + column) * STRIDE(reduced, 0, Q_SLOT))
                FETCH(K, KEYS, CHUNK, row < count && start + column < features,
                      origin.at[K_SLOT] + (int)(key + row) * STRIDE(reduced, 1, K_SLOT) + (int)(start + column) * STRIDE(reduced, 0, K_SLOT))
                barrier(CLK_LOCAL_MEM_FENCE);
                PUBLISH(Q, ROWS, CHUNK, queries, PITCH)
                PUBLISH(K, KEYS, CHUNK, keys, KEY_PITCH)
                barrier(CLK_LOCAL_MEM_FENCE);
                const uint fours = (min(features - start, (uint)CHUNK) + 3) / 4;
                UNROLLED("unroll 2")
                for (uint four = 0; four < fours; four++) {
                    Four a[OWN_ROWS], b[OWN_KEYS];
                    EACH(i, OWN_ROWS) a[i].four = queries[ROW_OF(i) * (PITCH / 4) + four];
                    EACH(j, OWN_KEYS) b[j].four = keys[KEY_OF(j) * (KEY_PITCH / 4) + four];
                    EVERY(lane, 4) EACH(i, OWN_ROWS) EACH(j, OWN_KEYS) scores[i][j] = fma(a[i].lane[lane], b[j].lane[lane], scores[i][j]);
                }
            }

#if STAGES_VALUES
            V_Vector V_next[FETCHES(V, KEYS, SLICE)];
            FETCH_VALUES(first_feature)
#endif
            EACH(i, OWN_ROWS) {
                T top = peak[i];
                EACH(j, OWN_KEYS) {
                    const int own = key + KEY_OF(j);
                    scores[i][j] = own < ends[i] ? MASKED(scores[i][j] * scale, mask_at[i] + own * STRIDE(reduced, 1, MASK_SLOT)) : -INFINITY;
                    top = fmax(top, scores[i][j]);
                }
                gathered[ROW_OF(i)][x] = top;
            }
            barrier(CLK_LOCAL_MEM_FENCE);
            for (uint row = id; row < ROWS; row += GROUP) {
                T top = $lowest;
                EVERY(other, ACROSS) top = fmax(top, gathered[row][other]);
                combined[row] = top;
            }
            barrier(CLK_LOCAL_MEM_FENCE);
            T shrink[OWN_ROWS];
            EACH(i, OWN_ROWS) {
                const T top = combined[ROW_OF(i)];
                T more = 0;
                EACH(j, OWN_KEYS) {
                    const T weight = HIDES && scores[i][j] == -INFINITY ? (T)-0.0f : exp(scores[i][j] - top);
                    ((local T *)queries)[ROW_OF(i) * PITCH + KEY_OF(j)] = weight;
                    more += weight;
                }
                shrink[i] = exp(peak[i] - top);
                peak[i] = top;
                CARRY(total[i], total_lost[i], shrink[i], more)
            }

            EVERY(slice, SLICES) {
                const uint start = first_feature + slice * SLICE;
#if STAGES_VALUES
                if (slice) barrier(CLK_LOCAL_MEM_FENCE);
                PUBLISH(V, KEYS, SLICE, keys, KEY_PITCH)
                if (slice + 1 < SLICES) FETCH_VALUES(start + SLICE)
#endif
                barrier(CLK_LOCAL_MEM_FENCE);
                T more[OWN_ROWS][RUN];
                EACH(i, OWN_ROWS) EACH(lane, RUN) more[i][lane] = 0;
                if (HIDES && careful) ADD_VALUES(1) else ADD_VALUES(0)
                EACH(i, OWN_ROWS) EACH(lane, RUN) CARRY(sums[slice][i][lane], lost[slice][i][lane], shrink[i], more[i][lane])
            }
        }
#if HIDES
        if (careful) break;
        T zero = 0;
        EACH(slice, SLICES) EACH(i, OWN_ROWS) EACH(lane, RUN) zero = fma(sums[slice][i][lane], 0, zero);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (zero != 0) atomic_or(&spoilt, 1);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (!spoilt) break;
#else
        break;
#endif
    }

    EACH(i, OWN_ROWS) gathered[ROW_OF(i)][x] = total[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint row = id; row < ROWS; row += GROUP) {
        T all = 0;
        EVERY(other, ACROSS) all += gathered[row][other];
        combined[row] = all;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    EVERY(i, OWN_ROWS) EVERY(slice, SLICES) EVERY(j, RUN / LANES) {
        const uint row = first_row + ROW_OF(i), feature = first_feature + slice * SLICE + x * RUN + j * LANES;
        if (row < rows && feature < width) {
            Place place = origin;
            LOCATE(place, kept, 0, 1, feature)
            LOCATE(place, kept, 1, 3, row)
            Item item;
            $loads
            EACH(lane, LANES) {
                const T own_weighted = sums[slice][i][j * LANES + lane], own_total = combined[ROW_OF(i)], own_peak = peak[i];
                $formulas
            }
            $stores
        }
    }
}

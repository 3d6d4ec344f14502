// Attention for very few queries, in one launch. A group takes one query, and SLICE features of its values.
//
// It has DOWN teams of ACROSS work-items. A team takes every DOWN-th key, each of its members four features of those,
// and has a peak and a total of its own until the end. The axes are those of attention.cl.

#define KEYS (DOWN * OWN_KEYS)
#define SLICE (ACROSS * 4)
// Four more than a row needs, so that work-items which read different rows meet different banks.
#define PITCH (ACROSS + 4)
// The same for the whole group, so a short last block costs only its own part.
#define EACH_KEY(j) EACH(j, OWN_KEYS) if (first + j * DOWN < end)
#define STRIDE(axes, axis, slot) shape.axes[axis].stride[slot]

typedef $real T;
typedef struct {
    $members
} Item;

$functions

// Four features of operand X from `column` on, in a row that starts at `row` and has `size`. Those beyond it are zero.
#define FOUR(X, to, exists, row, column, size, stride) EACH(part, 4 / X##_WIDTH) { \
    X##_Vector raw; \
    EACH(lane, X##_WIDTH) raw.lane[lane] = 0; \
    const uint at = (column) + part * X##_WIDTH; \
    if ((exists) && at < (size)) X##_LOAD(raw, (row) + (int)at * (stride)); \
    EACH(lane, X##_WIDTH) to[part * X##_WIDTH + lane] = X##_value(raw.lane[lane]); \
}

KERNEL run($parameters) {
    $prologue
    // It holds each member's part of the scores, and at the end each team's weighted sums.
    local T parts[OWN_KEYS * PITCH > SLICE ? KEYS * PITCH : DOWN * SLICE];
    local T scores[KEYS], weights[DOWN][OWN_KEYS + 1], peaks[DOWN], totals[DOWN], shares[DOWN];

    const uint id = get_local_id(0), x = id % ACROSS, y = id / ACROSS;
    const uint query = quotient(get_group_id(0), shape.blocks);
    const uint first_feature = (get_group_id(0) - query * shape.blocks.size) * SLICE;
    const uint width = shape.kept[0].divisor.size, features = shape.reduced[0].divisor.size;
    Place origin = {{0}};
    LOCATE(origin, kept, 1, KEPT, query)
    T scale;
    int end;
    {
        const Place place = origin;
        const int lane = 0;
        Item head;
        $head_loads
        $head
        scale = $scale;
        end = $length;
    }
    if (CAUSAL) end -= (quotient(query, shape.kept[1].divisor) + 1) * shape.kept[1].divisor.size - 1 - query;

    T peak = $lowest, total = 0, sums[4] = {0};
    for (int first = 0; first < end; first += KEYS) {
        const int own_first = first + y;
        T dots[OWN_KEYS] = {0}, rows[OWN_KEYS][4];
        for (uint column = x * 4; column < features; column += SLICE) {
            T q[4];
            FOUR(Q, q, true, origin.at[Q_SLOT], column, features, STRIDE(reduced, 0, Q_SLOT))
            EACH_KEY(j) {
                const int key = own_first + j * DOWN;
                FOUR(K, rows[j], key < end, origin.at[K_SLOT] + key * STRIDE(reduced, 1, K_SLOT), column, features, STRIDE(reduced, 0, K_SLOT))
            }
            EACH_KEY(j) EACH(lane, 4) dots[j] = fma(q[lane], rows[j][lane], dots[j]);
        }
        EACH(j, OWN_KEYS) parts[(y * OWN_KEYS + j) * PITCH + x] = dots[j];
        // The values are under way while the weights are worked out.
        EACH_KEY(j) {
            const int key = own_first + j * DOWN;
            FOUR(V, rows[j], key < end, origin.at[V_SLOT] + key * STRIDE(reduced, 1, V_SLOT), first_feature + x * 4, width, STRIDE(kept, 0, V_SLOT))
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (x < OWN_KEYS) {
            const int key = own_first + x * DOWN;
            T score = 0;
            EACH(other, ACROSS) score += parts[(y * OWN_KEYS + x) * PITCH + other];
            scores[y * OWN_KEYS + x] = key < end ? MASKED(score * scale, origin.at[MASK_SLOT] + key * STRIDE(reduced, 1, MASK_SLOT)) : -INFINITY;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        // One member works out each weight, and one more how much the sums so far shrink.
        T top = peak, more_total = 0, more[4] = {0};
        EACH(j, OWN_KEYS) top = fmax(top, scores[y * OWN_KEYS + j]);
        if (x <= OWN_KEYS) {
            const T score = x < OWN_KEYS ? scores[y * OWN_KEYS + x] : peak;
            weights[y][x] = HIDES && score == -INFINITY ? (T)-0.0f : exp(score - top);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH_KEY(j) {
            const T weight = weights[y][j];
            more_total += weight;
            // A hidden key has the weight -0, which would still make NaN of a value that is not finite.
            if (!(HIDES && weight == 0 && signbit(weight))) EACH(lane, 4) more[lane] = fma(weight, rows[j][lane], more[lane]);
        }
        const T shrink = weights[y][OWN_KEYS];
        peak = top;
        total = fma(total, shrink, more_total);
        EACH(lane, 4) sums[lane] = fma(sums[lane], shrink, more[lane]);
    }

    if (x == 0) peaks[y] = peak, totals[y] = total;
    EACH(lane, 4) parts[y * SLICE + x * 4 + lane] = sums[lane];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (id < DOWN) {
        T top = peaks[id];
        _Pragma("unroll 16") for (uint other = 0; other < DOWN; other++) top = fmax(top, peaks[other]);
        shares[id] = exp(peaks[id] - top);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint feature = id; feature < min((uint)SLICE, width - first_feature); feature += GROUP) {
        T own_weighted = 0, own_total = 0;
        _Pragma("unroll 16") for (uint other = 0; other < DOWN; other++) {
            own_weighted = fma(parts[other * SLICE + feature], shares[other], own_weighted);
            own_total = fma(totals[other], shares[other], own_total);
        }
        Place place = origin;
        LOCATE(place, kept, 0, 1, first_feature + feature)
        Item item;
        $loads
        EACH(lane, LANES) {
            $formulas
        }
        $stores
    }
}

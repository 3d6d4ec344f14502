// A running sum along each row, in trips of DEPTH vectors for each member of its team.
//
// A member first sums what it holds. Without COLUMNS its vectors lie a team apart, so that neighbours read neighbouring
// memory, and each is a chain of its own. With COLUMNS they follow each other, and each lane is a chain.

typedef $sum T;
#define CHAINS (COLUMNS ? LANES : DEPTH)
#define CHAIN (COLUMNS ? lane : d)
#define STEP (COLUMNS ? start + member * DEPTH + d : start + d * team + member)
#define RADIX 4

typedef struct {
    Place place;
    $members
} Item;

KERNEL run($parameters) {
    $prologue
    local T passed[2][CHAINS][GROUP];
    $team
    T total[ROW_LANES], lost[ROW_LANES];
    EACH(lane, ROW_LANES) total[lane] = lost[lane] = 0;
    int side = 0;

    for (uint start = first; start < last + 1; start += DEPTH * team, side ^= 1) {
        Item item[DEPTH];
        EACH(d, DEPTH) {
            PLACE(place, min(STEP, last))
            item[d].place = place;
            $term_loads
        }
        T own[DEPTH][LANES], sums[CHAINS];
        EACH(chain, CHAINS) sums[chain] = 0;
        EACH(d, DEPTH) EACH(lane, LANES) {
            const Place place = item[d].place;
            $term
            own[d][lane] = sums[CHAIN] += STEP <= last ? $value : 0;
        }

        // Each round reaches RADIX times as far back. With two buffers, one barrier for each does.
        EACH(chain, CHAINS) passed[side][chain][id] = sums[chain];
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        for (uint reach = 1; reach < team; reach *= RADIX, side ^= 1) {
            EACH(chain, CHAINS) {
                EACH(n, RADIX - 1)
                    if (member >= (n + 1) * reach) sums[chain] += passed[side][chain][id - (n + 1) * reach * spacing];
                passed[side ^ 1][chain][id] = sums[chain];
            }
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        T before[CHAINS], trip[ROW_LANES];
        EACH(lane, ROW_LANES) trip[lane] = 0;
        EACH(chain, CHAINS) {
            const int lane = chain;
            before[chain] = trip[ROW] + (member ? passed[side][chain][id - spacing] : 0);
            trip[ROW] += passed[side][chain][leader + (team - 1) * spacing];
        }

        EACH(d, DEPTH) if (STEP < end) {
            const Place place = item[d].place;
            $loads
            EACH(lane, LANES) {
                const T scanned = total[ROW] + (before[CHAIN] + own[d][lane]);
                $formulas
            }
            $stores
        }
#if ROUNDS
        EACH(lane, ROW_LANES) ADD_UP(T, total[lane], lost[lane], trip[lane])
#else
        EACH(lane, ROW_LANES) total[lane] += trip[lane];
#endif
    }
}

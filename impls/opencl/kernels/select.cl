// The positions of the k best keys of each row.
//
// A team collects the entries that beat its bar in local memory. When that is full it sorts them, keeps the best, and
// raises the bar to the worst of those. No two entries are equal, so the order in which they came does not matter.
// A k above half of the room takes several rounds over the row, each for the best after the last one's.

// The leading bits of the first bar: of a float32, the sign, the exponent and five more.
#define BITS (sizeof($key_type) == 4 ? 14 : 17)

typedef struct __attribute__((aligned(2 * sizeof($key_type)))) { $key_type key; int position; } Entry;

typedef struct {
    Place place;
    $members
} Item;

INLINE bool beats(Entry a, Entry b) { return a.key > b.key || (a.key == b.key && a.position < b.position); }

KERNEL run($parameters) {
    $prologue
    local Entry all[GROUP * ENTRIES];
    local uint counts[GROUP], tallies[GROUP], overflows;
    $team
    const uint k = call.word[$k], capacity = team * ENTRIES;
    const bool fits = (last + 1 - first) * LANES < capacity;
    local Entry *entries = all + leader * ENTRIES;
    const Entry worst = {$lowest, NO_POSITION};
    Entry ceiling = {$highest, -1};

    for (uint done = 0, kept; done < k; done += kept) {
        kept = fits ? k : min(k - done, capacity / 2);
        Entry bar = worst, offer[DEPTH][LANES];
        uint start = first, waiting = 0, seen = 0, bits = done || fits || team < COUNTING_TEAM ? 0 : BITS;
        bool needs_offers = true;
        counts[id] = tallies[id] = 0;
        if (id == 0) overflows = 0;
        barrier(CLK_LOCAL_MEM_FENCE);

        // Each turn makes offers, and sorts if there was no room for some or the row is at its end.
        while (start <= last) {
            if (needs_offers) {
                Item item[DEPTH];
                EACH(d, DEPTH) {
                    PLACE(place, min(start + d * team + member, last))
                    item[d].place = place;
                    $loads
                }
                EACH(d, DEPTH) EACH(lane, LANES) {
                    const Place place = item[d].place;
                    $formulas
                    offer[d][lane].key = $key;
                    offer[d][lane].position = $position;
                    waiting |= (uint)(start + d * team + member < end) << (d * LANES + lane);
                }
            }
            // The first bar is found bit by bit, by counting, which costs much less than the sorts that it saves.
            for (; bits; bits--) {
                const u$key_type trial = (u$key_type)bar.key + ((u$key_type)1 << (8 * sizeof(bar.key) - 1 - BITS + bits));
                uint own = 0;
                EACH(d, DEPTH) EACH(lane, LANES) own += (waiting >> (d * LANES + lane) & 1) && offer[d][lane].key >= ($key_type)trial;
                local uint *tally = tallies + leader / COUNTING_TEAM * BITS + bits - 1;
                if (own) atomic_add(tally, own);
                barrier(CLK_LOCAL_MEM_FENCE);
                if (*tally >= kept) bar.key = trial;
            }
            EACH(d, DEPTH) EACH(lane, LANES) {
                const uint bit = 1 << (d * LANES + lane);
                uint place = 0;
                if ((waiting & bit) && beats(offer[d][lane], bar) && beats(ceiling, offer[d][lane])) {
                    place = atomic_inc(counts + leader);
                    if (place < capacity) entries[place] = offer[d][lane];
                }
                if (place < capacity) waiting &= ~bit;
            }
            if (waiting) atomic_inc(&overflows);
            barrier(CLK_LOCAL_MEM_FENCE);
            const uint count = min(counts[leader], capacity);
            needs_offers = overflows == seen;
            seen = overflows;
            start += needs_offers ? DEPTH * team : 0;
            // As the length of the loops, so that no barrier stands in a branch.
            const uint sorted = !needs_offers || start > last ? capacity : 0;
            for (uint n = count + member; n < sorted; n += team) entries[n] = worst;
            barrier(CLK_LOCAL_MEM_FENCE);

            // Batcher's bitonic sort.
            for (uint size = 2, gap = 1; size <= sorted; gap /= 2, size *= gap ? 1 : 2, gap = gap ? gap : size / 2) {
                EACH(n, ENTRIES / 2) {
                    const uint pair = n * team + member, low = 2 * pair - (pair & (gap - 1));
                    const Entry a = entries[low], b = entries[low + gap];
                    if (beats(b, a) == !(low & size)) {
                        entries[low] = b;
                        entries[low + gap] = a;
                    }
                }
                if (member == 0) counts[leader] = min(count, kept);
                barrier(CLK_LOCAL_MEM_FENCE);
            }
            if (sorted) bar = count < kept ? worst : entries[kept - 1];
        }

        for (uint n = member; active && n < kept; n += team)
            p$target[origin.at[$target] + done + n] = n < capacity ? entries[n].position : NO_POSITION;
        ceiling = bar;
    }
}

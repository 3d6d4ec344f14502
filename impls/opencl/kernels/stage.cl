// One pass of fold.cl over its row, and the tree that leaves the folded values with every member of the team.
{
#if $samples
    Item sample[$samples];
    EACH(d, $samples) {
        PLACE(place, min(first + d, last))
        $sample_loads
    }
#endif
#if HELD
    TRIPS EACH(d, DEPTH) {
        PLACE(place, EXISTS(d) ? step + d * team : step)
        item[d].place = place;
        $loads
    }
#endif
    EACH(lane, ROW_LANES) {
        $first
    }
    for (int attempt = 1;; attempt++) {
        EACH(lane, ROW_LANES) {
            $reset
        }
        TRIPS {
#if !HELD
            EACH(d, DEPTH) {
                PLACE(place, EXISTS(d) ? step + d * team : step)
                item[d].place = place;
                $loads
            }
#endif
            EACH(lane, ROW_LANES) {
                $clear
            }
            EACH(d, DEPTH) if (EXISTS(d)) {
                const Place place = item[d].place;
                EACH(lane, LANES) {
                    $terms
                }
            }
            EACH(lane, ROW_LANES) {
                $flush
            }
        }

        if ($repeats && id == 0) repeat = 0;
        EACH(lane, ROW_LANES) {
            $publish
        }
        SYNCHRONISE;
        uint width = team;
        for (; width > RADIX; width /= RADIX) {
            if (member < width / RADIX) EACH(lane, ROW_LANES) {
                EACH(k, RADIX - 1) {
                    const uint other = id + (k + 1) * (width / RADIX) * spacing;
                    $absorb
                }
                $publish
            }
            SYNCHRONISE;
        }
        // Every member adds the last few in the same order, so all get the same bits with no further barrier.
        EACH(lane, ROW_LANES) {
            $reset
            for (uint other = leader; other < leader + width * spacing; other += spacing) {
                $absorb
            }
        }

#if $repeats
        if (attempt == ATTEMPTS) break;
        EACH(lane, ROW_LANES) {
            $again
        }
        SYNCHRONISE;
        if (!repeat) break;
        EACH(lane, ROW_LANES) {
            $following
        }
        SYNCHRONISE;
#else
        break;
#endif
    }
}

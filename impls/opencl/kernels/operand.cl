// How tile.cl, attention.cl and query.cl fetch operand $X, which is slot $n.
#define ${X}_SLOT $n
#define ${X}_WIDTH $width
#define ${X}_AT(offset) p$n[offset]
#define ${X}_LOAD(raw, offset) EACH(w, $words) raw.word[w] = ((global const $word *)(p$n + (offset)))[w]
typedef VECTOR($stored, $width, $word, $words) ${X}_Vector;
INLINE T ${X}_value($stored raw) {
    $conversion
    return $value;
}

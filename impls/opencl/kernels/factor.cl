// How tile.cl fetches factor $X, which is slot $n.
#define ${X}_ALONG $along
#define ${X}_WIDTH $width
#define ${X}_INSIDE ($inside)
#define ${X}_LOAD EACH(w, $words) raw.word[w] = ((global const $word *)(p$n + place.at[$n]))[w]
typedef VECTOR($stored, $width, $word, $words) ${X}_Vector;

INLINE T ${X}_value($stored raw) {
    $conversion
    return $value;
}

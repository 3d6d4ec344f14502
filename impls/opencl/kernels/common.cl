// What all kernels share. Portable OpenCL C 1.2.
//
// The host defines GROUP (work-items in a group), LANES (neighbouring elements that a work-item takes at once),
// DEPTH (such vectors in flight), SLOTS (tensors), and KEPT and REDUCED (the axes that number rows and elements).

// The formulas say where a product may be fused, and the two-sum depends on every other rounding.
#pragma OPENCL FP_CONTRACT OFF
#ifdef FP64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define EACH(name, count) _Pragma("unroll") for (int name = 0; name < (count); name++)
// NVIDIA's compiler ignores a cap on the registers of a kernel that names its group size.
#ifdef CAPS_REGISTERS
#define KERNEL kernel void
#else
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#endif
#define INLINE static inline __attribute__((always_inline))

INLINE float from_half(ushort bits) { return vload_half(0, (const private half *)&bits); }

INLINE ushort to_half(float value) {
    ushort bits;
    vstore_half_rte(value, 0, (private half *)&bits);
    return bits;
}

// The compiler of Intel's CPU runtime (2026) can take a negated value that lives across a barrier to be the same in
// every work-item. So there it multiplies by a -1 that it cannot recognise.
#ifdef HIDES_NEGATION
#define negated(x) ((x) * ((float)(shape.rows >> 31) - 1))
#else
#define negated(x) (-(x))
#endif

// a / b, correctly rounded. Without EXACT_DIVIDE the device's own may be 2.5 ULP off, and make 33 / 33 less than 1.
INLINE float divide(float a, float b) {
#ifdef EXACT_DIVIDE
    return a / b;
#else
    if (a == 0 || b == 0 || !isfinite(a) || !isfinite(b)) return a / b;
    int a_power, b_power;
    const float top = frexp(fabs(a), &a_power), bottom = frexp(fabs(b), &b_power);
    // The quotient of the fractions to 26 bits or more: a guess that is surely too low, mended by the exact remainder.
    // That is under 2**30, so it does not matter that the products wrap.
    const uint divisor = (uint)(bottom * 0x1p24f), guess = (uint)(top / bottom * 0x1p26f) - 32;
    const uint rest = ((uint)(top * 0x1p24f) << 26) - guess * divisor;
    const uint bits = (guess + rest / divisor) | (rest % divisor != 0);
    const float size = ldexp(convert_float_rte(bits), a_power - b_power - 26);
    return (a < 0) != (b < 0) ? -size : size;
#endif
}

INLINE ulong integer_power(ulong base, ulong exponent) {
    ulong result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

// Kahan's summation, so that a long row does not drift. An infinite sum has no error to carry.
#define ADD_UP(T, total, lost, term) { \
    const T corrected = (term) - lost, sum = total + corrected; \
    lost = isfinite(sum) ? (sum - total) - corrected : 0; \
    total = sum; \
}

// With COLUMNS the lanes of a vector are different rows, and each has values of its own.
#define ROW_LANES (COLUMNS ? LANES : 1)
#define ROW (COLUMNS ? lane : 0)

// The host also declares Shape, the sizes of a launch, with its parts Axis and Divisor: see planning/sizes.py.
INLINE uint quotient(uint n, Divisor by) { return (mul_hi(n, by.magic) + n) >> by.shift; }

// What changes from call to call. For each slot, the offset of its first element, or its value if it is a number.
typedef struct { long word[SLOTS]; } Call;

// Each slot's offset at some position.
typedef struct { int at[SLOTS]; } Place;

#define LOCATE(place, axes, first, rank, index) { \
    uint left = (index); \
    EACH(axis, (rank) - (first)) { \
        const uint outer = axis + 1 < (rank) - (first) ? quotient(left, shape.axes[axis + (first)].divisor) : 0; \
        const int position = left - outer * shape.axes[axis + (first)].divisor.size; \
        EACH(slot, SLOTS) place.at[slot] += position * shape.axes[axis + (first)].stride[slot]; \
        left = outer; \
    } \
}

// `count` elements that can also be moved as `words` aligned pieces of up to 16 bytes.
#define VECTOR(T, count, Word, words) union { T lane[count]; Word word[words]; }

// Loads and stores of slot n, for each way in which it can lie along the lanes.
#define LOAD_fixed(n, item, place, Word, words) { EACH(lane, LANES) item.x##n.lane[lane] = p##n[place.at[n]]; }
#define LOAD_strided(n, item, place, Word, words) \
    { EACH(lane, LANES) item.x##n.lane[lane] = p##n[place.at[n] + lane * shape.lane_stride[n]]; }
#define LOAD_dense(n, item, place, Word, words) \
    { EACH(w, words) item.x##n.word[w] = ((global const Word *)(p##n + place.at[n]))[w]; }
// A gather whose lanes all have the same offset. That may spoil the alignment.
#define GATHER_dense(n, to, offset, valid, Word, words) { \
    if (!(valid)) EACH(lane, LANES) to.lane[lane] = 0; \
    else if ((offset) % LANES) EACH(lane, LANES) to.lane[lane] = p##n[place.at[n] + (offset) + lane]; \
    else EACH(w, words) to.word[w] = ((global const Word *)(p##n + (place.at[n] + (offset))))[w]; \
}
#define STORE_fixed(n, item, place, Word, words) { p##n[place.at[n]] = item.x##n.lane[0]; }
#define STORE_strided(n, item, place, Word, words) \
    { EACH(lane, LANES) p##n[place.at[n] + lane * shape.lane_stride[n]] = item.x##n.lane[lane]; }
#define STORE_dense(n, item, place, Word, words) \
    { EACH(w, words) ((global Word *)(p##n + place.at[n]))[w] = item.x##n.word[w]; }

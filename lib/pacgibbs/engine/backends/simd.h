/* Vector helpers for the C kernels, in the vector extensions that GCC and Clang share. */
#include <stdint.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define LANES 16
#define EVENS 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODDS 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined(__AVX__)
#define LANES 8
#define EVENS 0, 2, 4, 6, 8, 10, 12, 14
#define ODDS 1, 3, 5, 7, 9, 11, 13, 15
#else
#define LANES 4
#define EVENS 0, 2, 4, 6
#define ODDS 1, 3, 5, 7
#endif

/* The tiles of sums are BLOCK x 2 and 5 x SPAN, sized for 32 vector registers or for 16. */
#if defined(__AVX512F__) || defined(__aarch64__)
enum { BLOCK = 10, SPAN = 5 };
#else
enum { BLOCK = 5, SPAN = 2 };
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t bits __attribute__((vector_size(4 * LANES)));

#define INLINE static inline __attribute__((always_inline))

INLINE int min(int a, int b) { return a < b ? a : b; }

#ifdef __clang__
#define UNROLLED(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (bits){__VA_ARGS__})
#endif

INLINE vec splat(float value) { return value - (vec){0}; }

/* A NaN counts as not zero. */
INLINE int any_nonzero(vec value) {
#if defined(__AVX512F__)
    return _mm512_cmp_ps_mask(value, splat(0), _CMP_NEQ_UQ) != 0;
#elif defined(__AVX__)
    return _mm256_movemask_ps((vec)(value != 0)) != 0;
#else
    const bits set = value != 0;
    return (set[0] | set[1] | set[2] | set[3]) != 0;
#endif
}

/* Leaky ReLU, which notes in one bit of `signs` where it leaked, and its derivative. */
#define SLOPE 0.01f
#ifdef __AVX512F__
INLINE vec activate(vec value, bits *signs, int bit) {
    const __mmask16 leaks = _mm512_cmp_ps_mask(value, splat(0), _CMP_NGT_UQ);
    *signs = (bits)_mm512_mask_or_epi32((__m512i)*signs, leaks, (__m512i)*signs,
                                        _mm512_set1_epi32(1 << bit));
    return _mm512_mask_mul_ps(value, leaks, value, splat(SLOPE));
}

INLINE vec deactivate(vec gradient, bits signs, int bit) {
    const __mmask16 leaks = _mm512_test_epi32_mask((__m512i)signs, _mm512_set1_epi32(1 << bit));
    return _mm512_mask_mul_ps(gradient, leaks, gradient, splat(SLOPE));
}
#else
INLINE vec leak(vec value, bits leaks) {
    return (vec)(((bits)(SLOPE * value) & leaks) | ((bits)value & ~leaks));
}

INLINE vec activate(vec value, bits *signs, int bit) {
    const bits leaks = ~(value > 0);
    *signs |= leaks & (1 << bit);
    return leak(value, leaks);
}

INLINE vec deactivate(vec gradient, bits signs, int bit) {
    return leak(gradient, (signs & (1 << bit)) != 0);
}
#endif

/* Pins a value to a register and to its place in the code. Compilers otherwise reorder and spill.
 */
INLINE vec in_register(vec value) {
#ifdef __x86_64__
    __asm__ volatile("" : "+v"(value));
#endif
    return value;
}

/* Stops the compiler from carrying loads between iterations in registers that the tile needs. */
INLINE const vec *opaque(const vec *pointer) {
    __asm__("" : "+r"(pointer));
    return pointer;
}

INLINE void transpose(vec block[LANES]) {
    UNROLLED(round, __builtin_ctz(LANES)) {
        vec next[LANES];
        UNROLLED(i, LANES / 2) {
            next[i] = SHUFFLE(block[2 * i], block[2 * i + 1], EVENS);
            next[i + LANES / 2] = SHUFFLE(block[2 * i], block[2 * i + 1], ODDS);
        }
        UNROLLED(i, LANES) block[i] = next[i];
    }
}

INLINE float lane_sum(vec value) {
    UNROLLED(round, __builtin_ctz(LANES))
        value = SHUFFLE(value, value, EVENS) + SHUFFLE(value, value, ODDS);
    return value[0];
}

/* One level of the trees of lane_sum, for two vectors at once. AVX moves values between the halves
 * of a register slowly, so with 8 lanes only the last level does. */
INLINE vec pair_sums(vec a, vec b, int level) {
#if LANES == 8
    if (level < 2)
        return SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
    return SHUFFLE(a, b, 0, 1, 2, 3, 8, 9, 10, 11) + SHUFFLE(a, b, 4, 5, 6, 7, 12, 13, 14, 15);
#else
    (void)level;
    return SHUFFLE(a, b, EVENS) + SHUFFLE(a, b, ODDS);
#endif
}

/* totals[i] += lane_sum(values[i]), a whole vector of totals at a time */
INLINE void add_lane_sums(float *totals, const vec *values, int count) {
    for (int first = 0; first < count; first += LANES) {
        vec tree[LANES], total;
        UNROLLED(i, LANES) tree[i] = values[first + i];
        UNROLLED(round, __builtin_ctz(LANES))
            UNROLLED(i, LANES >> (round + 1))
                tree[i] = pair_sums(tree[2 * i], tree[2 * i + 1], round);
        memcpy(&total, totals + first, sizeof total);
        total += tree[0];
        memcpy(totals + first, &total, sizeof total);
    }
}

/* The next two multiply by a constant matrix and by its transpose. Its zeros cost nothing, and
 * adding to -0.0 is free as well. With `paired`, rows 1 to 6 belong to the points x and -x, so
 * they agree in the even columns and are opposite in the odd ones, which halves the work. */

INLINE void to_points(vec *points, int rows, const float *matrix, int step, const vec *values,
                      int columns, int paired) {
    UNROLLED(p, rows) {
        const int in_pair = paired && p >= 1 && p <= 6;
        if (in_pair && p % 2 == 0) continue;
        vec sums[2] = {splat(-0.0f), splat(-0.0f)};
        UNROLLED(j, columns)
            if (matrix[p * step + j] != 0)
                sums[in_pair ? j % 2 : 0] += matrix[p * step + j] * values[j];
        points[p] = sums[0] + sums[1];
        if (in_pair) points[p + 1] = sums[0] - sums[1];
    }
}

INLINE void from_points(vec *values, int columns, const float *matrix, int step, const vec *points,
                        int rows, int paired) {
    UNROLLED(j, columns) {
        vec sum = splat(-0.0f);
        UNROLLED(p, rows) {
            const int in_pair = paired && p >= 1 && p <= 6;
            if (matrix[p * step + j] == 0 || (in_pair && p % 2 == 0)) continue;
            sum += matrix[p * step + j] * (!in_pair ? points[p]
                                           : j % 2  ? points[p] - points[p + 1]
                                                    : points[p] + points[p + 1]);
        }
        values[j] = sum;
    }
}

/* A saturated softmax makes subnormal gradients, which x86 handles about a hundred times slower. */
#ifdef __x86_64__
INLINE unsigned flush_subnormals(void) {
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
    return mode;
}
INLINE void restore_subnormals(unsigned mode) { _mm_setcsr(mode); }
#else
INLINE unsigned flush_subnormals(void) { return 0; }
INLINE void restore_subnormals(unsigned mode) { (void)mode; }
#endif

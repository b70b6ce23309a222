// Arithmetic on as many floats as this processor handles at once.

#include <math.h>
#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define INLINED static inline __attribute__((always_inline))
#define EACH(i, count) for (int i = 0; i < (count); i++)
#define VECTOR(at) (*(Floats *)(at))

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

INLINED int rounded_up(int count) { return (count + LANES - 1) / LANES * LANES; }

INLINED Floats choose(Ints where, Floats yes, Floats no) { return (Floats)((where & (Ints)yes) | (~where & (Ints)no)); }

// For x <= 0. Tiny results become 0, because subnormal numbers are slow.
INLINED Floats exponential(Floats x) {
    const float rounder = 0x1.8p23f;
    Floats twos = x * 1.44269504f + rounder, whole = twos - rounder;
    Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    Floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return (Floats)(~(x < -50.f) & (Ints)(series * (Floats)(((Bits)twos + 127) << 23)));
}

INLINED Floats larger(Floats a, Floats b) {
#if LANES == 8
    return __builtin_ia32_maxps256(a, b);  // the same in one instruction, which the compiler does not find
#else
    return choose(a > b, a, b);
#endif
}

INLINED float sum_of(Floats x) {
    union { Floats whole; Four quarters[LANES / 4]; } parts = {x};
    Four four = parts.quarters[0];
    for (int i = 1; i < LANES / 4; i++) four += parts.quarters[i];
    return (four[0] + four[2]) + (four[1] + four[3]);
}

INLINED float largest_of(Floats x) {
    for (int distance = LANES / 2; distance; distance /= 2) {
        Floats other;
        EACH(i, LANES) other[i] = x[i ^ distance];
        x = larger(other, x);
    }
    return x[0];
}

// The last floats of a row, which do not fill a vector.
INLINED Floats padded(const float *from, int count, float filler) {
    Floats x = (Floats){0} + filler;
    EACH(i, count) x[i] = from[i];
    return x;
}

// A row's best tokens so far, and the sum of exp(logit - most).
typedef struct { float *best; int64_t *ids; int count, normalises; float most, total; } Ranking;

INLINED Ranking empty_ranking(float *best, int64_t *ids, int count, int normalises) {
    EACH(i, count) best[i] = -INFINITY, ids[i] = 0;
    return (Ranking){best, ids, count, normalises, -1e30f, 0};
}

void rank_further(Ranking *ranking, const float *logits, int first, int width, const float *penalties);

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

INLINED int rounded_up(int count) { return (count + LANES - 1) / LANES * LANES; }

INLINED Floats choose(Ints where, Floats yes, Floats no) { return (Floats)((where & (Ints)yes) | (~where & (Ints)no)); }

// For x <= 0. Tiny results become 0, because subnormal numbers are slow.
INLINED Floats exponential(Floats x) {
    const float rounder = 0x1.8p23f;
    Floats twos = x * 1.44269504f + rounder, whole = twos - rounder;
    Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    Floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return choose(x < -50.f, (Floats){0}, series * (Floats)((((Ints)twos + 127) & 255) << 23));
}

INLINED Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }

INLINED float sum_of(Floats x) {
    union { Floats whole; Four quarters[LANES / 4]; } parts = {x};
    Four four = parts.quarters[0];
    for (int i = 1; i < LANES / 4; i++) four += parts.quarters[i];
    return (four[0] + four[2]) + (four[1] + four[3]);
}

INLINED float largest_of(Floats x) {
    float most = x[0];
    EACH(i, LANES) most = x[i] > most ? x[i] : most;
    return most;
}

// The last floats of a row, which do not fill a vector.
INLINED Floats padded(const float *from, int count, float filler) {
    Floats x = (Floats){0} + filler;
    EACH(i, count) x[i] = from[i];
    return x;
}

// Attention within short sequences that lie end to end. Each head's operands stay in the cache from start to finish.
// Scores are kept as [keys][queries], so that a softmax runs down columns and never has to sum across a vector.

#include <math.h>
#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define ROWS_AT_ONCE 8
#define INLINED static inline __attribute__((always_inline))
#define EACH(i, count) for (int i = 0; i < (count); i++)
#define VECTOR(at) (*(Floats *)(at))

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef struct { float *data; int64_t stride; } Rows;
enum { QUERY, KEY, VALUE, OUTPUT, TO_QUERY, TO_KEY, TO_VALUE };  // in the backward pass, OUTPUT is its gradient

static int rounded_up(int count) { return (count + LANES - 1) / LANES * LANES; }

static Floats choose(Ints where, Floats yes, Floats no) { return (Floats)((where & (Ints)yes) | (~where & (Ints)no)); }

// For x <= 0. Tiny results become 0, because subnormal numbers are slow.
static Floats exponential(Floats x) {
    const float rounder = 0x1.8p23f;
    Floats twos = x * 1.44269504f + rounder, whole = twos - rounder;
    Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    Floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return choose(x < -50.f, (Floats){0}, series * (Floats)((((Ints)twos + 127) & 255) << 23));
}

// out[rows][columns] = a[rows][inner] * b[inner][columns]. It computes whole blocks, and nothing reads their surplus.
static void multiply(float *out, const float *a, int a_row, int a_step, const float *b, int rows, int inner, int columns) {
    for (int row = 0; row < rows; row += ROWS_AT_ONCE)
        for (int column = 0; column < columns; column += LANES) {
            Floats sums[ROWS_AT_ONCE] = {{0}};
            EACH(k, inner) EACH(r, ROWS_AT_ONCE) sums[r] += a[(row + r) * a_row + k * a_step] * VECTOR(b + k * columns + column);
            EACH(r, ROWS_AT_ONCE) VECTOR(out + (row + r) * columns + column) = sums[r];
        }
}

static void copy(float *to, int64_t to_stride, const float *from, int64_t from_stride, int rows, int width) {
    EACH(row, rows) {
        int at = 0;
        for (; at + LANES <= width; at += LANES) VECTOR(to + row * to_stride + at) = VECTOR(from + row * from_stride + at);
        for (; at < width; at++) to[row * to_stride + at] = from[row * from_stride + at];
    }
}

// Four by four, which compiles to shuffles. The scratch matrices have room for the surplus.
static void transpose(float *to, int to_stride, const float *from, int from_stride, int rows, int width) {
    for (int row = 0; row < rows; row += 4)
        for (int at = 0; at < width; at += 4) {
            Four in[4];
            EACH(i, 4) in[i] = *(Four *)(from + (row + i) * from_stride + at);
            EACH(i, 4) *(Four *)(to + (at + i) * to_stride + row) = (Four){in[0][i], in[1][i], in[2][i], in[3][i]};
        }
}

static void softmax(float *scores, int keys, int columns, float scale, int causal) {
    Ints lane;
    EACH(i, LANES) lane[i] = i;
    for (int column = 0; column < columns; column += LANES) {
        Floats hidden = (Floats){0} - INFINITY, most = hidden, total = {0};
        EACH(key, keys) {
            float *at = scores + key * columns + column;
            if (causal) VECTOR(at) = choose(lane + column < key, hidden, VECTOR(at));
            most = choose(VECTOR(at) > most, VECTOR(at), most);
        }
        EACH(key, keys) {
            float *at = scores + key * columns + column;
            total += VECTOR(at) = exponential((VECTOR(at) - most) * scale);
        }
        EACH(key, keys) VECTOR(scores + key * columns + column) *= 1 / total;
    }
}

static void softmax_gradient(float *gradient, const float *weights, int keys, int columns, float scale) {
    for (int column = 0; column < columns; column += LANES) {
        Floats mean = {0};
        EACH(key, keys) mean += VECTOR(gradient + key * columns + column) * VECTOR(weights + key * columns + column);
        EACH(key, keys) {
            int at = key * columns + column;
            VECTOR(gradient + at) = (VECTOR(gradient + at) - mean) * VECTOR(weights + at) * scale;
        }
    }
}

// `scratch` has 8 matrices of `room` floats.
static void one_head(const Rows *rows, int backward, int queries, int keys, int width, int causal, float *scratch, int room) {
    float *query = scratch, *key = query + room, *value = key + room, *to_output = value + room;
    float *turned = to_output + room, *weights = turned + room, *to_scores = weights + room, *result = to_scores + room;
    int pitch = rounded_up(width), columns = rounded_up(queries);
    float scale = 1 / sqrtf(width);
#define READ(to, part, count) copy(to, pitch, rows[part].data, rows[part].stride, count, width)
#define WRITE(part, count) copy(rows[part].data, rows[part].stride, result, pitch, count, width)

    READ(query, QUERY, queries), READ(key, KEY, keys), READ(value, VALUE, keys);
    transpose(turned, columns, query, pitch, queries, width);
    multiply(weights, key, pitch, 1, turned, keys, width, columns);
    softmax(weights, keys, columns, scale, causal);
    if (!backward) {
        multiply(result, weights, 1, columns, value, queries, keys, pitch), WRITE(OUTPUT, queries);
        return;
    }
    READ(to_output, OUTPUT, queries);
    multiply(result, weights, columns, 1, to_output, keys, queries, pitch), WRITE(TO_VALUE, keys);
    transpose(turned, columns, to_output, pitch, queries, width);
    multiply(to_scores, value, pitch, 1, turned, keys, width, columns);
    softmax_gradient(to_scores, weights, keys, columns, scale);
    multiply(result, to_scores, columns, 1, query, keys, queries, pitch), WRITE(TO_KEY, keys);
    multiply(result, to_scores, 1, columns, key, queries, keys, pitch), WRITE(TO_QUERY, queries);
}

void attend(const Rows *parts, int backward, const int32_t *query_bounds, const int32_t *key_bounds, int sequences,
            int heads, int width, int causal, float *scratch, int room, int threads) {
#pragma omp parallel for num_threads(threads)
    EACH(thread, threads)
        for (int n = thread; n < sequences; n += threads) EACH(head, heads) {
            Rows own[TO_VALUE + 1];
            EACH(part, (backward ? TO_VALUE : OUTPUT) + 1) {
                int64_t row = part == QUERY || part == OUTPUT || part == TO_QUERY ? query_bounds[n] : key_bounds[n];
                own[part] = (Rows){parts[part].data + row * parts[part].stride + head * width, parts[part].stride};
            }
            int queries = query_bounds[n + 1] - query_bounds[n], keys = key_bounds[n + 1] - key_bounds[n];
            one_head(own, backward, queries, keys, width, causal, scratch + (int64_t)thread * 8 * room, room);
        }
}

INLINED float dot(const float *a, const float *b, int width) {
    union { Floats whole; Four quarters[LANES / 4]; } sums = {{0}};
    int at = 0;
    for (; at + LANES <= width; at += LANES) sums.whole += VECTOR(a + at) * VECTOR(b + at);
    Four four = sums.quarters[0];
    for (int i = 1; i < LANES / 4; i++) four += sums.quarters[i];
    float sum = (four[0] + four[2]) + (four[1] + four[3]);
    for (; at < width; at++) sum += a[at] * b[at];
    return sum;
}

INLINED void one_query(const float *query, const float **pairs, int keys, int heads, int width, float *output) {
    float scale = 1 / sqrtf(width), weights[rounded_up(keys) + 1];
    for (int key = keys; key < rounded_up(keys); key++) weights[key] = 0;
    EACH(head, heads) {
        int key_at = head * width, value_at = key_at + heads * width, at = 0;
        float most = -INFINITY, total = 0;
        EACH(key, keys) {
            weights[key] = dot(query + key_at, pairs[key] + key_at, width);
            most = weights[key] > most ? weights[key] : most;
        }
        for (int key = 0; key < keys; key += LANES) VECTOR(weights + key) = exponential((VECTOR(weights + key) - most) * scale);
        EACH(key, keys) total += weights[key];
        for (; at + LANES <= width; at += LANES) {
            Floats sum = {0};
            EACH(key, keys) sum += weights[key] * VECTOR(pairs[key] + value_at + at);
            VECTOR(output + key_at + at) = sum / total;
        }
        for (; at < width; at++) {
            float sum = 0;
            EACH(key, keys) sum += weights[key] * pairs[key][value_at + at];
            output[key_at + at] = sum / total;
        }
    }
}

// For decoding. A query's n-th key and value lie in row slots[query][n] of tables[n]; a negative slot ends them.
void attend_to_slots(const float *queries, const float **tables, const int64_t *slots, int rows, int longest, int heads,
                     int width, float *output, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        const float *pairs[longest];
        int keys = 0;
        for (; keys < longest && slots[row * longest + keys] >= 0; keys++)
            pairs[keys] = tables[keys] + slots[row * longest + keys] * 2 * heads * width;
#define WITH(width) one_query(queries + row * heads * width, pairs, keys, heads, width, output + row * heads * width)
        width == 32 ? WITH(32) : width == 64 ? WITH(64) : WITH(width);  // constants unroll the loops
    }
}

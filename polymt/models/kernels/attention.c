// Attention within short sequences that lie end to end. Each head's operands stay in the cache from start to finish.
// Scores are kept as [keys][queries], so that a softmax runs down columns and never has to sum across a vector.

#include "vectors.h"

#define ROWS_AT_ONCE 8

typedef struct { float *data; int64_t stride; } Rows;
enum { QUERY, KEY, VALUE, OUTPUT, TO_QUERY, TO_KEY, TO_VALUE };  // in the backward pass, OUTPUT is its gradient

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
            most = larger(VECTOR(at), most);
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
    Floats sums = {0};
    int at = 0;
    for (; at + LANES <= width; at += LANES) sums += VECTOR(a + at) * VECTOR(b + at);
    float sum = sum_of(sums);
    for (; at < width; at++) sum += a[at] * b[at];
    return sum;
}

INLINED void one_query(const float *query, const float **pairs, int keys, const float *by_distance, int farthest, int heads,
                       int width, float *output) {
    int room = rounded_up(keys);
    float scale = 1 / sqrtf(width), all_weights[heads][room];
    EACH(key, keys) EACH(head, heads) all_weights[head][key] = dot(query + head * width, pairs[key] + head * width, width);
    if (by_distance) EACH(key, keys) {
        int row = farthest - (keys - 1 - key);
        EACH(head, heads) all_weights[head][key] += by_distance[(row > 0 ? row : 0) * heads + head] / scale;
    }
    EACH(head, heads) {
        float *weights = all_weights[head], *own = output + head * width;
        for (int key = keys; key < room; key++) weights[key] = -INFINITY;
        Floats most = VECTOR(weights), total = {0};
        for (int key = LANES; key < room; key += LANES) most = larger(VECTOR(weights + key), most);
        float largest = largest_of(most);
        for (int key = 0; key < room; key += LANES)
            total += VECTOR(weights + key) = exponential((VECTOR(weights + key) - largest) * scale);
        float share = 1 / sum_of(total);
        int value_at = (heads + head) * width, at = 0;
        for (; at + 32 <= width; at += 32) {  // several sums at once, so that none waits for its last addition
            Floats sums[32 / LANES] = {{0}};
            EACH(key, keys) EACH(i, 32 / LANES) sums[i] += weights[key] * VECTOR(pairs[key] + value_at + at + i * LANES);
            EACH(i, 32 / LANES) VECTOR(own + at + i * LANES) = sums[i] * share;
        }
        for (; at + LANES <= width; at += LANES) {
            Floats sum = {0};
            EACH(key, keys) sum += weights[key] * VECTOR(pairs[key] + value_at + at);
            VECTOR(own + at) = sum * share;
        }
        for (; at < width; at++) {
            float sum = 0;
            EACH(key, keys) sum += weights[key] * pairs[key][value_at + at];
            own[at] = sum * share;
        }
    }
}

// For decoding. A query's keys and values lie in the rows of `table` that `slots` lists from its start on.
void attend_to_slots(const float *queries, int query_stride, const float *table, const int32_t *slots, const int64_t *starts,
                     const int64_t *lengths, const float *by_distance, int farthest, int rows, int heads, int width,
                     float *output, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        int keys = lengths[row];
        const float *pairs[keys];
        EACH(key, keys) pairs[key] = table + (int64_t)slots[starts[row] + key] * 2 * heads * width;
#define WITH(width) \
    one_query(queries + row * query_stride, pairs, keys, by_distance, farthest, heads, width, output + row * heads * width)
        width == 32 ? WITH(32) : width == 64 ? WITH(64) : WITH(width);  // constants unroll the loops
    }
}

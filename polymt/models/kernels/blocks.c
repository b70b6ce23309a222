// A narrow Transformer's encoder, or a step of its decoder, in one call. `fused.py` lays out these structures.

#include "vectors.h"

#if LANES == 8  // as many sums as the registers hold
#define VECTORS 2
#else
#define VECTORS 4
#endif
#define PANEL (VECTORS * LANES)
#define ROWS 6
#define ROWS_IN_CACHE (32 * ROWS)
#define AHEAD 32  // rows of weights
#define LOGITS_AT_ONCE 512

enum { GELU, GELU_TANH, RELU, SWISH, AS_IT_IS, ADDED };  // what becomes of a product
// weight: [panels][inputs][PANEL]. In bf16, each word has an entry of one vector and that of the next.
typedef struct { const float *weight, *bias; int64_t inputs, outputs, is_bf16; } Linear;
typedef struct { const float *gain, *shift; } Norm;  // null where there is none
typedef struct { Norm norm; Linear first, last, key_value; } Branch;
typedef struct { Branch self_attention, feed_forward, cross_attention; } Block;
typedef struct { const float *embedding, *positions; Norm first, last; Block blocks[]; } Stack;
typedef struct { float **tables; const int32_t *slots; const int64_t *starts, *lengths; } Cache;  // a table for each block

void attend_to_slots(const float *queries, int query_stride, const float *table, const int32_t *slots, const int64_t *starts,
                     const int64_t *lengths, const float *by_distance, int farthest, int rows, int heads, int width,
                     float *output, int threads);

int panel_width(void) { return PANEL; }
int lanes(void) { return LANES; }

INLINED Floats sigmoid(Floats x) {
    Floats small = exponential(-larger(x, -x));
    return choose(x > 0, (Floats){0} + 1, small) / (1 + small);
}

// The normal distribution's tail is Abramowitz and Stegun's 7.1.26, which is as exact as float32.
INLINED Floats gelu(Floats x) {
    Floats z = larger(x, -x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
    Floats series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    Floats tail = 0.5f * series * exponential(-z * z);
    return x * choose(x > 0, 1 - tail, tail);
}

INLINED Floats activated(Floats x, int activation) {
    switch (activation) {
        case GELU: return gelu(x);
        case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
        case RELU: return choose(x < 0, (Floats){0}, x);
        default: return x * sigmoid(x);
    }
}

INLINED void multiply_rows(float *out, int stride, const float *x, const float *panel, const float *bias, int inputs, int rows,
                           int is_bf16) {
    Floats sums[ROWS][VECTORS];
    EACH(row, rows) EACH(v, VECTORS) sums[row][v] = VECTOR(bias + v * LANES);
    for (int64_t k = 0; k < inputs; k++) {
        Floats weights[VECTORS];
        if (is_bf16) EACH(v, VECTORS / 2) {
            Bits both = (Bits)VECTOR(panel + k * (PANEL / 2) + v * LANES);
            weights[2 * v] = (Floats)(both << 16), weights[2 * v + 1] = (Floats)(both & 0xffff0000);
        }
        else EACH(v, VECTORS) weights[v] = VECTOR(panel + k * PANEL + v * LANES);
        __builtin_prefetch(panel + k * (PANEL >> is_bf16) + AHEAD * PANEL);
        EACH(row, rows) EACH(v, VECTORS) sums[row][v] += x[(int64_t)row * inputs + k] * weights[v];
    }
    EACH(row, rows) EACH(v, VECTORS) VECTOR(out + row * stride + v * LANES) = sums[row][v];
}

// Up to ROWS rows of `x`, by the panel that begins at that column. Each count has its own code, with sums in registers.
INLINED void multiply_tile(float *out, int stride, const Linear *layer, int64_t column, const float *x, int rows) {
    const float *panel = layer->weight + (column * layer->inputs >> layer->is_bf16), *bias = layer->bias + column;
#define WITH(rows) (layer->is_bf16 ? multiply_rows(out, stride, x, panel, bias, layer->inputs, rows, 1) \
                                   : multiply_rows(out, stride, x, panel, bias, layer->inputs, rows, 0))
    rows > 4 ? (rows == 5 ? WITH(5) : WITH(6)) : rows > 2 ? (rows == 3 ? WITH(3) : WITH(4)) : rows == 1 ? WITH(1) : WITH(2);
}

INLINED void write_row(float *out, float *product, int columns, int treatment) {
    if (treatment < AS_IT_IS) EACH(v, VECTORS) VECTOR(product + v * LANES) = activated(VECTOR(product + v * LANES), treatment);
    if (columns < PANEL)
        EACH(i, columns) out[i] = treatment == ADDED ? out[i] + product[i] : product[i];
    else if (treatment == ADDED)
        EACH(v, VECTORS) VECTOR(out + v * LANES) += VECTOR(product + v * LANES);
    else
        EACH(v, VECTORS) VECTOR(out + v * LANES) = VECTOR(product + v * LANES);
}

// out = x * weight + bias. With `places`, each row goes to that row of `out`.
void linear(const Linear *layer, const float *x, int rows, float *out, const int64_t *places, int treatment, int threads) {
    int inputs = layer->inputs, outputs = layer->outputs;
#pragma omp parallel for collapse(2) num_threads(threads)
    for (int64_t start = 0; start < rows; start += ROWS_IN_CACHE)
        for (int64_t column = 0; column < outputs; column += PANEL)
            for (int64_t first = start; first < rows && first < start + ROWS_IN_CACHE; first += ROWS) {
                float tile[ROWS][PANEL];
                int count = rows - first < ROWS ? rows - first : ROWS;
                multiply_tile(tile[0], PANEL, layer, column, x + first * inputs, count);
                EACH(row, count)
                    write_row(out + (places ? places[first + row] : first + row) * outputs + column, tile[row], outputs - column, treatment);
            }
}

// As `best_tokens`, for the layer's outputs, which are ranked while they are still in the cache. Log-probabilities come
// out, or without `normalises` logits. `endings` gets those of the token `end`.
void best_outputs(const Linear *layer, const float *x, int rows, const float *penalties, int count, int normalises, int end,
                  float *scores, int64_t *ids, float *endings, int threads) {
    int each = (rows + threads - 1) / threads < ROWS_IN_CACHE ? (rows + threads - 1) / threads : ROWS_IN_CACHE;
#pragma omp parallel for num_threads(threads)
    for (int64_t start = 0; start < rows; start += each) {
        int own = rows - start < each ? rows - start : each;
        Ranking rankings[ROWS_IN_CACHE];
        EACH(n, own) rankings[n] = empty_ranking(scores + (start + n) * count, ids + (start + n) * count, count, normalises);
        for (int column = 0; column < layer->outputs; column += LOGITS_AT_ONCE)
            for (int first = 0; first < own; first += ROWS) {
                float logits[ROWS][LOGITS_AT_ONCE];
                int width = layer->outputs - column < LOGITS_AT_ONCE ? layer->outputs - column : LOGITS_AT_ONCE;
                int in_tile = own - first < ROWS ? own - first : ROWS;
                for (int at = 0; at < width; at += PANEL)
                    multiply_tile(logits[0] + at, LOGITS_AT_ONCE, layer, column + at, x + (start + first) * layer->inputs, in_tile);
                EACH(row, in_tile) rank_further(rankings + first + row, logits[row], column, width, penalties);
                if (!column) EACH(row, in_tile) endings[start + first + row] = logits[row][end];
            }
        if (normalises) EACH(n, own) {
            float total = rankings[n].most + logf(rankings[n].total);
            endings[start + n] -= total;
            EACH(i, count) rankings[n].best[i] -= total;
        }
    }
}

static void normalise(Norm norm, const float *x, int rows, int width, float epsilon, float *out, int threads) {
    if (!norm.gain) return;
    int whole = width / LANES * LANES;
#pragma omp parallel for num_threads(threads)
    for (int64_t n = 0; n < rows; n++) {
        const float *row = x + n * width;
        Floats sums = padded(row + whole, width - whole, 0);
        for (int at = 0; at < whole; at += LANES) sums += VECTOR(row + at);
        float mean = sum_of(sums) / width;
        Floats squares = padded(row + whole, width - whole, mean) - mean;
        squares *= squares;
        for (int at = 0; at < whole; at += LANES) squares += (VECTOR(row + at) - mean) * (VECTOR(row + at) - mean);
        float scale = 1 / sqrtf(sum_of(squares) / width + epsilon);
        for (int at = 0; at < whole; at += LANES)
            VECTOR(out + n * width + at) = (VECTOR(row + at) - mean) * scale * VECTOR(norm.gain + at) + VECTOR(norm.shift + at);
        for (int at = whole; at < width; at++) out[n * width + at] = (row[at] - mean) * scale * norm.gain[at] + norm.shift[at];
    }
}

// From tokens to their last vectors, `x`. Each row's keys and values go to its one of `new_slots`. Without a `source`
// there is no cross-attention. `scratch` has room for each row's width twice, and for the widest of its first products.
void run_stack(const Stack *stack, int count, const int64_t *tokens, const int64_t *positions, int rows, const Cache *past,
               const int64_t *new_slots, const Cache *source, float embedding_scale, int heads, int norm_comes_first,
               float epsilon, int activation, float *x, float *scratch, int threads) {
    const Block *blocks = stack->blocks;
    int width = blocks->feed_forward.first.inputs;
    for (int64_t row = 0; row < rows; row++) EACH(i, width)
        x[row * width + i] = stack->embedding[tokens[row] * width + i] * embedding_scale + stack->positions[positions[row] * width + i];
    normalise(stack->first, x, rows, width, epsilon, x, threads);
    float *normed = scratch, *attended = normed + (int64_t)rows * width, *product = attended + (int64_t)rows * width;
    EACH(n, count) {
        const Branch *branches[] = {&blocks[n].self_attention, source ? &blocks[n].cross_attention : 0, &blocks[n].feed_forward};
        const Cache *caches[] = {past, source, 0};
        EACH(b, 3) {
            const Branch *branch = branches[b];
            const Cache *cache = caches[b];
            if (!branch) continue;
            if (norm_comes_first) normalise(branch->norm, x, rows, width, epsilon, normed, threads);
            const float *input = norm_comes_first ? normed : x;
            linear(&branch->first, input, rows, product, 0, cache ? AS_IT_IS : activation, threads);
            if (cache == past) linear(&branch->key_value, input, rows, past->tables[n], new_slots, AS_IT_IS, threads);
            if (cache)
                attend_to_slots(product, width, cache->tables[n], cache->slots, cache->starts, cache->lengths, 0, 0, rows, heads,
                                width / heads, attended, threads);
            linear(&branch->last, cache ? attended : product, rows, x, 0, ADDED, threads);
            if (!norm_comes_first) normalise(branch->norm, x, rows, width, epsilon, x, threads);
        }
    }
    normalise(stack->last, x, rows, width, epsilon, x, threads);
}

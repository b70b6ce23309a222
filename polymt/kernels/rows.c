// Work on one row at a time, which stays in the cache through all its passes.

#include "vectors.h"

#define BLOCK (8 * LANES)

static float row_maximum(const float *row, int width) {
    int whole = width / LANES * LANES, at = 0;
    Floats most = padded(row + whole, width - whole, -INFINITY), other = most;
    for (; at + 2 * LANES <= whole; at += 2 * LANES)
        most = larger(VECTOR(row + at), most), other = larger(VECTOR(row + at + LANES), other);
    if (at < whole) most = larger(VECTOR(row + at), most);
    return largest_of(larger(most, other));
}

// The sum of exp(row - most). With `out`, each term is kept there.
INLINED float sum_of_exponentials(const float *row, int width, float most, float *out) {
    int whole = width / LANES * LANES;
    Floats total = exponential(padded(row + whole, width - whole, -INFINITY) - most);
    if (out) EACH(i, width - whole) out[whole + i] = total[i];
    for (int at = 0; at < whole; at += LANES) {
        Floats term = exponential(VECTOR(row + at) - most);
        if (out) VECTOR(out + at) = term;
        total += term;
    }
    return sum_of(total);
}

// A row of logits becomes its gradient: the probabilities, less `on_label` at the label. Returns the loss.
static float entropy_of_row(float *row, int width, int64_t label, float on_label) {
    float most = row_maximum(row, width), of_label = row[label], total = sum_of_exponentials(row, width, most, row);
    int at = 0;
    for (; at + LANES <= width; at += LANES) VECTOR(row + at) *= 1 / total;
    for (; at < width; at++) row[at] *= 1 / total;
    row[label] -= on_label;
    return most - on_label * of_label + logf(total);
}

void cross_entropy(float *logits, int rows, int width, int stride, const int64_t *labels, float on_label, float *losses,
                   int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t n = 0; n < rows; n++) losses[n] = entropy_of_row(logits + n * stride, width, labels[n], on_label);
}

// Each row is widened into `scratch`, [threads, stride], where it stays in the cache. LANES must divide the stride.
void cross_entropy_bf16(uint16_t *logits, float *scratch, int rows, int width, int stride, const int64_t *labels,
                        float on_label, float *losses, int threads) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
#pragma omp parallel for num_threads(threads)
    for (int64_t thread = 0; thread < threads; thread++) {
        float *wide = scratch + thread * stride;
        for (int64_t n = thread; n < rows; n += threads) {
            Halves *row = (Halves *)(logits + n * stride);
            EACH(i, stride / LANES) VECTOR(wide + i * LANES) = (Floats)(__builtin_convertvector(row[i], Bits) << 16);
            losses[n] = entropy_of_row(wide, width, labels[n], on_label);
            EACH(i, stride / LANES)
                row[i] = __builtin_convertvector(((Bits)VECTOR(wide + i * LANES) + 0x8000) >> 16, Halves);
        }
    }
}

// Each row's `count` largest sums of logit and penalty, best first, and their ids. With `totals`, its log-sum-exp too.
void best_tokens(const float *logits, int rows, int width, int stride, const float *penalties, int count, float *scores,
                 int64_t *ids, float *totals, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t n = 0; n < rows; n++) {
        const float *row = logits + n * stride;
        float *best = scores + n * count;
        int64_t *best_ids = ids + n * count;
        EACH(i, count) best[i] = -INFINITY, best_ids[i] = 0;
        for (int start = 0; start < width; start += BLOCK) {
            int stop = start + BLOCK < width ? start + BLOCK : width;
            if (stop - start == BLOCK) {  // few blocks have anything better than what was found before them
                Floats most = VECTOR(row + start);
                EACH(i, BLOCK / LANES) most = larger(VECTOR(row + start + i * LANES), most);
                if (!sum_of(choose(most > best[count - 1], (Floats){0} + 1, (Floats){0}))) continue;
            }
            for (int id = start; id < stop; id++) {
                float score = row[id] + penalties[id];
                if (!(score > best[count - 1])) continue;
                int place = count - 1;
                for (; place > 0 && score > best[place - 1]; place--)
                    best[place] = best[place - 1], best_ids[place] = best_ids[place - 1];
                best[place] = score, best_ids[place] = id;
            }
        }
        if (totals) {
            float most = row_maximum(row, width);
            totals[n] = most + logf(sum_of_exponentials(row, width, most, 0));
        }
    }
}

// Each row as whole multiples of its own unit, from 1 to 255, with 128 for zero.
void quantize(const float *x, int rows, int width, uint8_t *out, float *units, int threads) {
    typedef uint8_t Bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
    int whole = width / LANES * LANES;
#pragma omp parallel for num_threads(threads)
    for (int64_t n = 0; n < rows; n++) {
        const float *row = x + n * width;
        Floats most = padded(row + whole, width - whole, 0);
        most = larger(larger(most, -most), (Floats){0} + 1e-12f);
        for (int at = 0; at < whole; at += LANES) most = larger(larger(VECTOR(row + at), -VECTOR(row + at)), most);
        units[n] = largest_of(most) / 127;
        float scale = 1 / units[n];
        for (int at = 0; at < whole; at += LANES)
            *(Bytes *)(out + n * width + at) =
                __builtin_convertvector(__builtin_convertvector(VECTOR(row + at) * scale + 128.5f, Ints), Bytes);
        for (int at = whole; at < width; at++) out[n * width + at] = row[at] * scale + 128.5f;
    }
}

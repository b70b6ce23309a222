// Work on one row at a time, which stays in the cache through all its passes.

#include "vectors.h"

#define BLOCK (4 * LANES)

INLINED float row_maximum(const float *row, int width) {
    Floats most[4];  // several, so that none waits for its last comparison
    EACH(i, 4) most[i] = (Floats){0} - INFINITY;
    int at = 0;
    for (; at + 4 * LANES <= width; at += 4 * LANES) EACH(i, 4) most[i] = larger(VECTOR(row + at + i * LANES), most[i]);
    float largest = largest_of(larger(larger(most[0], most[1]), larger(most[2], most[3])));
    for (; at < width; at++) largest = row[at] > largest ? row[at] : largest;
    return largest;
}

// The sum of exp(row - most). With `out`, each term is kept there.
INLINED float sum_of_exponentials(const float *row, int width, float most, float *out) {
    int whole = width / LANES * LANES;
    Floats total = whole < width ? exponential(padded(row + whole, width - whole, -INFINITY) - most) : (Floats){0};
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

// It takes in some more of a row's logits, those of the ids from `first` on.
void rank_further(Ranking *ranking, const float *logits, int first, int width, const float *penalties) {
    float *best = ranking->best, most = row_maximum(logits, width);
    int count = ranking->count;
    for (int start = 0; start < width && most > best[count - 1]; start += BLOCK) {
        int stop = start + BLOCK < width ? start + BLOCK : width;
        if (stop - start == BLOCK) {  // few blocks have anything better than what was found before them
            Floats of_block = VECTOR(logits + start);
            EACH(i, BLOCK / LANES) of_block = larger(VECTOR(logits + start + i * LANES), of_block);
            if (!(largest_of(of_block) > best[count - 1])) continue;
        }
        for (int at = start; at < stop; at++) {
            float score = logits[at] + penalties[first + at];
            if (!(score > best[count - 1])) continue;
            int place = count - 1;
            for (; place > 0 && score > best[place - 1]; place--)
                best[place] = best[place - 1], ranking->ids[place] = ranking->ids[place - 1];
            best[place] = score, ranking->ids[place] = first + at;
        }
    }
    if (!ranking->normalises) return;
    if (most > ranking->most) ranking->total *= expf(ranking->most - most), ranking->most = most;
    ranking->total += sum_of_exponentials(logits, width, ranking->most, 0);
}

// Each row's `count` largest sums of logit and penalty, best first, and their ids. With `totals`, its log-sum-exp too.
void best_tokens(const float *logits, int rows, int width, int stride, const float *penalties, int count, float *scores,
                 int64_t *ids, float *totals, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t n = 0; n < rows; n++) {
        Ranking ranking = empty_ranking(scores + n * count, ids + n * count, count, totals != 0);
        rank_further(&ranking, logits + n * stride, 0, width, penalties);
        if (totals) totals[n] = ranking.most + logf(ranking.total);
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

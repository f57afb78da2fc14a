/* Loss, gradient and logits of the paper's network on one CPU core.
 *
 * Ten channels are too few to fill a vector register, so each lane holds one *example*, and
 * the code below reads like scalar code for a single image. Layer 1 is a direct convolution.
 * Layers 2 to 4 use Winograd's method along the rows (see winograd.py), which halves their
 * multiplications. The backward pass is the forward pass transposed, step by step.
 *
 * With 8 lanes, examples are added up in the order that 16 lanes use, so that AVX2 and AVX-512
 * give the same gradient, bit for bit.
 *
 * Do not build with fast-math flags: a NaN has to reach the loss for divergence to be seen.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "simd.h"
#include "winograd.h"

enum { CHANNELS = 10, TAPS = 5, SIDE = 28, SIDE_1 = 26, SIDE_4 = 8, MAX_POINTS = 9 };
enum { FILTER = TAPS * TAPS, FILTERS = CHANNELS * CHANNELS, WEIGHTS_1 = CHANNELS * FILTER };
enum { PARAMETERS = WEIGHTS_1 + CHANNELS + 3 * (FILTERS * FILTER + CHANNELS) };

typedef struct {
    float into[MAX_POINTS][MAX_POINTS], weight[MAX_POINTS][TAPS], out[MAX_POINTS][6];
} Transforms;

typedef struct {
    int in, out, stride, points;
    int parameters;             /* where its weights start in the flat vector */
    int inputs, filters, signs; /* where its share of each workspace array starts */
    Transforms t;
} Layer;

/* A row of transformed inputs has two halves of `stride * CHANNELS` values at each point. */
enum { INPUTS_2 = 8 * 26 * 40, INPUTS_3 = 9 * 12 * 20, INPUTS_4 = 8 * 10 * 20 };
enum { FILTERS_2 = 8 * 1000, FILTERS_3 = 9 * 500, FILTERS_4 = 8 * 500 };
enum { ALL_FILTERS = FILTERS_2 + FILTERS_3 + FILTERS_4 };
static const Layer L2 = {.in = 26, .out = 12, .stride = 2, .points = 8, .t = TRANSFORMS_2,
                         .parameters = 260, .inputs = 0, .filters = 0, .signs = 26 * 26};
static const Layer L3 = {.in = 12, .out = 10, .stride = 1, .points = 9, .t = TRANSFORMS_3,
                         .parameters = 2770, .inputs = INPUTS_2, .filters = FILTERS_2,
                         .signs = 26 * 26 + 12 * 12};
static const Layer L4 = {.in = 10, .out = 8, .stride = 1, .points = 8, .t = TRANSFORMS_4,
                         .parameters = 5280, .inputs = INPUTS_2 + INPUTS_3,
                         .filters = FILTERS_2 + FILTERS_3, .signs = 26 * 26 + 12 * 12 + 10 * 10};

typedef vec Pixel[CHANNELS];

/* A round is 16 examples, which 8 lanes take in two passes. With 4 lanes it is one pass. */
enum { PASSES = LANES == 8 ? 2 : 1 };

/* Gradients that stay apart, lane by lane, until the batch ends. */
typedef struct {
    vec first[WEIGHTS_1];
    vec bias[4][CHANNELS];
} LaneGradient;

/* About 1.1 MB with 16 lanes, to stay inside the second-level cache. */
typedef struct {
    vec image[SIDE + 2][SIDE + 2];              /* with its zero border */
    Pixel row[SIDE_1];                          /* one row of activations, or their gradient */
    vec inputs[INPUTS_2 + INPUTS_3 + INPUTS_4]; /* [point][row][phase, channel][half] */
    vec products[8 * 12 * 20];                  /* [point][row][channel][half] */
    bits signs[26 * 26 + 144 + 100 + 64];       /* bit c: channel c of this pixel is not positive */
    vec sums[256];                              /* per-lane sums waiting to be added up */
    LaneGradient by_lane[PASSES];
    Pixel logits;
    float first_filters[FILTER][CHANNELS];
    float filters[ALL_FILTERS]; /* [point][tap row][phase, in][out] */
    /* The batch's, and with two passes the current round's. See add_filter_gradient for the 16. */
    float filter_gradient[PASSES][ALL_FILTERS + 16];
} Workspace;

INLINE int depth(const Layer *l) { return l->stride * CHANNELS; }
INLINE int filter_count(const Layer *l) { return TAPS * depth(l) * CHANNELS; }
INLINE int max(int a, int b) { return a > b ? a : b; }

INLINE vec *inputs_at(Workspace *s, const Layer *l, int point, int y) {
    return s->inputs + l->inputs + (point * l->in + y) * depth(l) * 2;
}

INLINE vec *products_at(Workspace *s, const Layer *l, int point, int y) {
    return s->products + (point * l->out + y) * CHANNELS * 2;
}

/* The input column behind entry j of a half row, which may fall on the zero border. */
INLINE int column(const Layer *l, int half, int phase, int j) {
    return (half * l->out / 2 + j) * l->stride + phase - 1;
}

/* ---- The two inner loops, each holding a tile of sums in registers ---- */

/* tile[c][half] += sum over k of scalars[k, c] * pairs[k][half] */
INLINE void add_products(vec tile[BLOCK][2], const vec *pairs, const float *scalars, int count,
                         int k_step, int c_step) {
    for (int k = 0; k < count; k++) {
        vec left = pairs[2 * k], right = pairs[2 * k + 1];
        UNROLLED(c, BLOCK) {
            float scalar = scalars[k * k_step + c * c_step];
            tile[c][0] = in_register(tile[c][0] + scalar * left);
            tile[c][1] = in_register(tile[c][1] + scalar * right);
        }
    }
}

/* tile[i][c] += a[i] * b[c] */
INLINE void add_outer(vec tile[5][SPAN], const vec *a, const vec *b, int step) {
    vec held[SPAN];
    UNROLLED(c, SPAN) held[c] = in_register(b[c * step]);
    UNROLLED(i, 5) {
        vec value = in_register(a[i * step]);
        UNROLLED(c, SPAN) tile[i][c] = in_register(tile[i][c] + value * held[c]);
    }
}

/* ---- Weights, into and out of the transformed domain ---- */

/* Where weight (out, in, ky, kx) sits among those that share a tap of the transform. */
INLINE int filter_index(const Layer *l, int out, int in, int ky, int kx) {
    return (ky * depth(l) + kx % l->stride * CHANNELS + in) * CHANNELS + out;
}

#define EACH_WEIGHT                                                                                \
    for (int out = 0, at = l->parameters; out < CHANNELS; out++)                                   \
        for (int in = 0; in < CHANNELS; in++)                                                      \
            UNROLLED(ky, TAPS)                                                                     \
                UNROLLED(kx, TAPS)

INLINE void transform_filters(Workspace *s, const Layer *l, const float *weights) {
    const int count = filter_count(l), taps = l->points - l->out / 2 + 1;
    float by_tap[3000] = {0};
    EACH_WEIGHT
        by_tap[kx / l->stride * count + filter_index(l, out, in, ky, kx)] = weights[at++];
    for (int p = 0; p < l->points; p++)
        for (int i = 0; i < count; i++) {
            float sum = 0;
            UNROLLED(tap, taps) sum += l->t.weight[p][tap] * by_tap[tap * count + i];
            s->filters[l->filters + p * count + i] = sum;
        }
}

INLINE void write_gradient(Workspace *s, const Layer *l, float *gradient) {
    const int count = filter_count(l), taps = l->points - l->out / 2 + 1;
    float by_tap[3000] = {0};
    /* filter_gradient is [point][block of 5 inputs][tap row][input][out]. */
    for (int p = 0; p < l->points; p++)
        for (int block = 0; block < depth(l) / 5; block++)
            for (int ky = 0; ky < TAPS; ky++) {
                const float *from =
                    s->filter_gradient[0] + l->filters + p * count + block * 250 + ky * 50;
                float *to = by_tap + (ky * depth(l) + block * 5) * CHANNELS;
                UNROLLED(tap, taps)
                    for (int i = 0; i < 50; i++)
                        to[tap * count + i] += l->t.weight[p][tap] * from[i];
            }
    EACH_WEIGHT
        gradient[at++] = by_tap[kx / l->stride * count + filter_index(l, out, in, ky, kx)];
}

/* ---- Forward ---- */

INLINE void load_images(Workspace *s, const float *images, const int64_t *index, int count) {
    for (int pixel = 0; pixel < SIDE * SIDE; pixel += LANES) {
        vec block[LANES];
        /* Spare lanes repeat the first example; their share of the gradient is zero. */
        UNROLLED(lane, LANES)
            memcpy(block + lane, images + index[lane < count ? lane : 0] * SIDE * SIDE + pixel,
                   sizeof(vec));
        transpose(block);
        UNROLLED(i, LANES) s->image[(pixel + i) / SIDE + 1][(pixel + i) % SIDE + 1] = block[i];
    }
}

INLINE void first_layer_row(Workspace *s, const float *weights, int y) {
    for (int x = 0; x < SIDE_1; x += 2) {
        bits signs[2] = {0};
        UNROLLED(block, CHANNELS / BLOCK) {
            const int first = block * BLOCK;
            vec tile[BLOCK][2];
            UNROLLED(c, BLOCK) tile[c][0] = tile[c][1] = splat(weights[WEIGHTS_1 + first + c]);
#pragma GCC unroll 1
            for (int ky = 0; ky < TAPS; ky++)
                UNROLLED(kx, TAPS)
                    add_products(tile, &s->image[y + ky][x + kx],
                                 &s->first_filters[ky * TAPS + kx][first], 1, 0, 1);
            UNROLLED(c, BLOCK)
                UNROLLED(i, 2)
                    s->row[x + i][first + c] = activate(tile[c][i], signs + i, first + c);
        }
        UNROLLED(i, 2) s->signs[y * SIDE_1 + x + i] = signs[i];
    }
}

/* The row of activations becomes row y of the layer's transformed inputs. */
INLINE void row_to_inputs(Workspace *s, const Layer *l, int y) {
    UNROLLED(phase, l->stride)
        for (int c = 0; c < CHANNELS; c++)
            UNROLLED(half, 2) {
                vec values[MAX_POINTS], points[MAX_POINTS];
                UNROLLED(j, l->points) {
                    int x = column(l, half, phase, j);
                    values[j] = x >= 0 && x < l->in ? s->row[x][c] : splat(0);
                }
                to_points(points, l->points, &l->t.into[0][0], MAX_POINTS, values, l->points,
                          l->points == 8);
                UNROLLED(p, l->points)
                    inputs_at(s, l, p, y)[(phase * CHANNELS + c) * 2 + half] = points[p];
            }
}

INLINE void forward_products(Workspace *s, const Layer *l) {
    for (int p = 0; p < l->points; p++)
        for (int y = 0; y < l->out; y++) {
            /* Tap rows that fall on the zero border are skipped. */
            const int top = y * l->stride - 1, from = max(0, -top), to = min(TAPS, l->in - top);
            const float *filters =
                s->filters + l->filters + (p * TAPS + from) * depth(l) * CHANNELS;
            for (int first = 0; first < CHANNELS; first += BLOCK) {
                vec tile[BLOCK][2];
                UNROLLED(c, BLOCK) tile[c][0] = tile[c][1] = splat(0);
                add_products(tile, inputs_at(s, l, p, top + from), filters + first,
                             (to - from) * depth(l), CHANNELS, 1);
                UNROLLED(c, BLOCK)
                    UNROLLED(half, 2)
                        products_at(s, l, p, y)[(first + c) * 2 + half] =
                            in_register(tile[c][half]);
            }
        }
}

/* Row y of the layer's products becomes the row of activations. */
INLINE void products_to_row(Workspace *s, const Layer *l, const float *weights, int y) {
    const int width = l->out / 2;
    for (int half = 0; half < 2; half++) {
        bits signs[6] = {0};
        for (int c = 0; c < CHANNELS; c++) {
            vec points[MAX_POINTS], values[6];
            UNROLLED(p, l->points) points[p] = products_at(s, l, p, y)[c * 2 + half];
            from_points(values, width, &l->t.out[0][0], 6, points, l->points, 1);
            const float bias = weights[l->parameters + FILTERS * FILTER + c];
            UNROLLED(j, width)
                s->row[half * width + j][c] = activate(values[j] + bias, signs + j, c);
        }
        UNROLLED(j, width) s->signs[l->signs + y * l->out + half * width + j] = signs[j];
    }
}

static void forward(Workspace *s, const float *weights) {
    for (int y = 0; y < SIDE_1; y++) first_layer_row(s, weights, y), row_to_inputs(s, &L2, y);
    forward_products(s, &L2);
    for (int y = 0; y < L2.out; y++) products_to_row(s, &L2, weights, y), row_to_inputs(s, &L3, y);
    forward_products(s, &L3);
    for (int y = 0; y < L3.out; y++) products_to_row(s, &L3, weights, y), row_to_inputs(s, &L4, y);
    forward_products(s, &L4);
    memset(s->logits, 0, sizeof s->logits);
    for (int y = 0; y < SIDE_4; y++) {
        products_to_row(s, &L4, weights, y);
        for (int x = 0; x < SIDE_4; x++)
            UNROLLED(c, CHANNELS) s->logits[c] += s->row[x][c] * (1.0f / (SIDE_4 * SIDE_4));
    }
}

/* ---- Backward: each buffer is overwritten by its own gradient ---- */

INLINE void row_to_products(Workspace *s, const Layer *l, vec *bias_gradient, int y) {
    const int width = l->out / 2;
    for (int half = 0; half < 2; half++)
        for (int c = 0; c < CHANNELS; c++) {
            vec values[6], points[MAX_POINTS];
            UNROLLED(j, width) {
                const int x = half * width + j;
                values[j] = deactivate(s->row[x][c], s->signs[l->signs + y * l->out + x], c);
            }
            to_points(points, l->points, &l->t.out[0][0], 6, values, width, 1);
            bias_gradient[c] += points[1]; /* a polynomial's value at 1 is the sum of its terms */
            UNROLLED(p, l->points) products_at(s, l, p, y)[c * 2 + half] = points[p];
        }
}

INLINE void add_filter_gradient(Workspace *s, const Layer *l, int p) {
    for (int block = 0; block < depth(l) / 5; block++) {
        for (int ky = 0; ky < TAPS; ky++) {
            const int from = ky == 0, to = min(l->out, (l->in - ky) / l->stride + 1);
            for (int first = 0; first < CHANNELS; first += SPAN) {
                vec tile[5][SPAN];
                UNROLLED(i, 5)
                    UNROLLED(c, SPAN) tile[i][c] = splat(0);
                for (int y = from; y < to; y++) {
                    const vec *inputs = inputs_at(s, l, p, y * l->stride + ky - 1) + block * 10;
                    UNROLLED(half, 2)
                        add_outer(tile, inputs + half, products_at(s, l, p, y) + first * 2 + half,
                                  2);
                }
                UNROLLED(i, 5)
                    UNROLLED(c, SPAN)
                        s->sums[(ky * 5 + i) * CHANNELS + first + c] = in_register(tile[i][c]);
            }
        }
        /* The last six of the 256 sums stay zero, so adding them to the next block is harmless. */
        float *totals = s->filter_gradient[PASSES - 1] + l->filters + p * filter_count(l);
        add_lane_sums(totals + block * 250, s->sums, 256);
    }
}

INLINE void backward_products(Workspace *s, const Layer *l) {
    for (int p = 0; p < l->points; p++) {
        add_filter_gradient(s, l, p);
        const float *filters = s->filters + l->filters + p * filter_count(l);
        for (int row = 0; row < l->in; row++) {
            /* The output rows whose five taps reach this input row. */
            const int from = max(0, row + l->stride - 4) / l->stride,
                      to = min(l->out - 1, (row + 1) / l->stride);
            for (int first = 0; first < depth(l); first += BLOCK) {
                vec tile[BLOCK][2];
                UNROLLED(c, BLOCK) tile[c][0] = tile[c][1] = splat(0);
                for (int y = from; y <= to; y++) {
                    const int ky = row + 1 - y * l->stride;
                    add_products(tile, products_at(s, l, p, y),
                                 filters + (ky * depth(l) + first) * CHANNELS, CHANNELS, 1,
                                 CHANNELS);
                }
                UNROLLED(c, BLOCK)
                    UNROLLED(half, 2)
                        inputs_at(s, l, p, row)[(first + c) * 2 + half] = tile[c][half];
            }
        }
    }
}

INLINE void inputs_to_row(Workspace *s, const Layer *l, int y) {
    UNROLLED(phase, l->stride)
        for (int c = 0; c < CHANNELS; c++) {
            vec values[2][MAX_POINTS], points[MAX_POINTS];
            UNROLLED(half, 2) {
                UNROLLED(p, l->points)
                    points[p] = inputs_at(s, l, p, y)[(phase * CHANNELS + c) * 2 + half];
                from_points(values[half], l->points, &l->t.into[0][0], MAX_POINTS, points,
                            l->points, l->points == 8);
            }
            /* The halves overlap in the middle, where their gradients add. */
            const int width = l->out / 2;
            UNROLLED(j, width + l->points) {
                const int x = column(l, 0, phase, j);
                if (x < 0 || x >= l->in) continue;
                s->row[x][c] = j < width       ? values[0][j]
                               : j < l->points ? values[0][j] + values[1][j - width]
                                               : values[1][j - width];
            }
        }
}

INLINE void add_first_gradient(Workspace *s, LaneGradient *g, int y) {
    vec bias[CHANNELS] = {0};
    for (int x = 0; x < SIDE_1; x++)
        UNROLLED(c, CHANNELS)
            bias[c] += s->row[x][c] = deactivate(s->row[x][c], s->signs[y * SIDE_1 + x], c);
    UNROLLED(c, CHANNELS) g->bias[0][c] += bias[c];
    for (int first = 0; first < CHANNELS; first += SPAN)
        for (int ky = 0; ky < TAPS; ky++) {
            vec tile[TAPS][SPAN], *sums = g->first + first * FILTER + ky * TAPS;
            UNROLLED(kx, TAPS)
                UNROLLED(c, SPAN) tile[kx][c] = sums[c * FILTER + kx];
            for (int x = 0; x < SIDE_1; x++)
                add_outer(tile, opaque(&s->image[y + ky][x]), &s->row[x][first], 1);
            UNROLLED(kx, TAPS)
                UNROLLED(c, SPAN) sums[c * FILTER + kx] = tile[kx][c];
        }
}

/* On entry s->logits holds the gradient with respect to the logits. */
static void backward(Workspace *s, int pass) {
    LaneGradient *g = s->by_lane + pass;
    for (int x = 0; x < SIDE_4; x++)
        UNROLLED(c, CHANNELS) s->row[x][c] = s->logits[c] * (1.0f / (SIDE_4 * SIDE_4));
    for (int y = 0; y < SIDE_4; y++) row_to_products(s, &L4, g->bias[3], y);
    backward_products(s, &L4);
    for (int y = 0; y < L4.in; y++)
        inputs_to_row(s, &L4, y), row_to_products(s, &L3, g->bias[2], y);
    backward_products(s, &L3);
    for (int y = 0; y < L3.in; y++)
        inputs_to_row(s, &L3, y), row_to_products(s, &L2, g->bias[1], y);
    backward_products(s, &L2);
    for (int y = 0; y < SIDE_1; y++) inputs_to_row(s, &L2, y), add_first_gradient(s, g, y);
}

INLINE void end_round(Workspace *s) {
    if (PASSES == 1) return;
    float *batch = s->filter_gradient[0], *round = s->filter_gradient[PASSES - 1];
    for (int i = 0; i < ALL_FILTERS; i++) batch[i] += round[i], round[i] = 0;
}

/* Each loss returns its sum over `count` lanes, and replaces the logits by `scale` times its
 * gradient. */

static double sum_of_logits(Workspace *s, const float *factors, int count, float scale) {
    double total = 0;
    for (int lane = 0; lane < LANES; lane++)
        for (int c = 0; c < CHANNELS; c++) {
            const float factor = lane >= count ? 0 : factors ? factors[lane * CHANNELS + c] : 1;
            if (lane < count) total += factor * s->logits[c][lane];
            s->logits[c][lane] = factor * scale;
        }
    return total;
}

static double bounded_cross_entropy(Workspace *s, const int64_t *labels, const int64_t *index,
                                    const float *factors, int count, float scale) {
    const float least = expf(-4), range = 1 - 2 * least;
    double total = 0;
    for (int lane = 0; lane < LANES; lane++) {
        const int label = labels[index[lane < count ? lane : 0]];
        float top = s->logits[0][lane], sum = 0, odds[CHANNELS];
        for (int c = 1; c < CHANNELS; c++)
            top = s->logits[c][lane] > top ? s->logits[c][lane] : top;
        for (int c = 0; c < CHANNELS; c++) sum += odds[c] = expf(s->logits[c][lane] - top);
        const float correct = odds[label] / sum, squeezed = least + range * correct;
        const float factor = factors && lane < count ? factors[lane] : 1;
        const float pull = lane < count ? factor * scale * range * correct / (4 * squeezed) : 0;
        for (int c = 0; c < CHANNELS; c++)
            s->logits[c][lane] = pull * (odds[c] / sum - (c == label));
        if (lane < count) total -= factor * logf(squeezed) / 4;
    }
    return total;
}

static void prepare(Workspace *s, const float *weights) {
    for (int c = 0; c < CHANNELS; c++)
        for (int tap = 0; tap < FILTER; tap++) s->first_filters[tap][c] = weights[c * FILTER + tap];
    transform_filters(s, &L2, weights), transform_filters(s, &L3, weights),
        transform_filters(s, &L4, weights);
}

/* Lanes first, then passes: the order in which lane_sum adds up 16 lanes. */
INLINE float pass_sum(vec early, vec late) {
    return PASSES == 1 ? lane_sum(early) : lane_sum(early) + lane_sum(late);
}

static void collect_gradient(Workspace *s, float *gradient) {
    const int biases[4] = {WEIGHTS_1, L3.parameters - CHANNELS, L4.parameters - CHANNELS,
                           PARAMETERS - CHANNELS};
    const LaneGradient *early = s->by_lane, *late = s->by_lane + PASSES - 1;
    for (int i = 0; i < WEIGHTS_1; i++) gradient[i] = pass_sum(early->first[i], late->first[i]);
    for (int layer = 0; layer < 4; layer++)
        for (int c = 0; c < CHANNELS; c++)
            gradient[biases[layer] + c] = pass_sum(early->bias[layer][c], late->bias[layer][c]);
    write_gradient(s, &L2, gradient), write_gradient(s, &L3, gradient),
        write_gradient(s, &L4, gradient);
}

/* ---- Entry points. The workspace starts zeroed and is aligned to 64 bytes. ---- */

int64_t workspace_bytes(void) { return sizeof(Workspace); }

/* Whether every index names one of `examples` images, whose label, if given, is a class. */
int in_range(int64_t count, int64_t examples, const int64_t *index, const int64_t *labels) {
    for (int64_t i = 0; i < count; i++) {
        if (index[i] < 0 || index[i] >= examples) return 0;
        if (labels && (labels[index[i]] < 0 || labels[index[i]] >= CHANNELS)) return 0;
    }
    return 1;
}

/* weights [chains][PARAMETERS], index [chains][count] -> logits [chains][count][CHANNELS] */
void logits(Workspace *s, int64_t chains, int64_t count, const float *weights, const float *images,
            const int64_t *index, float *result) {
    const unsigned mode = flush_subnormals();
    for (int64_t chain = 0; chain < chains; chain++, weights += PARAMETERS, index += count) {
        prepare(s, weights);
        for (int64_t first = 0; first < count; first += LANES) {
            const int used = count - first < LANES ? count - first : LANES;
            load_images(s, images, index + first, used);
            forward(s, weights);
            for (int lane = 0; lane < used; lane++)
                for (int c = 0; c < CHANNELS; c++) *result++ = s->logits[c][lane];
        }
    }
    restore_subnormals(mode);
}

/* The same inputs and labels -> mean loss [chains] and its gradient [chains][PARAMETERS].
 * With no labels the loss is the sum of the logits. `factors`, if given, multiply the terms of
 * the sum: one for each example, or with no labels one for each logit. */
void loss_and_gradient(Workspace *s, int64_t chains, int64_t count, const float *weights,
                       const float *images, const int64_t *index, const int64_t *labels,
                       const float *factors, float *loss, float *gradient) {
    const unsigned mode = flush_subnormals();
    const int each = labels ? 1 : CHANNELS;
    for (int64_t chain = 0; chain < chains; chain++, weights += PARAMETERS, index += count) {
        prepare(s, weights);
        memset(s->by_lane, 0, sizeof s->by_lane);
        memset(s->filter_gradient, 0, sizeof s->filter_gradient);
        double total = 0;
        int pass = 0;
        for (int64_t next = 0; next < count;) {
            /* An example whose factors are all zero takes no lane. Under a hinge, most are. */
            int64_t taken[LANES];
            float own[LANES * CHANNELS];
            int used = 0;
            for (; next < count && used < LANES; next++) {
                int matters = !factors;
                for (int i = 0; factors && i < each; i++)
                    matters |= (own[used * each + i] = *factors++) != 0;
                if (matters) taken[used++] = index[next];
            }
            if (!used) break;
            load_images(s, images, taken, used);
            forward(s, weights);
            const float scale = 1.0f / count, *given = factors ? own : NULL;
            total += labels ? bounded_cross_entropy(s, labels, taken, given, used, scale)
                            : sum_of_logits(s, given, used, scale);
            backward(s, pass);
            pass = (pass + 1) % PASSES;
            if (!pass) end_round(s);
        }
        if (pass) end_round(s);
        loss[chain] = total / count;
        collect_gradient(s, gradient + chain * PARAMETERS);
    }
    restore_subnormals(mode);
}

/* The small-data paper's U-Net, forward and backward, on one CPU core.
 *
 * As in kernel.c, each vector lane holds one task, so the code reads like scalar code for a single
 * image. After ReLU many values and gradients are zero in every lane, and those are skipped.
 *
 * Every layer joins a coarse map to a fine one of twice the size: coarse pixel x meets fine pixel
 * 2x - 2 + k through tap k. torch lays the filters out as [coarse channel][fine channel][k][k] in
 * both directions, so a layer's backward pass is the other direction's forward pass.
 *
 * The last layer's output would be as large as all the others. It exists for one band of rows at a
 * time, and the backward pass is left only its `gates`: a bit for each value that passed ReLU.
 */
#include "simd.h"

enum { TAPS = 5, BORDER = 2 };
/* A tile of sums is ACROSS pixels by DEEP channels, for 32 vector registers or for 16. */
enum { ACROSS = 4, DEEP = SPAN == 5 ? 4 : 2 };
/* BAND fine rows, or 64 x WORDS coarse pixels, fit the second-level cache. */
enum { BAND = 8, WORDS = 4 };
enum { MOST_CHANNELS = 64 }; /* one word marks a pixel's nonzero channels */
enum { DOWN, UP };

typedef struct {
    int64_t tasks, height, width;
    int64_t filter_rows;     /* TAPS, or 1 for a network along a line */
    int64_t levels;          /* as many layers go down as come up */
    const int64_t *channels; /* of the input, and then of each layer's output */
    float **parameters;      /* each layer's filters and biases, and then the read-out's weights */
} Network;

typedef struct {
    vec *values;     /* [pixel][channel] */
    uint64_t *alive; /* [pixel]; bit c: channel c is not zero in some lane */
    int height, width, channels;
} Map;

/* The part of a layer's filters that one source meets. Steps are in floats. */
typedef struct {
    const Map *source;
    const float *filters;
    int source_step, target_step;
} Link;

INLINE int pixel(const Map *m, int y, int x) { return y * (m->width + BORDER) + x; }
INLINE vec kept(vec value, bits keep) { return (vec)((bits)value & keep); }

INLINE vec *at(const Map *m, int y, int x) {
    return m->values + (int64_t)pixel(m, y, x) * m->channels;
}

/* A vector's worth of floats, or the fewer that are `left`. */
INLINE void copy(void *to, const void *from, int left) {
    if (left >= LANES) memcpy(to, from, sizeof(vec));
    else memcpy(to, from, left * sizeof(float));
}

#define EACH_BIT(i, word) \
    for (uint64_t left = (word), i; left && (i = __builtin_ctzll(left), 1); left &= left - 1)

INLINE uint64_t alive_among(const Map *m, int y, int x, int count) {
    uint64_t alive = 0;
    UNROLLED(i, count) alive |= m->alive[pixel(m, y, x + i)];
    return alive;
}

INLINE void put(const Map *m, int y, int x, int channel, vec value) {
    at(m, y, x)[channel] = value;
    m->alive[pixel(m, y, x)] |= (uint64_t)any_nonzero(value) << channel;
}

/* Lays out the input and each layer's output, with zeros around them. Returns the bytes taken. */
static int64_t lay_out(const Network *n, Map *maps, char *memory, int clear) {
    int64_t taken = 0;
    for (int i = 0; i <= 2 * n->levels; i++) {
        const int level = min(i, 2 * n->levels - i);
        Map m = {0, 0, n->height >> level, n->width >> level, n->channels[i]};
        m.height = n->filter_rows == 1 ? 1 : i == 2 * n->levels ? BAND : m.height;
        /* A tile may overhang a narrow map. What it reads there reaches no stored value. */
        const int64_t before = pixel(&m, BORDER, BORDER), each = sizeof(vec) * m.channels;
        const int64_t pixels = (before + pixel(&m, m.height + BORDER, 4 * ACROSS) + 7) / 8 * 8;
        if (memory) {
            m.alive = (uint64_t *)(memory + taken) + before;
            m.values = (vec *)(memory + taken + 8 * pixels + each * before);
            maps[i] = m;
        }
        if (clear) {
            memset(m.alive - before, 0, 8 * pixels);
            memset(at(&m, -BORDER, -BORDER), 0, before * each);
            for (int y = 0; y < m.height; y++) memset(at(&m, y, m.width), 0, BORDER * each);
            memset(at(&m, m.height, 0), 0, before * each);
        }
        taken += (8 + each) * pixels;
    }
    return (taken + 63) / 64 * 64;
}

/* The maps as the last layer sees them in the band that starts at the output's row `top`. */
static void cut_band(const Network *n, Map *band, const Map *maps, int top) {
    const int last = 2 * n->levels, sources[] = {1, last - 1};
    memcpy(band, maps, (last + 1) * sizeof(Map));
    band[last].height = min(BAND, n->height - top);
    UNROLLED(i, 2) {
        const Map *m = maps + sources[i];
        band[sources[i]] = (Map){at(m, top / 2, 0), m->alive + pixel(m, top / 2, 0),
                                 (band[last].height + 1) / 2, m->width, m->channels};
    }
}

/* Adds what one row of the source gives to the tile that starts at the target's column x. */
INLINE void add_row(vec sums[DEEP][ACROSS], const Link *link, const float *filters[DEEP], int y,
                    int x, int direction) {
    const Map *source = link->source;
    const int first = direction == DOWN ? 2 * x - 2 : x / 2 - 1, channels = source->channels;
    const int count = direction == DOWN ? 2 * ACROSS + 3 : ACROSS / 2 + 2;
    const vec *row = at(source, y, first);
    EACH_BIT(c, alive_among(source, y, first, count)) {
        vec window[2 * ACROSS + 3];
        UNROLLED(i, count) window[i] = row[i * channels + c];
        UNROLLED(k, TAPS) UNROLLED(o, DEEP) {
            const vec weight = in_register(splat(filters[o][c * link->source_step + k]));
            UNROLLED(p, ACROSS)
                if (direction == DOWN) sums[o][p] += weight * window[2 * p + k];
                else if ((p + k) % 2 == 0) sums[o][p] += weight * window[(p + 4 - k) / 2];
        }
    }
}

/* With `biases`, a layer and its ReLU. Without, a gradient, which passes only where `gate` is
 * positive, and which joins the one in `target` if it `adds`. */
INLINE void convolve(const Map *target, const Link *links, int count, int rows, const float *biases,
                     const Map *gate, int adds, int direction) {
    const int reach = rows / 2;
    for (int y = 0; y < target->height; y++)
        for (int x = 0; x < target->width; x += ACROSS)
            for (int first = 0; first < target->channels; first += DEEP) {
                vec sums[DEEP][ACROSS] = {0};
                const int open = !gate || (alive_among(gate, y, x, ACROSS) >> first) % (1 << DEEP);
                for (const Link *link = links; open && link < links + count; link++)
                    for (int k = direction == UP ? y % 2 : 0; k < rows; k += 1 + direction) {
                        const float *filters[DEEP];
                        UNROLLED(o, DEEP) filters[o] = link->filters + k * TAPS +
                            min(first + o, target->channels - 1) * link->target_step;
                        const int from = direction == UP ? (y + reach - k) / 2 : 2 * y - reach + k;
                        add_row(sums, link, filters, from, x, direction);
                    }
                UNROLLED(p, ACROSS) UNROLLED(o, DEEP) {
                    const int c = first + o;
                    if (x + p >= target->width || c >= target->channels) continue;
                    vec value = biases ? sums[o][p] + biases[c] : sums[o][p];
                    if (biases) value = kept(value, ~(value <= 0)); /* a NaN stays one */
                    if (gate) value = kept(value, at(gate, y, x + p)[c] != 0);
                    put(target, y, x + p, c, adds ? value + at(target, y, x + p)[c] : value);
                }
            }
}

/* Adds coarse[a] x fine[b] over all pixels and lanes to gradient[a][b], which has `step` floats
 * for each a. */
static void correlate(float *gradient, int step, const Map *coarse, const Map *fine, int rows) {
    const int pixels = coarse->height * coarse->width, channels = fine->channels;
    for (int start = 0; start < pixels; start += 64 * WORDS) {
        const vec *coarse_at[64 * WORDS], *fine_at[64 * WORDS];
        uint64_t wanted[MOST_CHANNELS / DEEP][WORDS] = {0}, met[TAPS][MOST_CHANNELS][WORDS] = {0};
        for (int i = 0; i < min(64 * WORDS, pixels - start); i++) {
            const int y = (start + i) / coarse->width, x = (start + i) % coarse->width;
            const uint64_t bit = 1ull << i % 64;
            coarse_at[i] = at(coarse, y, x), fine_at[i] = at(fine, 2 * y - rows / 2, 2 * x - 2);
            EACH_BIT(a, coarse->alive[pixel(coarse, y, x)]) wanted[a / DEEP][i / 64] |= bit;
            for (int k = 0; k < rows; k++)
                EACH_BIT(b, alive_among(fine, 2 * y - rows / 2 + k, 2 * x - 2, TAPS))
                    met[k][b][i / 64] |= bit;
        }
        for (int first = 0; first < coarse->channels; first += DEEP)
            for (int b = 0; b < channels; b++)
                for (int k = 0; k < rows; k++) {
                    vec sums[DEEP][TAPS] = {0};
                    const int offset = pixel(fine, k, 0) * channels + b;
                    uint64_t any = 0;
                    for (int word = 0; word < WORDS; word++) {
                        const uint64_t both = wanted[first / DEEP][word] & met[k][b][word];
                        any |= both;
                        EACH_BIT(i, both) {
                            const vec *f = fine_at[64 * word + i] + offset;
                            vec window[TAPS];
                            UNROLLED(t, TAPS) window[t] = f[t * channels];
                            UNROLLED(o, DEEP) {
                                const vec value = in_register(coarse_at[64 * word + i][first + o]);
                                UNROLLED(t, TAPS) sums[o][t] += value * window[t];
                            }
                        }
                    }
                    if (!any) continue;
                    float *totals = gradient + first * step + (b * rows + k) * TAPS;
                    UNROLLED(o, DEEP)
                        if (first + o < coarse->channels)
                            UNROLLED(t, TAPS) totals[o * step + t] += lane_sum(sums[o][t]);
                }
    }
}

/* Layer i reads map i, and on the way up also its mirror. */
static void run_layer(const Network *n, const Map *maps, int i) {
    const int rows = n->filter_rows, size = rows * TAPS;
    const float *filters = n->parameters[2 * i], *biases = n->parameters[2 * i + 1];
    const Map *in = maps + i, *out = in + 1, *mirror = maps + 2 * n->levels - i;
    if (i < n->levels) {
        const Link link = {in, filters, size, in->channels * size};
        return convolve(out, &link, 1, rows, biases, 0, 0, DOWN);
    }
    const int step = out->channels * size;
    const Link links[] = {{in, filters, step, size},
                          {mirror, filters + in->channels * step, step, size}};
    convolve(out, links, 1 + (i > n->levels), rows, biases, 0, 0, UP);
}

/* From slopes[i + 1], the gradient before layer i's ReLU, to its parameters' and its sources'. */
static void unwind_layer(const Network *n, const Map *maps, const Map *slopes, float **gradients,
                         int i) {
    const int rows = n->filter_rows, size = rows * TAPS;
    const float *filters = n->parameters[2 * i];
    const Map *slope = slopes + i + 1;
    vec totals[MOST_CHANNELS] = {0};
    for (int y = 0; y < slope->height; y++)
        for (int x = 0; x < slope->width; x++)
            EACH_BIT(c, slope->alive[pixel(slope, y, x)]) totals[c] += at(slope, y, x)[c];
    for (int c = 0; c < slope->channels; c++) gradients[2 * i + 1][c] += lane_sum(totals[c]);
    if (i < n->levels) {
        const Link link = {slope, filters, maps[i].channels * size, size};
        correlate(gradients[2 * i], link.source_step, slope, maps + i, rows);
        return convolve(slopes + i, &link, 1, rows, 0, i ? maps + i : 0, i > 0, UP);
    }
    const int step = slope->channels * size, sources[] = {i, 2 * n->levels - i};
    for (int part = 0; part < 1 + (i > n->levels); part++) {
        const int from = sources[part], offset = part * maps[i].channels * step;
        const Link link = {slope, filters + offset, size, step};
        correlate(gradients[2 * i] + offset, step, maps + from, slope, rows);
        convolve(slopes + from, &link, 1, rows, 0, maps + from, 0, DOWN);
    }
}

/* One row of each task's image into lanes, and back. Tasks are `step` floats apart. */
static void load_row(vec *row, const float *from, int64_t step, int lanes, int width) {
    for (int x = 0; x < width; x += LANES) {
        vec block[LANES] = {0}; /* so spare lanes hold 0 */
        for (int i = 0; i < lanes; i++) copy(block + i, from + i * step + x, width - x);
        transpose(block);
        UNROLLED(i, LANES) row[x + i] = block[i];
    }
}

static void store_row(float *to, const vec *row, int64_t step, int lanes, int width) {
    for (int x = 0; x < width; x += LANES) {
        vec block[LANES];
        UNROLLED(i, LANES) block[i] = row[x + i];
        transpose(block);
        for (int i = 0; i < lanes; i++) copy(to + i * step + x, block + i, width - x);
    }
}

/* Row y of the last layer, summed over its channels. */
static void read_out(vec *row, bits *gates, const Map *last, const float *weights, int y) {
    for (int x = 0; x < last->width; x++) {
        vec sum = splat(0);
        bits open = {0};
        for (int c = 0; c < last->channels; c++) {
            sum += weights[c] * at(last, y, x)[c];
            open |= (at(last, y, x)[c] != 0) & (int32_t)(1u << c);
        }
        row[x] = sum, gates[x] = open;
    }
}

/* The other way, as if the read-out's weights were 1. */
static void spread(const Map *slope, const vec *row, const bits *gates, int y) {
    for (int x = 0; x < slope->width; x++) {
        slope->alive[pixel(slope, y, x)] = 0;
        for (int c = 0; c < slope->channels; c++)
            put(slope, y, x, c, kept(row[x], (gates[x] & (int32_t)(1u << c)) != 0));
    }
}

/* ---- Entry points. Memory is aligned to 64 bytes, and may hold anything. ---- */

int64_t blocks(const Network *n) { return (n->tasks + LANES - 1) / LANES; }
int64_t block_bytes(const Network *n) {
    return lay_out(n, 0, 0, 0) + n->height * n->width * sizeof(bits);
}

/* Channel c of the input is planes[c], whose tasks are steps[c] floats apart. `memory` takes the
 * maps and gates of each block of LANES tasks, for `backward` to read. */
void forward(const Network *n, float **planes, const int64_t *steps, float *outputs, char *memory) {
    const int64_t width = n->width, area = n->height * width, layers = 2 * n->levels;
    Map maps[layers + 1], band[layers + 1];
    vec row[width + LANES];
    const unsigned mode = flush_subnormals();
    for (int64_t task = 0; task < n->tasks; task += LANES, memory += block_bytes(n)) {
        const int lanes = min(LANES, n->tasks - task);
        bits *gates = (bits *)(memory + lay_out(n, maps, memory, 1));
        for (int y = 0; y < n->height; y++)
            for (int c = 0; c < maps->channels; c++) {
                load_row(row, planes[c] + task * steps[c] + y * width, steps[c], lanes, width);
                for (int x = 0; x < width; x++) put(maps, y, x, c, row[x]);
            }
        for (int i = 0; i < layers - 1; i++) run_layer(n, maps, i);
        for (int y = 0; y < n->height; y++) {
            if (y % BAND == 0) cut_band(n, band, maps, y), run_layer(n, band, layers - 1);
            read_out(row, gates + y * width, band + layers, n->parameters[2 * layers], y % BAND);
            store_row(outputs + task * area + y * width, row, area, lanes, width);
        }
    }
    restore_subnormals(mode);
}

/* From the output's gradient, writes that of each input channel in `inner` that is not null, and
 * adds those of the layers to `gradients`. The read-out's weights must have been multiplied into
 * the last layer's filters. `scratch` is as large as one block's memory. */
void backward(const Network *n, const float *outer, float **inner, float **gradients, char *memory,
              char *scratch) {
    const int64_t width = n->width, area = n->height * width, layers = 2 * n->levels;
    const int reach = n->filter_rows / 2; /* of a filter, into the rows around a band */
    Map maps[layers + 1], slopes[layers + 1], band[layers + 1], band_slopes[layers + 1];
    vec row[width + LANES];
    const unsigned mode = flush_subnormals();
    for (int64_t task = 0; task < n->tasks; task += LANES, memory += block_bytes(n)) {
        const int lanes = min(LANES, n->tasks - task);
        const bits *gates = (bits *)(memory + lay_out(n, maps, memory, 0));
        const Map *slope = band_slopes + layers;
        lay_out(n, slopes, scratch, 1);
        for (int top = 0; top < n->height; top += BAND) {
            cut_band(n, band, maps, top), cut_band(n, band_slopes, slopes, top);
            for (int y = top - reach; y < top + slope->height + reach / 2; y++) {
                const int inside = y >= 0 && y < n->height, own = inside ? y : 0;
                load_row(row, outer + task * area + own * width, area, inside ? lanes : 0, width);
                spread(slope, row, gates + own * width, y - top);
            }
            unwind_layer(n, band, band_slopes, gradients, layers - 1);
        }
        for (int i = layers - 2; i >= 0; i--) unwind_layer(n, maps, slopes, gradients, i);
        for (int y = 0; y < n->height; y++)
            for (int c = 0; c < maps->channels; c++) {
                if (!inner[c]) continue;
                for (int x = 0; x < width; x++) row[x] = at(slopes, y, x)[c];
                store_row(inner[c] + task * area + y * width, row, area, lanes, width);
            }
    }
    restore_subnormals(mode);
}

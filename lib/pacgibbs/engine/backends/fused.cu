/* The paper's network on a GPU: logits, or the loss and its gradient, for many chains at once.
 *
 * A block takes one chain and a few of its examples, one after another. An example's feature maps
 * stay in shared memory, and each is overwritten by its own gradient on the way back. A layer's
 * weights are staged beside them, and the weights' gradients add up in registers.
 *
 * Every sum has a fixed order, so a result depends on its own chain alone. Threads meet only at
 * __syncthreads, which lets the tests run this very file on a CPU.
 */

typedef long long int64;

constexpr int THREADS = 192, CHANNELS = 10, TAPS = 25, PARAMETERS = 7790;
constexpr int FILTERS = CHANNELS * CHANNELS * TAPS, PAIRS = CHANNELS / 2;
constexpr float SLOPE = 0.01f;

/* A map is [row][column][channel], so that a pixel's channels load in pairs. All but the last have
 * a border of zeros, which is the next layer's padding. */
template <int INPUT, int OUTPUT, int STRIDE_, int BORDER_, int OFFSET_> struct Layer {
    static constexpr int IN = INPUT, OUT = OUTPUT, STRIDE = STRIDE_, OFFSET = OFFSET_;
    static constexpr int IN_PITCH = INPUT + 2, BORDER = BORDER_, OUT_PITCH = OUTPUT + 2 * BORDER_;
    __device__ static int out_at(int y, int x) {
        return ((y + BORDER) * OUT_PITCH + x + BORDER) * CHANNELS;
    }
};
typedef Layer<28, 26, 1, 1, 0> L1;
typedef Layer<26, 12, 2, 1, 260> L2;
typedef Layer<12, 10, 1, 1, 2770> L3;
typedef Layer<10, 8, 1, 0, 5280> L4;

struct alignas(16) Shared {
    float filters[FILTERS]; /* of the layer at work */
    float map1[28 * 28 * CHANNELS], map2[14 * 14 * CHANNELS], map3[12 * 12 * CHANNELS];
    float map4[8 * 8 * CHANNELS], image[30 * 30];
    float first_filters[TAPS * CHANNELS], logits[CHANNELS];
};
static_assert(sizeof(Shared) == 62160, "fused.py asks for this much, and a T4 has 65,536");

#ifndef EMULATED
extern __shared__ float4 shared_memory[];
#endif

#define EACH_CHANNEL(c) _Pragma("unroll") for (int c = 0; c < CHANNELS; c++)

__device__ inline float2 pair_at(const float *values) { return *(const float2 *)values; }
__device__ inline float leaky(float value) { return value > 0 ? value : SLOPE * value; }

/* sums[c] += Σ_k pixel[k] × matrix[k][c]. A warp reads the matrix as one broadcast. */
__device__ inline void multiply(const float *pixel, const float *matrix, float *sums) {
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
        const float2 value = pair_at(pixel + 2 * pair);
        float rows[2 * CHANNELS];
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            const float4 four = ((const float4 *)matrix)[pair * PAIRS + i];
            rows[4 * i] = four.x, rows[4 * i + 1] = four.y;
            rows[4 * i + 2] = four.z, rows[4 * i + 3] = four.w;
        }
        EACH_CHANNEL(c) sums[c] += value.x * rows[c];
        EACH_CHANNEL(c) sums[c] += value.y * rows[CHANNELS + c];
    }
}

/* From [output][input][tap] to [tap][input][output], or for the way back [tap][output][input]. */
template <class L, bool BACK> __device__ void stage(Shared &s, const float *weights) {
    for (int i = threadIdx.x; i < FILTERS; i += THREADS) {
        const int tap = i / 100, row = i / 10 % 10, column = i % 10;
        const int output = BACK ? row : column, input = BACK ? column : row;
        s.filters[i] = weights[L::OFFSET + (output * CHANNELS + input) * TAPS + tap];
    }
}

__device__ void first_forward(Shared &s, const float *weights) {
    for (int pixel = threadIdx.x; pixel < 26 * 26; pixel += THREADS) {
        const int y = pixel / 26, x = pixel % 26;
        float sums[CHANNELS];
        EACH_CHANNEL(c) sums[c] = weights[TAPS * CHANNELS + c];
#pragma unroll 5
        for (int tap = 0; tap < TAPS; tap++) {
            const float value = s.image[(y + tap / 5) * 30 + x + tap % 5];
            EACH_CHANNEL(c) sums[c] += value * s.first_filters[tap * CHANNELS + c];
        }
        EACH_CHANNEL(c) s.map1[L1::out_at(y, x) + c] = leaky(sums[c]);
    }
}

template <class L>
__device__ void forward(Shared &s, const float *weights, const float *in, float *out) {
    stage<L, false>(s, weights);
    __syncthreads();
    if (threadIdx.x < L::OUT * L::OUT) {
        const int y = threadIdx.x / L::OUT, x = threadIdx.x % L::OUT;
        const float *corner = in + (y * L::IN_PITCH + x) * L::STRIDE * CHANNELS;
        float sums[CHANNELS];
        EACH_CHANNEL(c) sums[c] = weights[L::OFFSET + FILTERS + c];
#pragma unroll 1
        for (int tap = 0; tap < TAPS; tap++)
            multiply(corner + (tap / 5 * L::IN_PITCH + tap % 5) * CHANNELS, s.filters + 100 * tap, sums);
        EACH_CHANNEL(c) out[L::out_at(y, x) + c] = leaky(sums[c]);
    }
    __syncthreads();
}

__device__ void prepare(Shared &s, const float *weights) {
    for (int i = threadIdx.x; i < int(sizeof s / 4); i += THREADS) ((float *)&s)[i] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < TAPS * CHANNELS; i += THREADS)
        s.first_filters[i] = weights[i % CHANNELS * TAPS + i / CHANNELS];
}

/* Leaves the maps and the logits in `s`. A null image gives NaN. */
__device__ void network(Shared &s, const float *weights, const float *image) {
    for (int i = threadIdx.x; i < 28 * 28; i += THREADS)
        s.image[(i / 28 + 1) * 30 + i % 28 + 1] = image ? image[i] : nanf("");
    __syncthreads();
    first_forward(s, weights);
    forward<L2>(s, weights, s.map1, s.map2);
    forward<L3>(s, weights, s.map2, s.map3);
    forward<L4>(s, weights, s.map3, s.map4);
    if (threadIdx.x < CHANNELS) {
        float sum = 0;
#pragma unroll 8
        for (int pixel = 0; pixel < 64; pixel++) sum += s.map4[pixel * CHANNELS + threadIdx.x];
        s.logits[threadIdx.x] = sum / 64;
    }
    __syncthreads();
}

/* ---- The way back. Threads 0 to 124 each own a tap and two input channels, for every output
 * channel. The ten from BIAS_THREAD on each own a bias, which they keep in sums[0]. ---- */

constexpr int OWNERS = TAPS * PAIRS, BIAS_THREAD = 128;

template <class L> __device__ void add_bias_gradient(const float *delta, float &sum) {
    const int channel = threadIdx.x - BIAS_THREAD;
    if (channel < 0 || channel >= CHANNELS) return;
    for (int y = 0; y < L::OUT; y++) {
        float row = 0;
#pragma unroll
        for (int x = 0; x < L::OUT; x++) row += delta[L::out_at(y, x) + channel];
        sum += row;
    }
}

template <class L>
__device__ void add_gradient(const float *in, const float *delta, float (&sums)[2 * CHANNELS]) {
    add_bias_gradient<L>(delta, sums[0]);
    if (threadIdx.x >= OWNERS) return;
    const int tap = threadIdx.x / PAIRS, pair = threadIdx.x % PAIRS;
    in += (tap / 5 * L::IN_PITCH + tap % 5) * CHANNELS + 2 * pair;
#pragma unroll 1
    for (int y = 0; y < L::OUT; y++)
#pragma unroll 2
        for (int x = 0; x < L::OUT; x++) {
            const float2 value = pair_at(in + (y * L::IN_PITCH + x) * L::STRIDE * CHANNELS);
#pragma unroll
            for (int c = 0; c < CHANNELS; c += 2) {
                const float2 outer = pair_at(delta + L::out_at(y, x) + c);
                sums[c] += value.x * outer.x, sums[c + 1] += value.x * outer.y;
                sums[CHANNELS + c] += value.y * outer.x, sums[CHANNELS + c + 1] += value.y * outer.y;
            }
        }
}

/* Adds to the weights' gradient, and then turns the input map into its own gradient. */
template <class L>
__device__ void backward(Shared &s, const float *weights, float *in, const float *delta,
                         float (&gradient)[2 * CHANNELS]) {
    stage<L, true>(s, weights);
    add_gradient<L>(in, delta, gradient);
    __syncthreads();
    /* With a stride of 2, a pixel meets every other tap. Pixels that meet the same go together. */
    constexpr int SIDE = L::IN / L::STRIDE;
    if (threadIdx.x < SIDE * SIDE)
#pragma unroll 1
        for (int phase = 0; phase < L::STRIDE * L::STRIDE; phase++) {
            const int y = threadIdx.x / SIDE * L::STRIDE + phase / L::STRIDE + 1; /* in the border's */
            const int x = threadIdx.x % SIDE * L::STRIDE + phase % L::STRIDE + 1; /* coordinates */
            float sums[CHANNELS] = {};
#pragma unroll 1
            for (int dy = y % L::STRIDE; dy < 5; dy += L::STRIDE)
#pragma unroll 1
                for (int dx = x % L::STRIDE; dx < 5; dx += L::STRIDE) {
                    const int row = (y - dy) / L::STRIDE, column = (x - dx) / L::STRIDE;
                    if (y >= dy && x >= dx && row < L::OUT && column < L::OUT)
                        multiply(delta + L::out_at(row, column), s.filters + 100 * (5 * dy + dx), sums);
                }
            float *pixel = in + (y * L::IN_PITCH + x) * CHANNELS;
            EACH_CHANNEL(c) pixel[c] = pixel[c] > 0 ? sums[c] : SLOPE * sums[c];
        }
    __syncthreads();
}

/* The first layer has one input channel, so a tap's five threads share out the output channels. */
__device__ void add_first_gradient(const Shared &s, float (&sums)[2]) {
    add_bias_gradient<L1>(s.map1, sums[0]);
    if (threadIdx.x >= OWNERS) return;
    const int tap = threadIdx.x / PAIRS, pair = threadIdx.x % PAIRS;
#pragma unroll 1
    for (int y = 0; y < 26; y++) {
        float2 row = {0, 0};
#pragma unroll 13
        for (int x = 0; x < 26; x++) {
            const float value = s.image[(y + tap / 5) * 30 + x + tap % 5];
            const float2 outer = pair_at(s.map1 + L1::out_at(y, x) + 2 * pair);
            row.x += value * outer.x, row.y += value * outer.y;
        }
        sums[0] += row.x, sums[1] += row.y;
    }
}

template <class L> __device__ void write(float *gradient, const float (&sums)[2 * CHANNELS]) {
    const int tap = threadIdx.x / PAIRS, pair = threadIdx.x % PAIRS, bias = threadIdx.x - BIAS_THREAD;
    if (bias >= 0 && bias < CHANNELS) gradient[L::OFFSET + FILTERS + bias] = sums[0];
    if (threadIdx.x < OWNERS) EACH_CHANNEL(c) {
        gradient[L::OFFSET + (c * CHANNELS + 2 * pair) * TAPS + tap] = sums[c];
        gradient[L::OFFSET + (c * CHANNELS + 2 * pair + 1) * TAPS + tap] = sums[CHANNELS + c];
    }
}

/* An example's loss. Its derivative in this thread's channel goes to `pull`. */
__device__ float loss_of(const Shared &s, const int64 *label, const float *factors, int channel,
                         float &pull) {
    if (!label) { /* the sum of the logits */
        float sum = 0;
        EACH_CHANNEL(c) sum += (factors ? factors[c] : 1) * s.logits[c];
        pull = factors ? factors[channel] : 1;
        return sum;
    }
    if (*label < 0 || *label >= CHANNELS) return pull = nanf("");
    const float least = expf(-4), range = 1 - 2 * least, factor = factors ? *factors : 1;
    float top = s.logits[0], sum = 0;
    EACH_CHANNEL(c) top = s.logits[c] > top ? s.logits[c] : top;
    EACH_CHANNEL(c) sum += expf(s.logits[c] - top);
    const float correct = expf(s.logits[*label] - top) / sum, squeezed = least + range * correct;
    const float chance = expf(s.logits[channel] - top) / sum;
    pull = factor * range * correct / (4 * squeezed) * (chance - (channel == *label));
    return -factor * logf(squeezed) / 4;
}

/* ---- Entry points. Block (x, y) takes chain y, and `share` of its `count` examples. The host
 * cannot check an index without waiting, so one that names no image gives NaN. ---- */

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    logits(const float *weights, const float *images, const int64 *index, float *result,
           int64 examples, int64 count, int64 share) {
    Shared &s = *(Shared *)shared_memory;
    const int64 chain = blockIdx.y, first = blockIdx.x * share;
    prepare(s, weights += chain * PARAMETERS);
    for (int64 i = first; i < first + share && i < count; i++) {
        const int64 place = chain * count + i, example = index[place];
        network(s, weights, example >= 0 && example < examples ? images + example * 784 : nullptr);
        if (threadIdx.x < CHANNELS) result[place * CHANNELS + threadIdx.x] = s.logits[threadIdx.x];
    }
}

/* Writes this block's part of the mean: PARAMETERS gradients, and then the loss. */
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    loss_and_gradient(const float *weights, const float *images, const int64 *index,
                      const int64 *labels, const float *factors, float *parts, int64 examples,
                      int64 count, int64 share) {
    Shared &s = *(Shared *)shared_memory;
    const int64 chain = blockIdx.y, first = blockIdx.x * share;
    float loss = 0, sums1[2] = {}, sums2[20] = {}, sums3[20] = {}, sums4[20] = {};
    prepare(s, weights += chain * PARAMETERS);
    for (int64 i = first; i < first + share && i < count; i++) {
        const int64 place = chain * count + i, example = index[place];
        const bool exists = example >= 0 && example < examples;
        network(s, weights, exists ? images + example * 784 : nullptr);

        float pull;
        const float *own = factors ? factors + place * (labels ? 1 : CHANNELS) : nullptr;
        const int64 *label = labels ? labels + (exists ? example : 0) : nullptr;
        loss += loss_of(s, label, own, threadIdx.x % CHANNELS, pull) / count;
        pull /= 64.0f * count;
        if (threadIdx.x < 16 * CHANNELS) /* so that a thread stays with its channel */
            for (int at = threadIdx.x; at < 64 * CHANNELS; at += 16 * CHANNELS)
                s.map4[at] = s.map4[at] > 0 ? pull : SLOPE * pull;
        __syncthreads();

        backward<L4>(s, weights, s.map3, s.map4, sums4);
        backward<L3>(s, weights, s.map2, s.map3, sums3);
        backward<L2>(s, weights, s.map1, s.map2, sums2);
        add_first_gradient(s, sums1);
        __syncthreads();
    }
    parts += (chain * gridDim.x + blockIdx.x) * (PARAMETERS + 1);
    write<L2>(parts, sums2), write<L3>(parts, sums3), write<L4>(parts, sums4);
    const int tap = threadIdx.x / PAIRS, pair = threadIdx.x % PAIRS, bias = threadIdx.x - BIAS_THREAD;
    if (bias >= 0 && bias < CHANNELS) parts[TAPS * CHANNELS + bias] = sums1[0];
    if (threadIdx.x < OWNERS)
        parts[2 * pair * TAPS + tap] = sums1[0], parts[(2 * pair + 1) * TAPS + tap] = sums1[1];
    if (threadIdx.x == 0) parts[PARAMETERS] = loss;
}

/* Adds the blocks' parts, in order. */
extern "C" __global__ void total(const float *parts, float *loss, float *gradient, int64 blocks) {
    const int64 chain = blockIdx.y, i = blockIdx.x * THREADS + threadIdx.x;
    if (i > PARAMETERS) return;
    float sum = 0;
    for (int64 block = 0; block < blocks; block++)
        sum += parts[(chain * blocks + block) * (PARAMETERS + 1) + i];
    *(i < PARAMETERS ? gradient + chain * PARAMETERS + i : loss + chain) = sum;
}

/* The paper's network on tensor cores: bfloat16 products, float32 sums. For sm_80 and sm_90.
 *
 * A block takes one chain and eight examples at a time. A map is [row][column][channel][example],
 * so one channel of one pixel is 16 bytes: a row of ldmatrix, whose eight rows may lie anywhere.
 * That gathers a convolution's patch for free, and one layout serves all three products.
 * A patch's padding is read from a row of zeros. Every sum has a fixed order.
 *
 * Its results are rough. They may steer a chain or label the zoo, and never enter a bound.
 */

typedef long long int64;
typedef unsigned int word; /* two bfloat16 */

constexpr int WARPS = 8, THREADS = 32 * WARPS, PARAMETERS = 7790, ROW = 16, FRAGMENTS = 100;
constexpr float SLOPE = 0.01f;

/* PITCH is padded so that a patch's rows fall in different banks. */
template <int AT_, int SIDE_, int CHANNELS_, int PITCH_> struct Map {
    static constexpr int AT = AT_, SIDE = SIDE_, CHANNELS = CHANNELS_, PITCH = PITCH_;
    static constexpr int END = AT + SIDE * PITCH * ROW;
    __device__ static int at(int y, int x) { return AT + (y * PITCH + x * CHANNELS) * ROW; }
    /* Bit i is set if line first + i lies outside. */
    __device__ static word outside(int first) { return ~(((1u << SIDE) - 1) << 3 >> (first + 3)) & 31; }
};
constexpr int ZEROS = 0, ONES = 128, LOGITS = 256, PULLS = 576;
typedef Map<896, 26, 10, 266> Map1;
typedef Map<Map1::END, 12, 10, 122> Map2;
typedef Map<Map2::END, 10, 10, 106> Map3;
typedef Map<Map3::END, 8, 10, 82> Map4;
typedef Map<Map3::AT, 28, 1, 29> Image; /* shares Map3's place, so that an A100 has room */
static_assert(Map4::END + 128 == 162560, "the launch asks for this much");

#ifndef EMULATED
extern __shared__ __align__(128) char memory[];
template <bool TRANSPOSED> __device__ inline void load_rows(word (&r)[4], int at) {
    const word address = word(__cvta_generic_to_shared(memory)) + at;
    if (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}
__device__ inline void multiply(float (&c)[4], const word (&a)[4], word b0, word b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
__device__ inline word rounded(float low, float high) {
    word both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}
#endif

#define UNROLL _Pragma("unroll")
#define LANE int(threadIdx.x % 32)
#define WARP int(threadIdx.x / 32)
template <class T> __device__ inline T &cell(int at) { return *(T *)(memory + at); }
__device__ inline float low(word both) { return __uint_as_float(both << 16); }
__device__ inline float high(word both) { return __uint_as_float(both & 0xffff0000u); }
__device__ inline float leaky(float value) { return fmaxf(value, SLOPE * value); }
__device__ inline word pulled(word own, float first, float second) {
    return rounded(low(own) > 0 ? first : SLOPE * first, high(own) > 0 ? second : SLOPE * second);
}

/* Entry k of a patch of NY × NX pixels: its offset, and bits for its line and column. */
template <class In, int NY, int NX> struct Entry {
    int offset;
    word bits;
    __device__ void set(int k) {
        const int dy = k / (NX * In::CHANNELS), rest = k % (NX * In::CHANNELS);
        offset = (dy * In::PITCH + rest) * ROW;
        bits = dy < NY ? 1 << dy | 256 << rest / In::CHANNELS : 1 << 16;
    }
    __device__ int at(int y, int x, int padding = ZEROS) const {
        const int place = In::at(y, x) + offset;
        return (In::outside(y) | In::outside(x) << 8 | 1 << 16) & bits ? padding | (place & 0x70) : place;
    }
};

/* Output (y, x) reads the patch at (STRIDE y − LEAD, STRIDE x − LEAD), and goes to
 * (SPREAD y + Y0, SPREAD x + X0). With no bias this is the way back, which overwrites a map. */
template <class In, class Out, int NY, int NX, int STRIDE, int LEAD, bool BACK, int SPREAD = 1, int Y0 = 0, int X0 = 0>
__device__ void convolve(const uint4 *fragments, const float *bias) {
    constexpr int QUADS = (NY * NX * In::CHANNELS + 31) / 32, SIDE = Out::SIDE / SPREAD;
    constexpr int AT_ONCE = QUADS > 3 ? 2 : 4;
    word filters[2 * QUADS][4];
    Entry<In, NY, NX> entries[QUADS];
    UNROLL for (int i = 0; i < 2 * QUADS; i++) {
        const uint4 four = fragments[32 * i + LANE];
        filters[i][0] = four.x, filters[i][1] = four.y, filters[i][2] = four.z, filters[i][3] = four.w;
    }
    UNROLL for (int q = 0; q < QUADS; q++) entries[q].set(32 * q + LANE);
    const float first = BACK ? 0 : bias[LANE / 4], second = BACK || LANE >= 8 ? 0 : bias[8 + LANE / 4];
#pragma unroll 1
    for (int start = AT_ONCE * WARP; start < SIDE * SIDE; start += AT_ONCE * WARPS) {
        float sums[AT_ONCE][2][4];
        int y[AT_ONCE], x[AT_ONCE];
        UNROLL for (int p = 0; p < AT_ONCE; p++) {
            const int pixel = min(start + p, SIDE * SIDE - 1);
            y[p] = word(pixel) / SIDE, x[p] = word(pixel) % SIDE;
            UNROLL for (int i = 0; i < 4; i++) sums[p][0][i] = i < 2 ? first : second, sums[p][1][i] = 0;
        }
        UNROLL for (int q = 0; q < QUADS; q++) UNROLL for (int p = 0; p < AT_ONCE; p++) {
            word patch[4];
            load_rows<true>(patch, entries[q].at(STRIDE * y[p] - LEAD, STRIDE * x[p] - LEAD));
            multiply(sums[p][0], filters[2 * q], patch[0], patch[1]);
            multiply(sums[p][AT_ONCE == 2], filters[2 * q + 1], patch[2], patch[3]);
        }
        word own[AT_ONCE][2];
        UNROLL for (int p = 0; p < AT_ONCE; p++) UNROLL for (int half = 0; half < 2; half++)
            if (BACK) own[p][half] = cell<word>(Out::at(SPREAD * y[p] + Y0, SPREAD * x[p] + X0) + 128 * half + 4 * (half ? LANE % 8 : LANE));
        UNROLL for (int p = 0; p < AT_ONCE; p++) UNROLL for (int half = 0; half < 2; half++) {
            float a = sums[p][0][2 * half], b = sums[p][0][2 * half + 1];
            if (AT_ONCE == 2) a += sums[p][1][2 * half], b += sums[p][1][2 * half + 1];
            const word value = BACK ? pulled(own[p][half], a, b) : rounded(leaky(a), leaky(b));
            if ((SIDE * SIDE % AT_ONCE == 0 || start + p < SIDE * SIDE) && (!half || LANE < 8))
                cell<word>(Out::at(SPREAD * y[p] + Y0, SPREAD * x[p] + X0) + 128 * half + 4 * LANE) = value;
        }
    }
}

/* sums[output channel][32 entries of the patch] += delta × patch, over pixels and examples. The entry
 * after the patch's last reads ones, which gives the bias's gradient. In layer 1 warps share out the lines. */
template <class In, class Out, int STRIDE> __device__ void add_gradient(float (&sums)[4][4]) {
    constexpr bool FIRST = In::CHANNELS == 1;
    const int k = FIRST ? LANE : threadIdx.x, padding = k == 25 * In::CHANNELS ? ONES : ZEROS;
    Entry<In, 5, 5> entry;
    entry.set(k);
#pragma unroll 1
    for (int y = FIRST ? WARP : 0; y < Out::SIDE; y += FIRST ? WARPS : 1)
        UNROLL for (int x = 0; x < Out::SIDE; x += 2) {
            word delta[4], left[4], right[4];
            load_rows<false>(delta, Out::at(y, x + LANE / 16) + LANE % 16 * ROW);
            load_rows<false>(left, entry.at(STRIDE * y - 1, STRIDE * x - 1, padding));
            load_rows<false>(right, entry.at(STRIDE * y - 1, STRIDE * (x + 1) - 1, padding));
            UNROLL for (int tile = 0; tile < 4; tile++) multiply(sums[tile], delta, left[tile], right[tile]);
        }
}

/* The host cannot check an index without waiting. One that names no image reads the first instead,
 * and the entry points turn its result into NaN. */
__device__ inline bool exists(int64 example, int64 examples) { return example >= 0 && example < examples; }

/* Places past `count` repeat the last example, and are given no weight. */
__device__ void load_images(const float *images, const int64 *index, int64 first, int64 count, int64 examples) {
    const float *each[8];
    UNROLL for (int e = 0; e < 8; e++) {
        const int64 example = index[min(first + e, count - 1)];
        each[e] = images + 784 * (exists(example, examples) ? example : 0);
    }
    float v[4][8];
    UNROLL for (int i = 0; i < 4; i++) UNROLL for (int e = 0; e < 8; e++)
        v[i][e] = each[e][min(int(threadIdx.x) + i * THREADS, 783)];
    UNROLL for (int i = 0; i < 4; i++)
        if (const int pixel = threadIdx.x + i * THREADS; pixel < 784)
            cell<uint4>(Image::at(pixel / 28, pixel % 28)) = {rounded(v[i][0], v[i][1]), rounded(v[i][2], v[i][3]),
                                                              rounded(v[i][4], v[i][5]), rounded(v[i][6], v[i][7])};
}

/* Leaves the maps, and the logits as [class][example]. */
__device__ void network(const uint4 *fragments, const float *weights) {
    __syncthreads();
    convolve<Image, Map1, 5, 5, 1, 1, false>(fragments, weights + 250);
    __syncthreads();
    convolve<Map1, Map2, 5, 5, 2, 1, false>(fragments + 32 * 2, weights + 2760);
    __syncthreads();
    convolve<Map2, Map3, 5, 5, 1, 1, false>(fragments + 32 * 18, weights + 5270);
    __syncthreads();
    convolve<Map3, Map4, 5, 5, 1, 1, false>(fragments + 32 * 34, weights + 7780);
    __syncthreads();
    if (threadIdx.x < 40) {
        float a = 0, b = 0;
        UNROLL for (int pixel = 0; pixel < 64; pixel++) {
            const word both = cell<word>(Map4::at(pixel / 8, pixel % 8) + 4 * threadIdx.x);
            a += low(both), b += high(both);
        }
        cell<float2>(LOGITS + 8 * threadIdx.x) = {a / 64, b / 64};
    }
    __syncthreads();
}

__device__ void prepare() {
    if (threadIdx.x < 64) cell<word>(4 * threadIdx.x) = threadIdx.x < 32 ? 0 : 0x3f803f80u;
}

template <int CHANNELS> __device__ void write(float *layer, const float (&sums)[4][4], int first) {
    UNROLL for (int tile = 0; tile < 4; tile++) UNROLL for (int i = 0; i < 4; i++) {
        const int output = LANE / 4 + i / 2 * 8, k = first + 8 * tile + LANE % 4 * 2 + i % 2;
        if (output < 10 && k <= 25 * CHANNELS)
            layer[k < 25 * CHANNELS ? (output * CHANNELS + k % CHANNELS) * 25 + k / CHANNELS : 250 * CHANNELS + output] = sums[tile][i];
    }
}

/* Each chain's filters in the order in which `multiply` wants them. table[i] names a weight, or is −1. */
extern "C" __global__ void pack(const float *weights, const int *table, word *packed) {
    const int i = blockIdx.x * THREADS + threadIdx.x, a = table[2 * i], b = table[2 * i + 1];
    weights += int64(blockIdx.y) * PARAMETERS;
    packed[int64(blockIdx.y) * FRAGMENTS * 128 + i] = rounded(a < 0 ? 0 : weights[a], b < 0 ? 0 : weights[b]);
}

/* Block (x, y) takes chain y, and `share` of its `count` examples: a multiple of 8. */
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    logits(const float *weights, const uint4 *packed, const float *images, const int64 *index, float *result,
           int64 examples, int64 count, int64 share) {
    const int64 chain = blockIdx.y, end = min((blockIdx.x + 1) * share, count);
    prepare();
    for (int64 first = blockIdx.x * share; first < end; first += 8) {
        load_images(images, index + chain * count, first, count, examples);
        network(packed + chain * FRAGMENTS * 32, weights + chain * PARAMETERS);
        if (threadIdx.x < 80 && first + threadIdx.x / 10 < count)
            result[(chain * count + first) * 10 + threadIdx.x] =
                exists(index[chain * count + first + threadIdx.x / 10], examples)
                    ? cell<float>(LOGITS + 32 * (threadIdx.x % 10) + 4 * (threadIdx.x / 10)) : nanf("");
    }
}

/* Writes this block's part of the mean: PARAMETERS gradients, and then the loss. */
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    loss_and_gradient(const float *weights, const uint4 *packed, const float *images, const int64 *index,
                      const int64 *labels, const float *factors, float *parts, int64 examples, int64 count,
                      int64 share) {
    const int64 chain = blockIdx.y, end = min((blockIdx.x + 1) * share, count);
    weights += chain * PARAMETERS, packed += chain * FRAGMENTS * 32, index += chain * count;
    float loss = 0, sums1[4][4] = {}, sums2[4][4] = {}, sums3[4][4] = {}, sums4[4][4] = {};
    prepare();
#pragma unroll 1
    for (int64 first = blockIdx.x * share; first < end; first += 8) {
        const int e = threadIdx.x % 8, c = threadIdx.x / 8;
        load_images(images, index, first, count, examples);
        network(packed, weights);
        if (c < 10) {
            const int64 place = min(first + e, count - 1);
            const int64 given = exists(index[place], examples) ? labels[index[place]] : -1;
            const int label = exists(given, 10) ? given : 0;
            float factor = first + e < count ? (factors ? factors[chain * count + place] : 1.f) / count : 0;
            if (!exists(given, 10)) factor = nanf("");
            const float *scores = &cell<float>(LOGITS) + e, least = expf(-4), range = 1 - 2 * least;
            float top = scores[0], sum = 0;
            UNROLL for (int i = 1; i < 10; i++) top = fmaxf(top, scores[8 * i]);
            UNROLL for (int i = 0; i < 10; i++) sum += expf(scores[8 * i] - top);
            const float correct = expf(scores[8 * label] - top) / sum, squeezed = least + range * correct;
            const float chance = expf(scores[8 * c] - top) / sum;
            cell<float>(PULLS + 4 * threadIdx.x) = factor * range * correct / (4 * 64 * squeezed) * (chance - (c == label));
            loss -= factor * logf(squeezed) / 4;
        }
        __syncthreads();
        UNROLL for (int i = threadIdx.x; i < 64 * 40; i += THREADS) {
            word &own = cell<word>(Map4::at(i / 320, 0) + 4 * (i % 320));
            const float2 pull = cell<float2>(PULLS + 8 * (i % 40));
            own = pulled(own, pull.x, pull.y);
        }
        __syncthreads();
        add_gradient<Map3, Map4, 1>(sums4);
        __syncthreads();
        convolve<Map4, Map3, 5, 5, 1, 3, true>(packed + 32 * 50, nullptr);
        __syncthreads();
        add_gradient<Map2, Map3, 1>(sums3);
        __syncthreads();
        convolve<Map3, Map2, 5, 5, 1, 3, true>(packed + 32 * 66, nullptr);
        __syncthreads();
        load_images(images, index, first, count, examples);
        add_gradient<Map1, Map2, 2>(sums2);
        __syncthreads();
        /* With a stride of 2, an even line meets two taps and an odd one three. */
        convolve<Map2, Map1, 2, 2, 1, 1, true, 2, 0, 0>(packed + 32 * 82, nullptr);
        convolve<Map2, Map1, 2, 3, 1, 1, true, 2, 0, 1>(packed + 32 * 86, nullptr);
        convolve<Map2, Map1, 3, 2, 1, 1, true, 2, 1, 0>(packed + 32 * 90, nullptr);
        convolve<Map2, Map1, 3, 3, 1, 1, true, 2, 1, 1>(packed + 32 * 94, nullptr);
        __syncthreads();
        add_gradient<Image, Map1, 1>(sums1);
        __syncthreads();
    }
    float *own = &cell<float>(Map1::AT), *firsts = own + PARAMETERS + 2, *losses = firsts + 260 * WARPS;
    write<10>(own + 260, sums2, 32 * WARP), write<10>(own + 2770, sums3, 32 * WARP), write<10>(own + 5280, sums4, 32 * WARP);
    write<1>(firsts + 260 * WARP, sums1, 0);
    if (threadIdx.x < 8) losses[threadIdx.x] = loss;
    __syncthreads();
    parts += (chain * gridDim.x + blockIdx.x) * (PARAMETERS + 1);
    for (int i = threadIdx.x; i <= PARAMETERS; i += THREADS) {
        float sum = 0;
        if (i < 260) for (int w = 0; w < WARPS; w++) sum += firsts[260 * w + i];
        else if (i < PARAMETERS) sum = own[i];
        else for (int j = 0; j < 8; j++) sum += losses[j];
        parts[i] = sum;
    }
}

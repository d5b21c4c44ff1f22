// Alpha blending of 3D Gaussians, its gradient, and scores. Twin: cpu/blend.py.
#include "rasterizer/walk.cuh"

constexpr float NOTHING = -1e30f;  // the log-opacity of a batch's padding

// log2(opacity·falloff) is a quadratic in the pixel's place within the region.
struct Quadratics {
    float4 lows[32];   // coefficients of 1, x, y, x²
    float2 highs[32];  // of xy, y²
#if VIEWER
    float opacities[32];
#endif

    INLINE Place load(const Frame& frame, int lane, int row, float origin_x, float origin_y) {
        float4 low = make_float4(NOTHING, 0.f, 0.f, 0.f);
        float2 high = make_float2(0.f, 0.f);
        Place place = {};
        if (row >= 0) {
            const Ellipse e = frame.ellipses[row];
            place = {e.x - origin_x, e.y - origin_y, e.opacity};
            // Spelled out, so that the compiler cannot fuse these differently in different kernels.
            const float along_x = __fmaf_rn(e.a, place.x, __fmul_rn(e.b, place.y));
            const float along_y = __fmaf_rn(e.c, place.y, __fmul_rn(e.b, place.x));
            const float q = __fmaf_rn(along_x, place.x, __fmul_rn(along_y, place.y));
            low = make_float4(__fmaf_rn(-0.5f * LOG2_E, q, log2f(e.opacity)), LOG2_E * along_x, LOG2_E * along_y,
                              -0.5f * LOG2_E * e.a);
            high = make_float2(-LOG2_E * e.b, -0.5f * LOG2_E * e.c);
        }
        lows[lane] = low, highs[lane] = high;
#if VIEWER
        opacities[lane] = place.opacity;
#endif
        return place;
    }
};

INLINE float strength_at(const Walk<Quadratics>& walk, const Ray& ray, const Canvas& canvas, int slot) {
    const float4 low = walk.batch.shapes.lows[slot];
    const float2 high = walk.batch.shapes.highs[slot];
    // What depends on the column alone comes first, as a lane's rays share it.
    const float constant = __fmaf_rn(__fmaf_rn(low.w, walk.x, low.y), walk.x, low.x);
    const float slope = __fmaf_rn(high.x, walk.x, low.z);
    const float strength = exp2f(__fmaf_rn(__fmaf_rn(high.y, ray.y, slope), ray.y, constant));
#if VIEWER
    const float opacity = walk.batch.shapes.opacities[slot];
    return strength >= __fmul_rn(opacity, canvas.edge) ? __fmaf_rn(-opacity, canvas.drop, strength) : 0.f;
#else
    return strength;
#endif
}

extern "C" __global__ void __launch_bounds__(BLEND_THREADS) blend_forward(
    Frame frame, TileLists lists, Canvas canvas, float* image, float* alpha) {
    __shared__ Batch<Quadratics> batches[WARPS];
    Walk<Quadratics> walk(batches, lists, canvas);
    Vec3 colours[RAYS] = {};
    walk.for_each_group(frame, lists, [&](int first) {
#pragma unroll
        for (int i = first; i < first + GROUP; ++i)
#pragma unroll
            for (int k = 0; k < RAYS; ++k) {
                Ray& ray = walk.rays[k];
                const Contribution c = ray.blend(walk.batch.paint[i], strength_at(walk, ray, canvas, i));
                colours[k] = colours[k] + c.weight * c.colour;
            }
    });
#pragma unroll
    for (int k = 0; k < RAYS; ++k) {
        const Ray& ray = walk.rays[k];
        if (!ray.inside) continue;
        const Vec3 colour = colours[k] + ray.transmittance * canvas.background;
        image[ray.pixel] = colour.x, image[walk.plane + ray.pixel] = colour.y, image[2 * walk.plane + ray.pixel] = colour.z;
        if (alpha) alpha[ray.pixel] = 1.f - ray.transmittance;
    }
}

// The backward pass takes so many Gaussians at once that a lane can sum two lines of the region for one of them.
constexpr int SUMMED = 16 / RAYS;
constexpr int BACKWARD_BLOCKS = 12;  // on a multiprocessor: left alone, the compiler takes the registers of four

// What a warp's lanes hand each other: written by pixel and read by Gaussian, which is far cheaper than a
// shuffle reduction for every Gaussian. The padding keeps the readers in different banks.
struct __align__(16) Exchange {
    struct __align__(8 * RAYS) Shares { float2 of[RAYS]; };  // h and the weight
    Vec3 grads[32][RAYS];
#if VIEWER
    // What a lowered falloff lost, times ∂L/∂α. It counts in the moments, as it does not move, but not in the mass.
    float drops[SUMMED][36];
#endif
    Shares shares[SUMMED][33];
};

// Sums the shares of the SUMMED Gaussians from `first` on over the region, and adds them to their rows.
INLINE void gather(const Walk<Quadratics>& walk, const Exchange& exchange, int first, Moments* moments, float* masses) {
    const unsigned own = unsigned(walk.lane) % SUMMED, part = unsigned(walk.lane) / SUMMED;
    const int row = __shfl_sync(ALL_LANES, walk.row, first + own);
    const float centre_x = __shfl_sync(ALL_LANES, walk.place.x, first + own);
    const float centre_y = __shfl_sync(ALL_LANES, walk.place.y, first + own);
    Moments sums = {};
    float mass = 0.f, h[2] = {}, hx[2] = {}, hxx[2] = {};  // the last three for each line
#pragma unroll
    for (int pixel = 0; pixel < 16; ++pixel) {  // in the order of their lanes and rays
        const int lane = part * SUMMED + pixel / RAYS, k = pixel % RAYS, line = RAYS == 1 ? pixel / PATCH_WIDTH : k;
        const float2 share = exchange.shares[own][lane].of[k];
        const Vec3 grad = exchange.grads[lane][k];
        const float x = pixel / RAYS % PATCH_WIDTH - 0.5f * (PATCH_WIDTH - 1);
        h[line] += share.x, hx[line] += x * share.x, hxx[line] += x * x * share.x;
        sums.r += share.y * grad.x, sums.g += share.y * grad.y, sums.b += share.y * grad.z;
    }
#pragma unroll
    for (int line = 0; line < 2; ++line) {
        const float y = 2 * part + line - 0.5f * (REGION_HEIGHT - 1) - centre_y, centred = hx[line] - centre_x * h[line];
        mass += h[line], sums.x += centred, sums.y += y * h[line];
        sums.xx += hxx[line] - centre_x * (hx[line] + centred), sums.xy += y * centred, sums.yy += y * y * h[line];
    }
#if VIEWER
#pragma unroll
    for (int i = 0; i < SUMMED; ++i) mass -= exchange.drops[own][part * SUMMED + i];
#endif
    // Each half of the warp sends the four sums that the other will write.
    const bool upper = walk.lane >= 16;
    const auto trade = [&](float for_lower, float for_upper) {
        const float sum = (upper ? for_upper : for_lower) + __shfl_xor_sync(ALL_LANES, upper ? for_lower : for_upper, 16);
        return RAYS == 1 ? sum : sum + __shfl_xor_sync(ALL_LANES, sum, SUMMED);
    };
    const float s0 = trade(sums.x, sums.yy), s1 = trade(sums.y, sums.r);
    const float s2 = trade(sums.xx, sums.g), s3 = trade(sums.xy, sums.b);
    mass = trade(mass, mass);
    if (row >= 0 && part % RAYS == 0 && (mass != 0.f || s0 != 0.f || s1 != 0.f || s2 != 0.f || s3 != 0.f)) {
        add_four(&moments[row].x + 4 * upper, s0, s1, s2, s3);
        if (!upper || mass == 0.f) atomicAdd(masses + row, mass == 0.f ? TOUCHED : mass);
    }
}

extern "C" __global__ void __launch_bounds__(BLEND_THREADS, BACKWARD_BLOCKS) blend_backward(
    Frame frame, TileLists lists, Canvas canvas, const float* image, const float* grad_image, Moments* moments,
    float* masses) {
    __shared__ Batch<Quadratics> batches[WARPS];
    __shared__ Exchange exchanges[WARPS];
    Walk<Quadratics> walk(batches, lists, canvas);
    Exchange& exchange = exchanges[threadIdx.x / 32];
    Vec3 grads[RAYS];
    float behind[RAYS];  // the colour not yet accounted for, times its gradient
#pragma unroll
    for (int k = 0; k < RAYS; ++k) {
        exchange.grads[walk.lane][k] = grads[k] = walk.read(grad_image, walk.rays[k]);
        behind[k] = dot(walk.read(image, walk.rays[k]), grads[k]);
    }

    walk.for_each_group<SUMMED>(frame, lists, [&](int first) {
#pragma unroll
        for (int i = 0; i < SUMMED; ++i) {
            Exchange::Shares shares;
            [[maybe_unused]] float dropped = 0.f;
#pragma unroll
            for (int k = 0; k < RAYS; ++k) {
                Ray& ray = walk.rays[k];
                const Contribution c = ray.blend(walk.batch.paint[first + i], strength_at(walk, ray, canvas, first + i));
                const float shown = dot(c.colour, grads[k]);
                behind[k] -= c.weight * shown;
                const float grad_alpha = c.transmittance * (shown - __fdividef(behind[k], ray.transmittance));
                shares.of[k] = make_float2(c.strength * grad_alpha, c.weight);
#if VIEWER
                const float drop = c.strength > 0.f ? walk.batch.shapes.opacities[first + i] * canvas.drop * grad_alpha : 0.f;
                shares.of[k].x += drop, dropped += drop;
#endif
            }
            exchange.shares[i][walk.lane] = shares;
#if VIEWER
            exchange.drops[i][walk.lane] = dropped;
#endif
        }
        __syncwarp();
        gather(walk, exchange, first, moments, masses);
        __syncwarp();
    });
}

extern "C" __global__ void __launch_bounds__(BLEND_THREADS) blend_scores(
    Frame frame, TileLists lists, Canvas canvas, const float* image, float* scores, const bool* mask) {
    const auto strength = [&](const Walk<Quadratics>& walk, const Ray& ray, int slot) {
        return strength_at(walk, ray, canvas, slot);
    };
    add_scores<Quadratics>(frame, lists, canvas, image, scores, mask, strength);
}

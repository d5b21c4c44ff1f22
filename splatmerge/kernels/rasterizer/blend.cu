// Alpha blending of 3D Gaussians, its gradient, and scores. Twin: cpu/blend.py.
#include "rasterizer/walk.cuh"

constexpr float NOTHING = -1e30f;  // the log-opacity of a batch's padding

// log2(opacity·falloff) is a quadratic in the pixel's place within the patch.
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

INLINE float strength_at(const Walk<Quadratics>& walk, const Canvas& canvas, int slot) {
    const float4 low = walk.batch.shapes.lows[slot];
    const float2 high = walk.batch.shapes.highs[slot];
    const float x = walk.x, y = walk.y;
    const float per_x = __fmaf_rn(high.x, y, __fmaf_rn(low.w, x, low.y)), per_y = __fmaf_rn(high.y, y, low.z);
    const float strength = exp2f(__fmaf_rn(per_x, x, __fmaf_rn(per_y, y, low.x)));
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
    Vec3 colour = {0.f, 0.f, 0.f};
    walk.for_each_group(frame, lists, [&](int first) {
#pragma unroll
        for (int i = 0; i < GROUP; ++i) {
            const Contribution c = walk.blend(first + i, strength_at(walk, canvas, first + i));
            colour = colour + c.weight * c.colour;
        }
    });
    if (!walk.inside) return;
    colour = colour + walk.transmittance * canvas.background;
    image[walk.pixel] = colour.x, image[walk.plane + walk.pixel] = colour.y, image[2 * walk.plane + walk.pixel] = colour.z;
    if (alpha) alpha[walk.pixel] = 1.f - walk.transmittance;
}

extern "C" __global__ void __launch_bounds__(BLEND_THREADS) blend_backward(
    Frame frame, TileLists lists, Canvas canvas, const float* image, const float* grad_image, Moments* moments,
    float* masses) {
    __shared__ Batch<Quadratics> batches[WARPS];
    __shared__ Transposer transposers[WARPS];
    __shared__ float4 pixel_grads[WARPS][32];
#if VIEWER
    // What a lowered falloff lost, times ∂L/∂α. It counts in the moments, as it does not move, but not in the mass.
    __shared__ float all_drops[WARPS][GROUP][33];
    auto& drops = all_drops[threadIdx.x / 32];
#endif
    Walk<Quadratics> walk(batches, lists, canvas);
    Transposer& transposer = transposers[threadIdx.x / 32];
    float4* grads = pixel_grads[threadIdx.x / 32];
    const Vec3 grad = walk.read(grad_image);
    grads[walk.lane] = make_float4(grad.x, grad.y, grad.z, 0.f);
    float behind = dot(walk.read(image), grad);  // the colour not yet accounted for, times its gradient
    const int own = walk.lane % GROUP, half = walk.lane / GROUP;

    walk.for_each_group(frame, lists, [&](int first) {
#pragma unroll
        for (int i = 0; i < GROUP; ++i) {
            const Contribution c = walk.blend(first + i, strength_at(walk, canvas, first + i));
            const float shown = dot(c.colour, grad);
            behind -= c.weight * shown;
            const float grad_alpha = c.transmittance * shown - __fdividef(behind, 1.f - c.alpha);
#if VIEWER
            const float drop = c.strength > 0.f ? walk.batch.shapes.opacities[first + i] * canvas.drop : 0.f;
            drops[i][walk.lane] = drop * grad_alpha;
            transposer[i][walk.lane] = make_float2((c.strength + drop) * grad_alpha, c.weight);
#else
            transposer[i][walk.lane] = make_float2(c.strength * grad_alpha, c.weight);
#endif
        }
        __syncwarp();

        const int row = __shfl_sync(ALL_LANES, walk.row, first + own);
        const float centre_x = __shfl_sync(ALL_LANES, walk.place.x, first + own);
        const float centre_y = __shfl_sync(ALL_LANES, walk.place.y, first + own);
        Moments sums = {};
        float mass = 0.f;
#pragma unroll
        for (int line = 0; line < 2; ++line) {
            float h = 0.f, hx = 0.f, hxx = 0.f;
#pragma unroll
            for (int column = 0; column < PATCH_WIDTH; ++column) {
                const int pixel = (2 * half + line) * PATCH_WIDTH + column;
                const float2 value = transposer[own][pixel];
                const float4 g = grads[pixel];
                const float x = column - 0.5f * (PATCH_WIDTH - 1);
#if VIEWER
                mass -= drops[own][pixel];
#endif
                h += value.x, hx += x * value.x, hxx += x * x * value.x;
                sums.r += value.y * g.x, sums.g += value.y * g.y, sums.b += value.y * g.z;
            }
            const float y = 2 * half + line - 0.5f * (PATCH_HEIGHT - 1) - centre_y, centred = hx - centre_x * h;
            mass += h, sums.x += centred, sums.y += y * h;
            sums.xx += hxx - centre_x * (hx + centred), sums.xy += y * centred, sums.yy += y * y * h;
        }
        // Each half sends the four sums that the other will write.
        const auto trade = [&](float lower, float upper) {
            return (half ? upper : lower) + __shfl_xor_sync(ALL_LANES, half ? lower : upper, GROUP);
        };
        const float s0 = trade(sums.x, sums.yy), s1 = trade(sums.y, sums.r);
        const float s2 = trade(sums.xx, sums.g), s3 = trade(sums.xy, sums.b);
        mass = both_halves(mass);
        if (row >= 0 && (mass != 0.f || s0 != 0.f || s1 != 0.f || s2 != 0.f || s3 != 0.f)) {
            add_four(&moments[row].x + 4 * half, s0, s1, s2, s3);
            if (half == 0 || mass == 0.f) atomicAdd(masses + row, mass == 0.f ? TOUCHED : mass);
        }
        __syncwarp();
    });
}

extern "C" __global__ void __launch_bounds__(BLEND_THREADS) blend_scores(
    Frame frame, TileLists lists, Canvas canvas, const float* image, float* scores, const bool* mask) {
    add_scores<Quadratics>(frame, lists, canvas, image, scores, mask,
                           [&](const Walk<Quadratics>& walk, int slot) { return strength_at(walk, canvas, slot); });
}

// Walking a tile's list, for any kind of primitive, and the scores that follow from the walk alone.
//
// A warp owns one 8×4 patch and never waits for another. It picks out the entries of its tile's list that
// reach the patch, and blends them in dense batches. Every kernel walks front to back with the same
// arithmetic, so they stop at the same Gaussian and the backward pass needs nothing saved but the image.
#pragma once
#include "rasterizer/frame.cuh"

constexpr int WARPS = BLEND_THREADS / 32;
constexpr int SCAN = 128;    // list entries examined at once
constexpr int QUEUE = 256;   // a power of two that holds a partial batch and one scan
constexpr int GROUP = 16;    // Gaussians blended between checks for a finished patch
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float TOUCHED = 1e-30f;  // stands in for a mass of exactly zero, which would mean untouched

struct Canvas {
    int width, height, columns;
    Vec3 background;
    float edge, drop;  // of a viewer: the falloff at its cut-off, and what it takes from every falloff
};

// A batch of 32. Shapes has load(frame, lane, row, origin_x, origin_y), which returns the row's Place.
// Row −1 is padding, and must draw nothing.
template <typename Shapes>
struct Batch {
    Shapes shapes;
    float4 paint[32];
    int queue[QUEUE];
};

struct Place {
    float x, y;  // the centre, from the patch's middle
    float opacity;
};

// What one Gaussian does to one pixel; `weight` and `strength` are zero if it is not blended there.
struct Contribution {
    Vec3 colour;
    float strength;       // opacity·falloff
    float alpha;
    float transmittance;  // in front of it
    float weight;         // alpha·transmittance
};

template <typename Shapes>
struct Walk {
    Batch<Shapes>& batch;
    int lane, patch;
    float origin_x, origin_y;  // the patch's middle
    float x, y;                // this lane's pixel, from there
    long long pixel, plane;
    bool inside, alive;
    float transmittance = 1.f;
    int cursor, end, head = 0, tail = 0;
    // The Gaussian that this lane loaded for the current batch:
    int row;
    Place place;

    INLINE Walk(Batch<Shapes>* batches, const TileLists& lists, const Canvas& canvas)
        : batch(batches[threadIdx.x / 32]) {
        const int warp = blockIdx.x * WARPS + threadIdx.x / 32, tile = lists.order[warp / PATCHES];
        lane = threadIdx.x % 32, patch = warp % PATCHES;
        const int left = tile % canvas.columns * TILE + patch % 2 * PATCH_WIDTH;
        const int top = tile / canvas.columns * TILE + patch / 2 * PATCH_HEIGHT;
        const int column = left + lane % PATCH_WIDTH, line = top + lane / PATCH_WIDTH;
        origin_x = left + 0.5f * (PATCH_WIDTH - 1), origin_y = top + 0.5f * (PATCH_HEIGHT - 1);
        x = column - origin_x, y = line - origin_y;
        pixel = (long long)line * canvas.width + column, plane = (long long)canvas.width * canvas.height;
        alive = inside = column < canvas.width && line < canvas.height;
        cursor = lists.starts[tile], end = lists.starts[tile + 1];
    }

    INLINE Vec3 read(const float* image) const {
        return inside ? Vec3{image[pixel], image[plane + pixel], image[2 * plane + pixel]} : Vec3{0.f, 0.f, 0.f};
    }

    INLINE void scan(const TileLists& lists) {
        int rows[SCAN / 32], masks[SCAN / 32];
#pragma unroll
        for (int i = 0; i < SCAN / 32; ++i) {
            const int index = cursor + 32 * i + lane;
            rows[i] = index < end ? __ldg(lists.rows + index) : 0;
            masks[i] = index < end ? __ldg(lists.masks + index) : 0;
        }
#pragma unroll
        for (int i = 0; i < SCAN / 32; ++i) {
            const bool hit = masks[i] >> patch & 1;
            const unsigned hits = __ballot_sync(ALL_LANES, hit);
            if (hit) batch.queue[(tail + __popc(hits & ((1u << lane) - 1))) & (QUEUE - 1)] = rows[i];
            tail += __popc(hits);
        }
        cursor += SCAN;
    }

    // Loads the next Gaussians that reach the patch, and returns how many.
    INLINE int load_batch(const Frame& frame, const TileLists& lists) {
        while (tail - head < 32 && cursor < end) scan(lists);
        __syncwarp();
        const int count = min(tail - head, 32);
        row = lane < count ? batch.queue[(head + lane) & (QUEUE - 1)] : -1;
        const float4 paint = row >= 0 ? frame.paints[row] : make_float4(0.f, 0.f, 0.f, 0.f);
        place = batch.shapes.load(frame, lane, row, origin_x, origin_y);
        batch.paint[lane] = paint;
        head += count;
        __syncwarp();
        return count;
    }

    INLINE Contribution blend(int slot, float strength) {
        const float4 paint = batch.paint[slot];
        strength = strength >= MIN_ALPHA ? strength : 0.f;
        const float alpha = __fmul_rn(paint.w, fminf(strength, MAX_ALPHA)), before = transmittance;
        const float after = __fmaf_rn(-alpha, before, before);
        alive = alive && after >= MIN_TRANSMITTANCE;
        transmittance = alive ? after : before;
        return {{paint.x, paint.y, paint.z}, alive ? strength : 0.f, alpha, before, alive ? alpha * before : 0.f};
    }

    // Calls visit(first slot) for each SIZE entries of the list, until every pixel has stopped.
    template <int SIZE = GROUP, typename Visit>
    INLINE void for_each_group(const Frame& frame, const TileLists& lists, Visit visit) {
        while (const int count = load_batch(frame, lists)) {
#pragma unroll 1
            for (int first = 0; first < count; first += SIZE) {
                visit(first);
                if (!__any_sync(ALL_LANES, alive)) return;
            }
        }
    }
};

// Two values for each Gaussian of a group and each pixel. Lanes write it by pixel and read it by Gaussian,
// each half-warp summing half the pixels: far cheaper than a shuffle reduction for every Gaussian.
typedef float2 Transposer[GROUP][33];

INLINE float both_halves(float value) { return value + __shfl_xor_sync(ALL_LANES, value, GROUP); }

// Adds the two sums that add_scores describes to scores [N,2]. The mask [H,W] may be null.
// strength(walk, slot) is opacity·falloff in the lane's pixel.
template <typename Shapes, typename Strength>
INLINE void add_scores(const Frame& frame, const TileLists& lists, const Canvas& canvas, const float* image,
                       float* scores, const bool* mask, Strength strength) {
    __shared__ Batch<Shapes> batches[WARPS];
    __shared__ Transposer transposers[WARPS];
    Walk<Shapes> walk(batches, lists, canvas);
    if (mask && walk.inside) walk.alive = mask[walk.pixel];
    Transposer& transposer = transposers[threadIdx.x / 32];
    Vec3 behind = walk.read(image);
    const int own = walk.lane % GROUP, half = walk.lane / GROUP;

    walk.for_each_group(frame, lists, [&](int first) {
#pragma unroll
        for (int i = 0; i < GROUP; ++i) {
            const Contribution c = walk.blend(first + i, strength(walk, first + i));
            behind = behind - c.weight * c.colour;
            const Vec3 slope = c.transmittance * c.colour - __fdividef(1.f, 1.f - c.alpha) * behind;
            const float grey = slope.x + slope.y + slope.z;
            transposer[i][walk.lane] = c.strength > 0.f ? make_float2(grey * grey, c.alpha * c.alpha * dot(slope, slope))
                                                        : make_float2(0.f, 0.f);
        }
        __syncwarp();
        float sensitivity = 0.f, removal = 0.f;
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            const float2 value = transposer[own][16 * half + i];
            sensitivity += value.x, removal += value.y;
        }
        const int row = __shfl_sync(ALL_LANES, walk.row, first + own);
        const float opacity = __shfl_sync(ALL_LANES, walk.place.opacity, first + own);
        sensitivity = both_halves(sensitivity) * opacity * opacity, removal = both_halves(removal);
        const float sum = half ? removal : sensitivity;
        if (row >= 0 && sum != 0.f) atomicAdd(scores + 2ll * row + half, sum);
        __syncwarp();
    });
}

// Walking a tile's list, for any kind of primitive, and the scores that follow from the walk alone.
//
// A warp owns a region of a tile and never waits for another. It picks out the entries of the tile's list that
// reach the region, and blends them in dense batches. Every kernel walks front to back with the same
// arithmetic, so they stop at the same Gaussian and the backward pass needs nothing saved but the image.
//
// A region is RAYS patches, one above the other, and a lane follows the rays of as many pixels in one column.
#pragma once
#include "rasterizer/frame.cuh"

constexpr int WARPS = BLEND_THREADS / 32;
constexpr int SCAN = 128;    // list entries examined at once
constexpr int QUEUE = 256;   // a power of two that holds a partial batch and one scan
constexpr int GROUP = 8;     // Gaussians blended between checks for a finished region
constexpr int REGION_HEIGHT = RAYS * PATCH_HEIGHT, REGIONS = PATCHES / RAYS;
static_assert(RAYS == 1 || RAYS == 2, "see Walk::patches");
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
    float x, y;  // the centre, from the region's middle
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

// One pixel's way through the list.
struct Ray {
    float y;  // from the region's middle
    long long pixel;
    bool inside;
    float passing;              // the light that passes all Gaussians so far. It only falls, so a ray stays stopped
    float transmittance = 1.f;  // that of the Gaussians that were blended

    INLINE bool alive() const { return passing >= MIN_TRANSMITTANCE; }

    // `paint` is a colour and a gate.
    INLINE Contribution blend(float4 paint, float strength) {
        const float alpha = __fmul_rn(paint.w, fminf(strength, MAX_ALPHA)), before = transmittance;
        const bool strong = strength >= MIN_ALPHA;
        const float after = __fmaf_rn(-alpha, passing, passing);
        passing = strong ? after : passing;
        transmittance = alive() ? passing : before;
        const bool blended = strong & alive();  // && would become a branch
        return {{paint.x, paint.y, paint.z}, blended ? strength : 0.f, alpha, before, before - transmittance};
    }
};

template <typename Shapes>
struct Walk {
    Batch<Shapes>& batch;
    int lane;
    int patches;               // the region's bits in the lists' masks
    float origin_x, origin_y;  // the region's middle
    float x;                   // this lane's column, from there
    long long plane;
    Ray rays[RAYS];
    int cursor, end, head = 0, tail = 0;
    // The Gaussian that this lane loaded for the current batch:
    int row;
    Place place;

    INLINE Walk(Batch<Shapes>* batches, const TileLists& lists, const Canvas& canvas)
        : batch(batches[threadIdx.x / 32]) {
        const unsigned warp = blockIdx.x * WARPS + threadIdx.x / 32, across = warp % 2, down = warp % REGIONS / 2;
        const TileList tile = lists.tiles[warp / REGIONS];
        const int left = tile.left + across * PATCH_WIDTH, top = tile.top + down * REGION_HEIGHT;
        lane = threadIdx.x % 32, patches = (RAYS == 1 ? 0b1 : 0b101) << (2 * RAYS * down + across);
        origin_x = left + 0.5f * (PATCH_WIDTH - 1), origin_y = top + 0.5f * (REGION_HEIGHT - 1);
        const int column = left + lane % PATCH_WIDTH;
        x = column - origin_x, plane = unsigned(canvas.width * canvas.height);
#pragma unroll
        for (int k = 0; k < RAYS; ++k) {
            const int line = top + lane / PATCH_WIDTH * RAYS + k;
            const bool inside = column < canvas.width && line < canvas.height;
            rays[k] = {line - origin_y, unsigned(line * canvas.width + column), inside, inside ? 1.f : 0.f};
        }
        cursor = tile.start, end = tile.start + tile.length;
    }

    INLINE Vec3 read(const float* image, const Ray& ray) const {
        const float* red = image + ray.pixel;
        return ray.inside ? Vec3{red[0], red[plane], red[2 * plane]} : Vec3{0.f, 0.f, 0.f};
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
            const bool hit = masks[i] & patches;
            const unsigned hits = __ballot_sync(ALL_LANES, hit);
            if (hit) batch.queue[(tail + __popc(hits & ((1u << lane) - 1))) & (QUEUE - 1)] = rows[i];
            tail += __popc(hits);
        }
        cursor += SCAN;
    }

    // Loads the next Gaussians that reach the region, and returns how many.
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

    // Calls visit(first slot) for each SIZE entries of the list, until every pixel has stopped.
    template <int SIZE = GROUP, typename Visit>
    INLINE void for_each_group(const Frame& frame, const TileLists& lists, Visit visit) {
        while (const int count = load_batch(frame, lists)) {
#pragma unroll 1
            for (int first = 0; first < count; first += SIZE) {
                visit(first);
                if (!__any_sync(ALL_LANES, rays[0].alive() || rays[RAYS - 1].alive())) return;
            }
        }
    }
};

// Adds the two sums that add_scores describes to scores [N,2]. The mask [H,W] may be null.
// strength(walk, ray, slot) is opacity·falloff in the ray's pixel.
template <typename Shapes, typename Strength>
INLINE void add_scores(const Frame& frame, const TileLists& lists, const Canvas& canvas, const float* image,
                       float* scores, const bool* mask, Strength strength) {
    constexpr int SIZE = 16;
    __shared__ Batch<Shapes> batches[WARPS];
    // Lanes write this by pixel and read it by Gaussian, each half-warp summing half of the region.
    __shared__ float2 all_shares[WARPS][SIZE][33];
    auto& shares = all_shares[threadIdx.x / 32];
    Walk<Shapes> walk(batches, lists, canvas);
    Vec3 behind[RAYS];
#pragma unroll
    for (int k = 0; k < RAYS; ++k) {
        Ray& ray = walk.rays[k];
        if (mask && ray.inside && !mask[ray.pixel]) ray.passing = 0.f;
        behind[k] = walk.read(image, ray);
    }
    const int own = walk.lane % SIZE, half = walk.lane / SIZE;
    const auto both_halves = [](float value) { return value + __shfl_xor_sync(ALL_LANES, value, SIZE); };

    walk.template for_each_group<SIZE>(frame, lists, [&](int first) {
#pragma unroll
        for (int i = 0; i < SIZE; ++i) {
            float2 share = make_float2(0.f, 0.f);
#pragma unroll
            for (int k = 0; k < RAYS; ++k) {
                Ray& ray = walk.rays[k];
                const Contribution c = ray.blend(walk.batch.paint[first + i], strength(walk, ray, first + i));
                behind[k] = behind[k] - c.weight * c.colour;
                const Vec3 slope = c.transmittance * c.colour - __fdividef(1.f, 1.f - c.alpha) * behind[k];
                const float grey = slope.x + slope.y + slope.z, removal = c.alpha * c.alpha * dot(slope, slope);
                share.x += c.strength > 0.f ? grey * grey : 0.f, share.y += c.strength > 0.f ? removal : 0.f;
            }
            shares[i][walk.lane] = share;
        }
        __syncwarp();
        float sensitivity = 0.f, removal = 0.f;
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            const float2 value = shares[own][16 * half + i];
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

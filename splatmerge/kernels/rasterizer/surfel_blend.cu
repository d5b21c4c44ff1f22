// Alpha blending of surfels and their maps, its gradient, and scores. Twin: cpu_surfels.py.
//
// With LEVELS above 0, a Texture takes the colours' place. Without GENERAL, which a texture needs, the
// style's centre_depth and sharpening are taken to be off.
#include "hashgrid/nest.cuh"
#include "rasterizer/walk.cuh"

constexpr int CHANNELS = LEVELS ? LEVELS * LEVEL_WIDTH : 3;
constexpr int LINE = PATCH_WIDTH;  // surfels blended at once: a lane then sums one line of the patch for one
constexpr int UNROLLED = LEVELS ? 1 : LINE;
static_assert(RAYS == 1, "a region is one patch");

struct Texture {
    const GridRow* grid;
    const float* features;  // [N,stored], of which the first `open` columns count
    GridRow* grad_grid;
    float* grad_features;
    int stored, open;
    NestLookup lookup;
};

// Maps.sums at one pixel, or their gradient.
struct MapSums {
    float alpha, depth;
    Vec3 normal;
    float median, nearness, squared_nearness;
};

// Where a pixel's ray meets a surfel.
struct Hit {
    float strength;  // opacity·falloff
    float softness;  // the share of a change in the Gaussian's logarithm that sharpening lets through
    float ratio;     // 1/q
    float depth;
    bool on_plane, at_centre;  // which prevails, and whether the depth is the centre's
    Vec3 normal;
};

// The three linear forms of discs.py, as coefficients of 1, x and y within the patch. Each has a fourth value.
struct Planes {
    float4 us[32], vs[32];  // then the x and the y of the filter's centre
    float4 qs[32];          // then the depth
    float4 normals[32];     // then the opacity

    // Spelled out, so that the compiler cannot fuse these differently in different kernels.
    static INLINE float at(float4 form, float x, float y) { return __fmaf_rn(form.y, x, __fmaf_rn(form.z, y, form.x)); }
    static INLINE float squared(float x, float y) { return __fmaf_rn(x, x, __fmul_rn(y, y)); }

    INLINE Place load(const Frame& frame, int lane, int row, float origin_x, float origin_y) {
        Disc d = {};
        if (row >= 0) d = frame.discs[row];
        const Place place = {d.centre.x - origin_x, d.centre.y - origin_y, d.opacity};
        const auto moved = [&](float constant, float2 slope, float fourth) {
            const float here = at(make_float4(constant, slope.x, slope.y, 0.f), -place.x, -place.y);
            return make_float4(here, slope.x, slope.y, fourth);
        };
        us[lane] = moved(0.f, d.along_u, d.filter_centre.x - origin_x);
        vs[lane] = moved(0.f, d.along_v, d.filter_centre.y - origin_y);
        qs[lane] = moved(1.f, d.tilt, d.depth);
        normals[lane] = make_float4(d.normal.x, d.normal.y, d.normal.z, d.opacity);
        return place;
    }

    INLINE Hit hit(const View& view, int slot, float x, float y) const {
        const float4 u = us[slot], v = vs[slot], q = qs[slot], normal = normals[slot];
        float ratio = __fdividef(1.f, at(q, x, y));
        const float plane = squared(__fmul_rn(at(u, x, y), ratio), __fmul_rn(at(v, x, y), ratio));
        const float blur = __fmul_rn(FILTER_SHARPNESS, squared(x - u.w, y - v.w));
        const bool on_plane = plane <= blur, at_centre = GENERAL && view.centre_depth && !on_plane;
        ratio = at_centre ? 1.f : ratio;
        const float depth = __fmul_rn(q.w, ratio);
        const bool ahead = depth >= view.near && ratio < MAX_DEPTH_RATIO;
        float falloff = exp2f(__fmul_rn(-0.5f * LOG2_E, fminf(plane, blur)));
        const float softness = GENERAL ? __fdividef(1.f, __fmaf_rn(view.sharpening, falloff, 1.f)) : 1.f;
        if (GENERAL) falloff = __fmul_rn(__fmul_rn(falloff, softness), 1.f + view.sharpening);
        return {ahead ? __fmul_rn(normal.w, falloff) : 0.f, softness, ahead ? ratio : 0.f, ahead ? depth : 1.f,
                on_plane, at_centre, {normal.x, normal.y, normal.z}};
    }
};

// Where the texture is read for the surfel in `slot`, as an offset from the camera. The whole warp calls this.
INLINE Vec3 texture_offset(const Walk<Planes>& walk, const View& view, int slot, const Hit& hit) {
    const float centre_x = __shfl_sync(ALL_LANES, walk.place.x, slot), centre_y = __shfl_sync(ALL_LANES, walk.place.y, slot);
    const float x = walk.origin_x + (hit.on_plane ? walk.x : centre_x), y = walk.origin_y + (hit.on_plane ? walk.rays[0].y : centre_y);
    const float depth = hit.on_plane ? hit.depth : walk.batch.shapes.qs[slot].w;
    return depth * view.to_world({(x + 0.5f - view.cx) / view.fx, (y + 0.5f - view.cy) / view.fy, 1.f});
}

// `medians` [H,W] receives how far into the walk each pixel met the surfel that gives its median depth.
extern "C" __global__ void __launch_bounds__(BLEND_THREADS) blend_forward(
    Frame frame, TileLists lists, Canvas canvas, View view, const __grid_constant__ Texture texture, float* image,
    float* maps, int* medians) {
    __shared__ Batch<Planes> batches[WARPS];
    Walk<Planes> walk(batches, lists, canvas);
    Ray& ray = walk.rays[0];
    float values[CHANNELS] = {};
    MapSums sums = {};
    int walked = 0, median = -1;
    const auto add_colour = [&](float weight, Vec3 colour) {
        if constexpr (!LEVELS) values[0] += weight * colour.x, values[1] += weight * colour.y, values[2] += weight * colour.z;
    };
    walk.for_each_group<LINE>(frame, lists, [&](int first) {
#pragma unroll UNROLLED
        for (int i = 0; i < LINE; ++i, ++walked) {
            const Hit hit = walk.batch.shapes.hit(view, first + i, walk.x, ray.y);
            const Contribution c = ray.blend(walk.batch.paint[first + i], hit.strength);
            const float nearness = __fdividef(view.near, hit.depth), weighted = c.weight * nearness;
            sums.alpha += c.weight, sums.depth += c.weight * hit.depth, sums.normal = sums.normal + c.weight * hit.normal;
            sums.nearness += weighted, sums.squared_nearness += weighted * nearness;
            if (c.weight > 0.f && c.transmittance > 0.5f) sums.median = hit.depth, median = walked;
            add_colour(c.weight, c.colour);
            if constexpr (LEVELS > 0) {
                const long long row = __shfl_sync(ALL_LANES, walk.row, first + i);
                const Vec3 offset = texture_offset(walk, view, first + i, hit);
                if (c.weight == 0.f) continue;
                GridPoint(texture.lookup, view.centre + offset).blend(texture.grid, c.weight, values);
#pragma unroll
                for (int k = 0; k < CHANNELS; ++k)
                    if (k < texture.open) values[k] += c.weight * texture.features[row * texture.stored + k];
            }
        }
    });
    if (!ray.inside) return;
    add_colour(ray.transmittance, canvas.background);
#pragma unroll
    for (int k = 0; k < CHANNELS; ++k) image[k * walk.plane + ray.pixel] = values[k];
    const float planes[] = {sums.alpha,    sums.depth,  sums.normal.x, sums.normal.y,
                            sums.normal.z, sums.median, sums.nearness, sums.squared_nearness};
#pragma unroll
    for (int k = 0; k < 8; ++k) maps[k * walk.plane + ray.pixel] = planes[k];
    medians[ray.pixel] = median;
}

// What a warp's lanes hand each other in the backward pass: written by pixel, and read by surfel.
struct Exchange {
    // h, the weight, z·∂L/∂z and 1/q. Where the filter prevails: h, −weight, ∂L/∂z, and 1/q or for the centre 0.
    float4 shares[LINE][33];
    float4 extras[GENERAL ? LINE : 1][33];  // the mean's direct gradient, and h before sharpening
    float4 normal_grads[32], colour_grads[32];
    float texture_grads[LEVELS ? 32 : 1][CHANNELS | 1];
};

INLINE float all_lines(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, LINE);
    return value + __shfl_xor_sync(ALL_LANES, value, 2 * LINE);
}

INLINE Vec3 all_lines(Vec3 v) { return {all_lines(v.x), all_lines(v.y), all_lines(v.z)}; }

// Sums the shares of the LINE surfels from `first` on over the patch, and adds them to their rows.
INLINE void gather(const Walk<Planes>& walk, const Exchange& exchange, int first, const Texture& texture,
                   SurfelMoments* moments, float* masses) {
    const int own = walk.lane % LINE, line = walk.lane / LINE;
    const long long row = __shfl_sync(ALL_LANES, walk.row, first + own);
    const float4 form_u = walk.batch.shapes.us[first + own], form_v = walk.batch.shapes.vs[first + own];
    const float gate = walk.batch.paint[first + own].w, y = walk.rays[0].y;
    SurfelMoments s = {};
    float mass = 0.f, blurred = 0.f;
#pragma unroll
    for (int column = 0; column < PATCH_WIDTH; ++column) {
        const int pixel = line * PATCH_WIDTH + column;
        const float4 share = exchange.shares[own][pixel], normal = exchange.normal_grads[pixel];
        const float4 extra = GENERAL ? exchange.extras[own][pixel] : make_float4(0.f, 0.f, 0.f, share.x);
        const float x = column - 0.5f * (PATCH_WIDTH - 1), weight = fabsf(share.y);
        const float u = Planes::at(form_u, x, y) * share.w, v = Planes::at(form_v, x, y) * share.w;
        const bool filtered = __float_as_int(share.y) < 0;
        const float h = gate * share.x, on_plane = filtered ? 0.f : h;
        const float hu = on_plane * u, hv = on_plane * v, t = filtered ? 0.f : share.z - hu * u - hv * v;
        s.depth = s.depth + (filtered ? share.z : 0.f) * Vec3{u, v, 1.f};
        s.uu += hu * u, s.uv += hu * v, s.vv += hv * v, s.u += hu, s.v += hv;
        s.tu += t * u, s.tv += t * v, s.t += t;
        blurred += h - on_plane, s.x += (h - on_plane) * x;
        s.normal = s.normal + weight * Vec3{normal.x, normal.y, normal.z};
        mass += extra.w;
        if (LEVELS) s.mean = s.mean + Vec3{extra.x, extra.y, extra.z};
        if (!LEVELS) {
            const float4 colour = exchange.colour_grads[pixel];
            s.r += weight * colour.x, s.g += weight * colour.y, s.b += weight * colour.z;
        }
    }
    s.x -= blurred * form_u.w, s.y = blurred * (y - form_v.w);

    // In two rounds, each line sends the sums that another will write, and is left with four of its own.
    float sums[16] = {s.uu, s.uv, s.vv,       s.u,        s.v,        s.tu, s.tv, s.t,
                      s.x,  s.y,  s.normal.x, s.normal.y, s.normal.z, s.r,  s.g,  s.b};
#pragma unroll
    for (int kept = 8; kept >= 4; kept /= 2) {
        const bool upper = walk.lane & 2 * kept;
#pragma unroll
        for (int i = 0; i < kept; ++i) {
            const float low = sums[i], high = sums[kept + i];
            sums[i] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, 2 * kept);
        }
    }
    mass = all_lines(mass);
    const Vec3 depth = all_lines(s.depth), mean = LEVELS ? all_lines(s.mean) : s.mean;
    if (row < 0) return;
    bool touched = false;
    const auto add = [&](float* address, float a, float b, float c, float d) {
        if (a != 0.f || b != 0.f || c != 0.f || d != 0.f) add_four(address, a, b, c, d), touched = true;
    };
    add(&moments[row].uu + 4 * line, sums[0], sums[1], sums[2], sums[3]);
    if (line == 0) add(&moments[row].depth.x, depth.x, depth.y, depth.z, 0.f);
    if (LEVELS && line == 0) add(&moments[row].mean.x, mean.x, mean.y, mean.z, 0.f);
    if (mass == 0.f ? touched : line == 0) atomicAdd(masses + row, mass == 0.f ? TOUCHED : mass);
    for (int k = line; LEVELS && k < texture.open; k += PATCH_HEIGHT) {
        float sum = 0.f;
#pragma unroll 8
        for (int pixel = 0; pixel < 32; ++pixel) sum += fabsf(exchange.shares[own][pixel].y) * exchange.texture_grads[pixel][k];
        if (sum != 0.f) atomicAdd(texture.grad_features + row * texture.stored + k, sum);
    }
}

// `maps` and `grad_maps` may be null.
extern "C" __global__ void __launch_bounds__(BLEND_THREADS) blend_backward(
    Frame frame, TileLists lists, Canvas canvas, View view, const __grid_constant__ Texture texture,
    const float* image, const float* grad_image, const float* maps, const float* grad_maps, const int* medians,
    SurfelMoments* moments, float* masses) {
    __shared__ Batch<Planes> batches[WARPS];
    __shared__ Exchange exchanges[WARPS];
    Walk<Planes> walk(batches, lists, canvas);
    Ray& ray = walk.rays[0];
    Exchange& exchange = exchanges[threadIdx.x / 32];
    float behind = 0.f;  // what is not yet accounted for of the image and the maps, times its gradient
    const auto read = [&](const float* values, const float* grads, int k, bool blended = true) {
        if (!ray.inside || !grads) return 0.f;
        const float grad = grads[k * walk.plane + ray.pixel];
        if (blended) behind += grad * values[k * walk.plane + ray.pixel];
        return grad;
    };
    const auto map = [&](int k) { return read(maps, grad_maps, k, k != 5); };
    const MapSums grad = {map(0), map(1), {map(2), map(3), map(4)}, map(5), map(6), map(7)};
    float* texture_grads = exchange.texture_grads[LEVELS ? walk.lane : 0];
    Vec3 grad_colour = {};
    if (LEVELS) for (int k = 0; k < CHANNELS; ++k) texture_grads[k] = read(image, grad_image, k);
    else grad_colour = {read(image, grad_image, 0), read(image, grad_image, 1), read(image, grad_image, 2)};
    exchange.colour_grads[walk.lane] = make_float4(grad_colour.x, grad_colour.y, grad_colour.z, 0.f);
    exchange.normal_grads[walk.lane] = make_float4(grad.normal.x, grad.normal.y, grad.normal.z, 0.f);
    int to_median = ray.inside ? medians[ray.pixel] : -1;

    walk.for_each_group<LINE>(frame, lists, [&](int first) {
#pragma unroll UNROLLED
        for (int i = 0; i < LINE; ++i, --to_median) {
            const Hit hit = walk.batch.shapes.hit(view, first + i, walk.x, ray.y);
            const Contribution c = ray.blend(walk.batch.paint[first + i], hit.strength);
            const float inverse_depth = __fdividef(1.f, hit.depth), nearness = view.near * inverse_depth;
            const float square_share = grad.squared_nearness * nearness;
            const float by_depth = grad.depth * hit.depth, by_nearness = (grad.nearness + square_share) * nearness;
            float shown = dot(c.colour, grad_colour) + dot(hit.normal, grad.normal) + grad.alpha + by_depth + by_nearness;
            float grad_log_depth = c.weight * (by_depth - by_nearness - square_share * nearness);
            if (to_median == 0) grad_log_depth += grad.median * hit.depth;
            Vec3 grad_mean = {};
            if constexpr (LEVELS > 0) {
                const long long row = __shfl_sync(ALL_LANES, walk.row, first + i);
                const Vec3 offset = texture_offset(walk, view, first + i, hit);
                if (c.strength > 0.f) {
                    Vec3 slope;
                    shown += GridPoint(texture.lookup, view.centre + offset)
                                 .backward(texture.grid, c.weight, texture_grads, texture.grad_grid, slope);
                    for (int k = 0; k < texture.open; ++k) shown += texture_grads[k] * texture.features[row * texture.stored + k];
                    if (hit.on_plane) grad_log_depth += c.weight * dot(slope, offset);
                    else grad_mean = c.weight * slope;
                }
            }
            behind -= c.weight * shown;
            const float h = c.strength * (c.transmittance * shown - __fdividef(behind, 1.f - c.alpha));
            exchange.shares[i][walk.lane] = make_float4(
                h * hit.softness, hit.on_plane ? c.weight : -c.weight,
                hit.on_plane ? grad_log_depth : grad_log_depth * inverse_depth, hit.at_centre ? 0.f : hit.ratio);
            if (GENERAL) exchange.extras[i][walk.lane] = make_float4(grad_mean.x, grad_mean.y, grad_mean.z, h);
        }
        __syncwarp();
        gather(walk, exchange, first, texture, moments, masses);
        __syncwarp();
    });
}

extern "C" __global__ void __launch_bounds__(BLEND_THREADS) blend_scores(
    Frame frame, TileLists lists, Canvas canvas, View view, const float* image, float* scores, const bool* mask) {
    const auto strength = [&](const Walk<Planes>& walk, const Ray& ray, int slot) {
        return walk.batch.shapes.hit(view, slot, walk.x, ray.y).strength;
    };
    if constexpr (!LEVELS) add_scores<Planes>(frame, lists, canvas, image, scores, mask, strength);
}

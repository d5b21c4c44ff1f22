// The two ends of a training step, on stored values: projection, and its gradient fused with Adam.
// No dense gradient exists, and rows that the view did not touch cost four bytes, unless there is a regulariser.
#include "adam/adam.cuh"
#include "fused_step/merged.cuh"
#include "rasterizer/colour.cuh"
#include "rasterizer/primitive.cuh"

struct Values { float *means, *log_scales, *quats, *opacity_logits, *sh; };

// A run of the frame's rows: the model's, or a round's merged Gaussians.
struct Rows {
    Values value, first, second;
    int* last_step;
    // Merged Gaussians only:
    const PairTerms* terms;
    const float* sh_gaps;
    float4* weights;  // logit, Adam's two moments, starting logit
    const float* grad_weights;  // through the features of a colour field, if it has any
    int count, frame_offset, sh_stored, padding;
};

struct Rates { float means, log_scales, quats, opacity_logits, sh_dc, sh_rest, merge_weights, means_by_size, features, field; };

struct Update {
    Rates rates;
    int step, catch_up;
    float beta2;
#if DEPTHS  // a variant, as update_merged has no register to spare
    const float* grad_depths;  // by the depth of each of the frame's centres
#endif
#if REGULARISED
    Values regulariser;  // its gradients for all the frame's rows; null for the values that it has none for
#endif
};

INLINE Values regulariser_of(const Update& update) {
#if REGULARISED
    return update.regulariser;
#else
    return {};
#endif
}

template <bool MERGED>
struct Gaussian {
    Vec3 stored_mean, log_scales, mean;
    float4 quat;
    float opacity_logit, opacity;
    Axes axes;
    Merged merged;

    INLINE Gaussian(const Rows& rows, int row) {
        mean = stored_mean = load3(rows.value.means, row);
        log_scales = load3(rows.value.log_scales, row);
        quat = reinterpret_cast<const float4*>(rows.value.quats)[row];
        opacity_logit = rows.value.opacity_logits[row];
        axes.set(quat, {expf(log_scales.x), expf(log_scales.y), expf(log_scales.z)});
        if (MERGED) {
            merged.set(rows.terms[row], rows.weights[row].x, opacity_logit);
            mean = mean + merged.change * merged.terms.offset;
        }
        opacity = MERGED ? merged.opacity : sigmoid(opacity_logit);
    }

    INLINE Projected<MERGED> project(const View& view) const { return {view, mean, axes, merged.core}; }

    // The constant coefficients of its harmonics.
    INLINE Vec3 base(const Rows& rows, int row) const {
        const long long first = (long long)row * rows.sh_stored;
        const Vec3 own = load3(rows.value.sh, first);
        return MERGED ? own + merged.change * load3(rows.sh_gaps, first) : own;
    }
};

template <bool MERGED>
INLINE void project_any(const Frame& frame, const View& view, const Rows& rows, const float* gates, const Status* status) {
    const int row = blockIdx.x * THREADS + threadIdx.x;
    if (row >= rows.count || status->halted) return;
    const Gaussian<MERGED> g(rows, row);
    emit(frame, view, rows.frame_offset + row, g.project(view), g.opacity, gates, [&] {
        const Shading shading(g.mean - view.centre, rows.sh_stored, view.sh_active);
        const Vec3 sum = shading.sum(rows.value.sh, row);
        return shown_colour(view, MERGED ? sum + g.merged.change * shading.sum(rows.sh_gaps, row) : sum,
                            [&] { return g.base(rows, row); });
    });
}

extern "C" __global__ void __launch_bounds__(THREADS) project_rows(
    Frame frame, View view, Rows rows, const float* gates, const Status* status) {
    project_any<false>(frame, view, rows, gates, status);
}

extern "C" __global__ void __launch_bounds__(THREADS) project_merged(
    Frame frame, View view, Rows rows, const float* gates, const Status* status) {
    project_any<true>(frame, view, rows, gates, status);
}

// What is needed to update a row's harmonics, whose gradient is basis ⊗ colour.
struct ColourJob {
    float basis[MAX_BASIS];
    float colour[3];
    Adam adam;
    int row, clamped;  // 25 words in all: odd, so that lanes write to different banks

    INLINE float gradient(int element) const {
        return VIEWER && element < 3 && (clamped >> element & 1) ? 0.f : basis[element / 3] * colour[element % 3];
    }
};

// Eleven values and their moments, loaded together so that the loads overlap.
struct Geometry {
    Vec3 means, log_scales;
    float4 quat;
    float opacity_logit;

    static INLINE Geometry load(const Values& from, int row) {
        return {load3(from.means, row), load3(from.log_scales, row), reinterpret_cast<const float4*>(from.quats)[row],
                from.opacity_logits[row]};
    }

    INLINE void store(const Values& to, int row) const {
        store3(to.means, row, means), store3(to.log_scales, row, log_scales);
        reinterpret_cast<float4*>(to.quats)[row] = quat;
        to.opacity_logits[row] = opacity_logit;
    }

    INLINE float squared_norm() const {
        return dot(means, means) + dot(log_scales, log_scales) + quat.x * quat.x + quat.y * quat.y + quat.z * quat.z +
               quat.w * quat.w + opacity_logit * opacity_logit;
    }
};

INLINE void update3(const Adam& adam, Vec3& value, Vec3& first, Vec3& second, Vec3 grad, float rate) {
    adam.update(value.x, first.x, second.x, grad.x, rate);
    adam.update(value.y, first.y, second.y, grad.y, rate);
    adam.update(value.z, first.z, second.z, grad.z, rate);
}

INLINE void update4(const Adam& adam, float4& value, float4& first, float4& second, float4 grad, float4 rate) {
    adam.update(value.x, first.x, second.x, grad.x, rate.x);
    adam.update(value.y, first.y, second.y, grad.y, rate.y);
    adam.update(value.z, first.z, second.z, grad.z, rate.z);
    adam.update(value.w, first.w, second.w, grad.w, rate.w);
}

// Adam for a position, along the Gaussian's own axes and in proportion to its width on each as drawn.
INLINE Vec3 move_along_axes(const Adam& adam, const Axes& axes, float pixel, float dilation, Vec3& first,
                            Vec3& second, Vec3 grad, const Rates& rates) {
    const Mat3 rotation = axes.rotation();
    Vec3 move = {0.f, 0.f, 0.f};
    update3(adam, move, first, second, transposed_times(rotation, grad), 1.f);
    const auto rate = [&](float scale) {
        return rates.means + rates.means_by_size * sqrtf(scale * scale + dilation * pixel * pixel);
    };
    return rotation * Vec3{move.x * rate(axes.scales.x), move.y * rate(axes.scales.y), move.z * rate(axes.scales.z)};
}

// Adds the regulariser's gradient to `grad`. Returns the squared norm of its gradient for the row's harmonics.
INLINE float add_regulariser(const Values& own, const Rows& rows, int row, Geometry& grad) {
    const long long slot = rows.frame_offset + row;
    if (own.means) grad.means = grad.means + load3(own.means, slot);
    if (own.log_scales) grad.log_scales = grad.log_scales + load3(own.log_scales, slot);
    if (own.quats) {  // torch may have left it unaligned
        const float* quat = own.quats + 4 * slot;
        grad.quat.x += quat[0], grad.quat.y += quat[1], grad.quat.z += quat[2], grad.quat.w += quat[3];
    }
    if (own.opacity_logits) grad.opacity_logit += own.opacity_logits[slot];
    float sum = 0.f;
    for (int e = 0; own.sh && e < 3 * rows.sh_stored; ++e) {
        const float value = own.sh[slot * 3 * rows.sh_stored + e];
        sum += value * value;
    }
    return sum;
}

// Adam for a row's geometry. With `colours` also for its weight; what it returns is then due to its harmonics.
// Under a regulariser the geometry moves in every step, so only the others have steps to catch up on.
template <bool MERGED, bool OF_PAIR>
INLINE Adam take_step(const View& view, const Rows& rows, const Update& update, int row, int last_step,
                      const Gaussian<OF_PAIR>& g, Geometry& first, Geometry& second, const Geometry& grad,
                      float grad_weight, bool colours) {
    const Adam late = Adam::after(update.catch_up ? max(update.step - last_step, 1) : 1, update.beta2);
    const Adam adam = REGULARISED ? Adam::after(1, update.beta2) : late;
    const Rates& rates = update.rates;
    Geometry value = {g.stored_mean, g.log_scales, g.quat, g.opacity_logit};
    if (rates.means_by_size > 0.f) {
        const Vec3 offset = g.stored_mean - view.centre;
        const float pixel = sqrtf(dot(offset, offset)) / view.fx;
        value.means = value.means + move_along_axes(adam, g.axes, pixel, view.dilation,
                                                    first.means, second.means, grad.means, rates);
    } else {
        update3(adam, value.means, first.means, second.means, grad.means, rates.means);
    }
    update3(adam, value.log_scales, first.log_scales, second.log_scales, grad.log_scales, rates.log_scales);
    update4(adam, value.quat, first.quat, second.quat, grad.quat,
            make_float4(rates.quats, rates.quats, rates.quats, rates.quats));
    adam.update(value.opacity_logit, first.opacity_logit, second.opacity_logit, grad.opacity_logit, rates.opacity_logits);
    if (MERGED && colours) {
        float4 weight = rows.weights[row];
        late.update(weight.x, weight.y, weight.z, grad_weight, rates.merge_weights);
        weight.x = clamp(weight.x, MIN_WEIGHT_LOGIT, MAX_WEIGHT_LOGIT);
        rows.weights[row] = weight;
    }
    value.store(rows.value, row), first.store(rows.first, row), second.store(rows.second, row);
    if (colours) rows.last_step[row] = update.step;
    return late;
}

// As `update_geometry`, for a row that has only the regulariser's gradient. It fills `job` only with `colours`.
template <bool MERGED>
INLINE bool update_unseen(const View& view, const Rows& rows, const Update& update, int row, bool colours, ColourJob& job) {
    const Gaussian<false> g(rows, row);
    Geometry first = Geometry::load(rows.first, row), second = Geometry::load(rows.second, row), grad = {};
    const float of_harmonics = add_regulariser(regulariser_of(update), rows, row, grad);
    if (!isfinite(grad.squared_norm() + of_harmonics)) return false;
    const int last_step = colours ? rows.last_step[row] : 0;
    const Adam adam = take_step<MERGED>(view, rows, update, row, last_step, g, first, second, grad, 0.f, colours);
    if (colours) job = {{}, {}, adam, row, 0};
    return true;
}

// Updates all but the harmonics of one row and fills `job`. False if a gradient was not finite.
template <bool MERGED>
INLINE bool update_geometry(const View& view, const Rows& rows, const Update& update, int row, const Sums& sums,
                            float mass, float4 paint, float2* stats, ColourJob& job) {
    const Gaussian<MERGED> g(rows, row);
    const int last_step = rows.last_step[row];
    const Vec3 grad_colour = shown_colour_backward(view, paint, {sums.r, sums.g, sums.b});
    const Shading shading(g.mean - view.centre, rows.sh_stored, view.sh_active);
    float grad_basis[MAX_BASIS] = {};
    shading.backward(rows.value.sh, row, 1.f, grad_colour, grad_basis);
    float grad_weight = MERGED ? shading.backward(rows.sh_gaps, row, g.merged.change, grad_colour, grad_basis) : 0.f;
    const int clamped = clamped_channels(view, [&] { return g.base(rows, row); });
    if (VIEWER) job.clamped = clamped;
    if (MERGED && clamped)
        grad_weight -= SH_0 * dot(only(clamped, grad_colour), load3(rows.sh_gaps, (long long)row * rows.sh_stored));
    if (MERGED && rows.grad_weights) grad_weight += rows.grad_weights[row];
    const Vec3 through_colour = sh_offset_gradient(shading.direction, shading.inverse_distance, grad_basis);
#pragma unroll
    for (int k = 0; k < MAX_BASIS; ++k) job.basis[k] = shading.basis[k];
    job.colour[0] = grad_colour.x, job.colour[1] = grad_colour.y, job.colour[2] = grad_colour.z;

    Geometry first = Geometry::load(rows.first, row), second = Geometry::load(rows.second, row), grad;
    const ProjectionGradient p = g.project(view).backward(view, g.axes.matrix, sums, mass, paint.w);
    const Mat3& axes = g.axes.matrix;
    grad.means = p.mean + through_colour;
#if DEPTHS
    grad.means = grad.means + update.grad_depths[rows.frame_offset + row] * view.forward;
#endif
    grad.log_scales = {dot(axes.c0, p.axes.c0), dot(axes.c1, p.axes.c1), dot(axes.c2, p.axes.c2)};
    grad.quat = g.axes.quat_gradient(p.axes);
    grad.opacity_logit = p.log_opacity * sigmoid(-g.opacity_logit);
    if (MERGED)
        g.merged.backward(grad.means, p.core, p.log_opacity, g.opacity_logit, grad_weight, grad.opacity_logit);
    if (REGULARISED && !isfinite(add_regulariser(regulariser_of(update), rows, row, grad))) return false;
    // Squares, because Adam's second moment must stay finite too.
    if (!isfinite(grad.squared_norm() + dot(grad_colour, grad_colour) + grad_weight * grad_weight)) return false;

    const Adam adam = take_step<MERGED>(view, rows, update, row, last_step, g, first, second, grad, grad_weight, true);
    if (stats) {
        const float x = 0.5f * view.width * p.centre.x, y = 0.5f * view.height * p.centre.y;
        stats[row].x += sqrtf(x * x + y * y);
    }
    job.adam = adam, job.row = row;
    return true;
}

// The whole block shares the harmonics of its rows, so that every access is coalesced.
// `added` is the regulariser's gradient for all the frame's harmonics, or null.
INLINE void update_harmonics(const Rows& rows, const Rates& rates, int active, const ColourJob* jobs, int n_jobs,
                             const float* added) {
    const auto gradient = [&](const ColourJob& job, int element) {
        if (!added) return job.gradient(element);
        return job.gradient(element) + added[(long long)(rows.frame_offset + job.row) * 3 * rows.sh_stored + element];
    };
    if (added) active = rows.sh_stored;
    if (rows.sh_stored != MAX_BASIS) {
        for (int item = threadIdx.x; item < n_jobs * 3 * active; item += THREADS) {
            const ColourJob& job = jobs[item / (3 * active)];
            if (job.row < 0) continue;
            const int e = item % (3 * active);
            const long long at = (long long)job.row * 3 * rows.sh_stored + e;
            job.adam.update(rows.value.sh[at], rows.first.sh[at], rows.second.sh[at],
                            gradient(job, e), e < 3 ? rates.sh_dc : rates.sh_rest);
        }
        return;
    }
    constexpr int QUADS = 3 * MAX_BASIS / 4, IN_FLIGHT = 3;
    float4 *values = reinterpret_cast<float4*>(rows.value.sh), *firsts = reinterpret_cast<float4*>(rows.first.sh),
           *seconds = reinterpret_cast<float4*>(rows.second.sh);
    for (int base = threadIdx.x; base < n_jobs * QUADS; base += IN_FLIGHT * THREADS) {
        float4 value[IN_FLIGHT], first[IN_FLIGHT], second[IN_FLIGHT];
        long long at[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            const int item = base + i * THREADS, quad = item % QUADS;
            const int row = item < n_jobs * QUADS && 4 * quad < 3 * active ? jobs[item / QUADS].row : -1;
            at[i] = row < 0 ? -1 : (long long)row * QUADS + quad;
            if (at[i] >= 0) value[i] = values[at[i]], first[i] = firsts[at[i]], second[i] = seconds[at[i]];
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            if (at[i] < 0) continue;
            const int item = base + i * THREADS, e = item % QUADS * 4;
            const ColourJob& job = jobs[item / QUADS];
            const auto grad = [&](int element) { return gradient(job, element); };
            const float rate = e == 0 ? rates.sh_dc : rates.sh_rest;
            update4(job.adam, value[i], first[i], second[i], make_float4(grad(e), grad(e + 1), grad(e + 2), grad(e + 3)),
                    make_float4(rate, rate, rate, rates.sh_rest));
            values[at[i]] = value[i], firsts[at[i]] = first[i], seconds[at[i]] = second[i];
        }
    }
}

// A block packs the touched rows among its ROWS_PER_BLOCK into full warps, updates them, and zeroes their
// sums for the next step. `stats` [N,2], if given, gathers screen gradient norms and view counts.
template <bool MERGED>
INLINE void update_any(const Frame& frame, const View& view, const Rows& rows, const Update& update, Sums* moments,
                       float* masses, const float* loss, float2* stats) {
    __shared__ int touched[ROWS_PER_BLOCK], n_touched;
    __shared__ ColourJob jobs[THREADS];
    if (frame.status->halted) return;
    const bool usable = isfinite(*loss);
    const float* added_sh = regulariser_of(update).sh;  // with it, every row counts as touched
    if (threadIdx.x == 0) n_touched = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROWS_PER_BLOCK / THREADS; ++i) {
        const int row = blockIdx.x * ROWS_PER_BLOCK + i * THREADS + threadIdx.x, lane = threadIdx.x % 32;
        const bool hit = row < rows.count && (added_sh || masses[rows.frame_offset + row] != 0.f);
        if (REGULARISED && usable && row < rows.count && !hit &&
            !update_unseen<MERGED>(view, rows, update, row, false, jobs[threadIdx.x]))
            atomicAdd(&frame.status->rejected_rows, 1);
        if (stats && usable && row < rows.count && frame.radii[rows.frame_offset + row] > 0) stats[row].y += 1.f;
        const unsigned hits = __ballot_sync(ALL_LANES, hit);
        const int first = __shfl_sync(ALL_LANES, lane == 0 && hits ? atomicAdd(&n_touched, __popc(hits)) : 0, 0);
        if (hit) touched[first + __popc(hits & ((1u << lane) - 1))] = row;
    }
    __syncthreads();

    for (int done = 0; done < n_touched; done += THREADS) {
        if (done + threadIdx.x < n_touched) {
            const int row = touched[done + threadIdx.x], slot = rows.frame_offset + row;
            const Sums sums = moments[slot];
            const float mass = masses[slot];
            const float4 paint = REGULARISED && mass == 0.f ? float4{} : frame.paints[slot];  // it was not drawn
            ColourJob& job = jobs[threadIdx.x];
            job.row = -1;
            const bool seen = paint.w != 0.f;
            if (usable && seen && !update_geometry<MERGED>(view, rows, update, row, sums, mass, paint, stats, job))
                atomicAdd(&frame.status->rejected_rows, 1);
            if (REGULARISED && usable && !seen && !update_unseen<MERGED>(view, rows, update, row, added_sh, job))
                atomicAdd(&frame.status->rejected_rows, 1);
            moments[slot] = {}, masses[slot] = 0.f;
        }
        __syncthreads();
        update_harmonics(rows, update.rates, view.sh_active, jobs, min(n_touched - done, THREADS), added_sh);
        __syncthreads();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) update_rows(
    Frame frame, View view, Rows rows, Update update, Sums* moments, float* masses, const float* loss, float2* stats) {
    update_any<false>(frame, view, rows, update, moments, masses, loss, stats);
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) update_merged(
    Frame frame, View view, Rows rows, Update update, Sums* moments, float* masses, const float* loss, float2* stats) {
    update_any<true>(frame, view, rows, update, moments, masses, loss, stats);
}

// Projection of activated Gaussians or surfels, with dense gradients for autograd.
#include "rasterizer/colour.cuh"
#include "rasterizer/primitive.cuh"

// The fields of Splats, or their gradients; absent ones are null.
struct Splats {
    float *means, *opacities, *scales, *quats, *covariances, *sh, *colours, *gates, *screen_probe;
};

struct Shape {
    Axes axes;
    Sym3 core;

    INLINE Shape(const Splats& splats, int row) {
        if (splats.covariances) {
            axes.set(make_float4(1.f, 0.f, 0.f, 0.f), {1.f, 1.f, 1.f});
            core = reinterpret_cast<const Sym3*>(splats.covariances)[row];
        } else {
            axes.set(reinterpret_cast<const float4*>(splats.quats)[row], load3(splats.scales, row));
            core = {1.f, 0.f, 0.f, 1.f, 0.f, 1.f};
        }
    }
};

extern "C" __global__ void __launch_bounds__(128) project(
    Frame frame, View view, Splats splats, const float* means, int n, int sh_stored) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= n) return;
    const Vec3 mean = load3(means, row);
    const Shape shape(splats, row);
    const Projected<true> projection(view, mean, shape.axes, shape.core);
    emit(frame, view, row, projection, splats.opacities[row], splats.gates, [&] {
        if (splats.colours) return load3(splats.colours, row);
        const Vec3 sum = Shading(mean - view.centre, sh_stored, view.sh_active).sum(splats.sh, row);
        return shown_colour(view, sum, [&] { return load3(splats.sh, (long long)row * sh_stored); });
    });
}

// `grads` arrive zeroed.
extern "C" __global__ void __launch_bounds__(128) project_backward(
    Frame frame, View view, Splats splats, Splats grads, const Sums* moments, const float* masses, int n,
    int sh_stored) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= n || masses[row] == 0.f) return;
    const Sums sums = moments[row];
    const float4 paint = frame.paints[row];
    const Vec3 mean = load3(splats.means, row);
    const Shape shape(splats, row);
    ProjectionGradient grad = Projected<true>(view, mean, shape.axes, shape.core)
                                  .backward(view, shape.axes.matrix, sums, masses[row], paint.w);

    if (splats.colours) {
        store3(grads.colours, row, {sums.r, sums.g, sums.b});
    } else {
        const Vec3 grad_colour = shown_colour_backward(view, paint, {sums.r, sums.g, sums.b});
        const Shading shading(mean - view.centre, sh_stored, view.sh_active);
        float grad_basis[MAX_BASIS] = {};
        shading.backward(splats.sh, row, 1.f, grad_colour, grad_basis);
        grad.mean = grad.mean + sh_offset_gradient(shading.direction, shading.inverse_distance, grad_basis);
#pragma unroll
        for (int k = 0; k < MAX_BASIS; ++k)
            if (k < view.sh_active) store3(grads.sh, (long long)row * sh_stored + k, shading.basis[k] * grad_colour);
        if (const int clamped = clamped_channels(view, [&] { return load3(splats.sh, (long long)row * sh_stored); }))
            store3(grads.sh, (long long)row * sh_stored, SH_0 * only(~clamped, grad_colour));
    }
    if (splats.covariances) {
        const Sym3 g = grad.core;  // a packed off-diagonal value stands for two entries
        reinterpret_cast<Sym3*>(grads.covariances)[row] = {g.xx, 2.f * g.xy, 2.f * g.xz, g.yy, 2.f * g.yz, g.zz};
    } else {
        store3(grads.scales, row, shape.axes.scale_gradient(grad.axes));
        reinterpret_cast<float4*>(grads.quats)[row] = shape.axes.quat_gradient(grad.axes);
    }
    store3(grads.means, row, grad.mean);
    grads.opacities[row] = grad.log_opacity / splats.opacities[row];
    if (grads.gates) grads.gates[row] = masses[row];
    if (grads.screen_probe) reinterpret_cast<float2*>(grads.screen_probe)[row] = grad.centre;
}

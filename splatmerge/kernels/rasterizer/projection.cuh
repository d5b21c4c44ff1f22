// From a 3D Gaussian to its screen ellipse, and back for gradients. Twin: projection.py.
#pragma once
#include "rasterizer/bounds.cuh"

// A screen covariance as it is drawn: dilated, and shrunk if a viewer limits its size.
struct Footprint {
    float xx, xy, yy, det;

    INLINE float largest() const { return 0.5f * (xx + yy) + sqrtf(0.25f * (xx - yy) * (xx - yy) + xy * xy); }

    // With no variance above `most` along either of its axes.
    INLINE Footprint shrunk(float most) const {
        const float large = largest();
        if (!(large > most)) return *this;
        const float small = fminf(det / large, most), gain = (most - small) / (large - small);
        return {small + gain * (xx - small), gain * xy, small + gain * (yy - small), most * small};
    }

    // Turns the gradient of `shrunk` into this one's. The long axis can only turn; the short one is free.
    INLINE void shrunk_backward(float most, float& gxx, float& gxy, float& gyy) const {
        const float large = largest();
        if (!(large > most)) return;
        const float small = fminf(det / large, most), inverse = 1.f / (large - small), gain = (most - small) * inverse;
        const float pxx = (xx - small) * inverse, pxy = xy * inverse, pyy = (yy - small) * inverse;  // onto the long axis
        const float along = gxx * pxx + 2.f * gxy * pxy + gyy * pyy;
        const float across = (1.f - gain) * (gxx + gyy - along), both = gain * along + across;
        const bool free = small < most;
        gxx = free ? gain * gxx + across - both * pxx : 0.f;
        gxy = free ? gain * gxy - both * pxy : 0.f;
        gyy = free ? gain * gyy + across - both * pyy : 0.f;
    }
};

// The 3D covariance is axes·core·axesᵀ. Without HAS_CORE the core is the identity.
template <bool HAS_CORE>
struct Projection {
    Vec3 point;             // in the camera's frame
    float slope_x, slope_y;  // X/Z and Y/Z as the Jacobian sees them
    Vec3 t0, t1;            // rows of Jacobian·rotation
    Vec3 m0, m1;            // rows of that times axes
    Vec3 cored0, cored1;    // core·m0, core·m1
    float xx, xy, yy, det;  // the screen covariance before dilation
    float dilated_det;

    INLINE Projection(const View& view, Vec3 mean, const Axes& shape, const Sym3& core) {
        const Mat3& axes = shape.matrix;
        point = view.to_camera(mean) + view.shift;
        const float inverse_z = 1.f / point.z;
        slope_x = clamp_slope(point.x * inverse_z, view.width, view.fx, view.cx);
        slope_y = clamp_slope(point.y * inverse_z, view.height, view.fy, view.cy);
        t0 = (view.fx * inverse_z) * (view.right - slope_x * view.forward);
        t1 = (view.fy * inverse_z) * (view.down - slope_y * view.forward);
        m0 = transposed_times(axes, t0), m1 = transposed_times(axes, t1);
        cored0 = HAS_CORE ? core * m0 : m0, cored1 = HAS_CORE ? core * m1 : m1;
        xx = dot(m0, cored0), xy = dot(m0, cored1), yy = dot(m1, cored1);
        const Vec3 normal = cross(m0, m1);  // xx·yy − xy² would cancel for needles
        det = HAS_CORE ? fmaxf(dot(normal, adjugate(core) * normal), 0.f) : dot(normal, normal);
        dilated_det = det + view.dilation * (xx + yy + view.dilation);
    }

    static INLINE float clamp_slope(float slope, int size, float focal, float principal) {
        const float middle = 0.5f * size - principal, half = 0.5f * FOV_CLAMP * size;
        return clamp(slope, (middle - half) / focal, (middle + half) / focal);
    }

    INLINE Footprint dilated(const View& view) const { return {xx + view.dilation, xy, yy + view.dilation, dilated_det}; }
    INLINE Footprint drawn(const View& view) const {
        return VIEWER ? dilated(view).shrunk(view.rules.max_variance) : dilated(view);
    }

    INLINE Ellipse ellipse(const View& view, float opacity) const {
        if (view.antialiased) opacity *= sqrtf(fmaxf(MIN_COMPENSATION, det / dilated_det));
        const Rules& rules = view.rules;
        if (VIEWER) opacity /= 1.f - rules.drop;
        const float reach = VIEWER ? fminf(-2.f * logf(MIN_ALPHA / opacity + rules.drop), rules.cutoff)
                                   : 2.f * logf(opacity / MIN_ALPHA);
        const Footprint f = drawn(view);
        const float inverse = 1.f / f.det;
        return {view.fx * point.x / point.z + view.cx - 0.5f, view.fy * point.y / point.z + view.cy - 0.5f,
                f.yy * inverse, -f.xy * inverse, f.xx * inverse,
                opacity, VIEWER && rules.by_distance ? sqrtf(dot(point, point)) : point.z, reach + REACH_SLACK};
    }

    // Whether a viewer leaves it out, for being too small or too far outside the image.
    INLINE bool skipped(const View& view, const Ellipse& e) const {
        const float wide = 0.5f * view.width, high = 0.5f * view.height, margin = view.rules.margin;
        return Footprint{xx, xy, yy, det}.largest() < view.rules.min_variance ||
               fabsf(e.x + 0.5f - wide) > margin * wide || fabsf(e.y + 0.5f - high) > margin * high;
    }

    INLINE int bounds(const View& view, const Ellipse& e, TileRect& rect) const {
        if (!(point.z > view.near && dilated_det > 0.f && isfinite(e.x + e.y + e.opacity + e.depth + dilated_det)))
            return 0;
        if (VIEWER && skipped(view, e)) return 0;
        const float half_gap = 0.5f * (xx - yy);
        const float largest =
            0.5f * (xx + yy) + view.dilation + sqrtf(fmaxf(0.1f, half_gap * half_gap + xy * xy));
        const Footprint f = drawn(view);
        const float2 variances = make_float2(f.xx, f.yy);
        return square_bounds(view, make_float2(e.x, e.y), 3.f * sqrtf(largest), e, variances, rect);
    }

    INLINE void store(const Frame& frame, int row) const {}  // the ellipse says it all

    INLINE ProjectionGradient backward(const View& view, const Mat3& axes, const Moments& sums, float mass,
                                       float gate) const {
        ProjectionGradient grad;
        const Footprint f = drawn(view), whole = dilated(view);
        const float drawn_inverse = 1.f / f.det, inverse = 1.f / whole.det;
        const float a = f.yy * drawn_inverse, b = -f.xy * drawn_inverse, c = f.xx * drawn_inverse;
        grad.log_opacity = gate * mass;
        grad.centre = make_float2(gate * (a * sums.x + b * sums.y), gate * (b * sums.x + c * sums.y));

        // Twice the screen covariance's gradient: conic·moments·conic, plus the compensation's share.
        const float u0 = a * sums.xx + b * sums.xy, u1 = a * sums.xy + b * sums.yy;
        const float v0 = b * sums.xx + c * sums.xy, v1 = b * sums.xy + c * sums.yy;
        float gxx = gate * (u0 * a + u1 * b), gxy = gate * (u0 * b + u1 * c), gyy = gate * (v0 * b + v1 * c);
        if (VIEWER) whole.shrunk_backward(view.rules.max_variance, gxx, gxy, gyy);
        if (view.antialiased && det * inverse > MIN_COMPENSATION) {
            gxx += grad.log_opacity * (yy / det - whole.yy * inverse);
            gxy += grad.log_opacity * (-xy / det + whole.xy * inverse);
            gyy += grad.log_opacity * (xx / det - whole.xx * inverse);
        }
        if (HAS_CORE) grad.core = add_scaled(outer(m0, 0.5f * gxx * m0 + gxy * m1), 0.5f * gyy, outer(m1, m1));

        const Vec3 grad_m0 = gxx * cored0 + gxy * cored1, grad_m1 = gxy * cored0 + gyy * cored1;
        grad.axes = {grad_m0.x * t0 + grad_m1.x * t1, grad_m0.y * t0 + grad_m1.y * t1, grad_m0.z * t0 + grad_m1.z * t1};

        // The point acts through the centre, through the Jacobian's 1/Z, and through unclamped slopes.
        const float inverse_z = 1.f / point.z, ratio_x = point.x * inverse_z, ratio_y = point.y * inverse_z;
        const Vec3 depth_axis = transposed_times(axes, view.forward);
        float grad_x = view.fx * grad.centre.x, grad_y = view.fy * grad.centre.y;
        if (slope_x == ratio_x) grad_x -= view.fx * inverse_z * dot(grad_m0, depth_axis);
        if (slope_y == ratio_y) grad_y -= view.fy * inverse_z * dot(grad_m1, depth_axis);
        const float grad_z = -(grad_x * ratio_x + grad_y * ratio_y + dot(grad_m0, m0) + dot(grad_m1, m1));
        grad.mean = inverse_z * (grad_x * view.right + grad_y * view.down + grad_z * view.forward);
        return grad;
    }
};

// From a sum of harmonics to the colour that is blended, and back. Twin: sh_colours in projection.py.
// `base()` gives a row's constant coefficients. It is called only for a viewer that clamps them.
#pragma once
#include "rasterizer/frame.cuh"
#include "rasterizer/harmonics.cuh"

constexpr float MAX_BASE = 0.5f / SH_0;  // the constant coefficient of white

INLINE bool clamps_base(const View& view) { return VIEWER && view.rules.clamps_base && view.sh_active > 0; }

template <typename Base>
INLINE Vec3 shown_colour(const View& view, Vec3 sum, Base base) {
    if (clamps_base(view)) {
        const Vec3 b = base();
        const auto excess = [](float value) { return value - clamp(value, -MAX_BASE, MAX_BASE); };
        sum = sum - SH_0 * Vec3{excess(b.x), excess(b.y), excess(b.z)};
    }
    const Vec3 c = sh_colour(sum);
    if (!VIEWER) return c;
    const float most = view.rules.max_colour;
    return {c.x > most ? most : c.x, c.y > most ? most : c.y, c.z > most ? most : c.z};
}

// The gradient of the sum, given that of the colour.
INLINE Vec3 shown_colour_backward(const View& view, float4 paint, Vec3 grad) {
    const Vec3 g = sh_colour_backward(paint, grad);
    if (!VIEWER) return g;
    const float most = view.rules.max_colour;
    return {paint.x < most ? g.x : 0.f, paint.y < most ? g.y : 0.f, paint.z < most ? g.z : 0.f};
}

// A bit for each channel whose constant coefficient is clamped, and so gets no gradient.
template <typename Base>
INLINE int clamped_channels(const View& view, Base base) {
    if (!clamps_base(view)) return 0;
    const Vec3 b = base();
    return (fabsf(b.x) > MAX_BASE) | (fabsf(b.y) > MAX_BASE) << 1 | (fabsf(b.z) > MAX_BASE) << 2;
}

INLINE Vec3 only(int channels, Vec3 v) {
    return {channels & 1 ? v.x : 0.f, channels & 2 ? v.y : 0.f, channels & 4 ? v.z : 0.f};
}

// The buffers that one view passes through. frame.py allocates them and packs these structs.
#pragma once
#include "rasterizer/linalg.cuh"

// A viewer's Rules (interface.py). Only files that are compiled with VIEWER read them.
struct Rules {
    float cutoff, drop, min_variance, max_variance, margin, max_colour;
    int by_distance, clamps_base;
};

struct View {
    Vec3 right, down, forward;  // rows of the world-to-camera rotation
    Vec3 shift, centre;
    float fx, fy, cx, cy;
    float dilation;  // px²
    float near;
    int width, height, antialiased, sh_active;
    float cutoff;  // this and the next two are a SurfelStyle
    int centre_depth;
    float sharpening;
    Rules rules;

    INLINE Vec3 to_camera(Vec3 v) const { return {dot(right, v), dot(down, v), dot(forward, v)}; }
    INLINE Vec3 to_world(Vec3 v) const { return v.x * right + v.y * down + v.z * forward; }
};

struct Status {
    int halted;  // a view overflowed the lists; nothing is drawn or updated until the host clears this
    int needed;  // list entries that the last view asked for
    int drawn;   // views that fitted
    int rejected_rows;  // updates refused for a non-finite gradient
    int n_large;
    int n_extra_chunks;
};

// A projected Gaussian. Its falloff at offset (x, y) is exp(−q/2), q = a·x² + 2b·xy + c·y².
struct __align__(16) Ellipse {
    float x, y, a, b;
    float c, opacity, depth;  // or its distance, if a viewer sorts by that
    float reach;  // the q beyond which α < MIN_ALPHA, or a viewer cuts it off
};

// A projected surfel, as discs.py describes it. Its Ellipse only encloses it, for the tile lists.
struct __align__(16) Disc {
    float2 centre, filter_centre;
    float2 along_u, along_v;
    float2 tilt;
    float depth, opacity;
    Vec3 normal;  // in the camera's frame, facing it
    float padding;
};

// Tile columns [x0, x1) and rows [y0, y1).
struct __align__(8) TileRect {
    unsigned short x0, y0, x1, y1;
    INLINE int area() const { return (x1 - x0) * (y1 - y0); }
};

struct Frame {
    Status* status;
    Ellipse* ellipses;  // [N], written only where the rectangle is not empty
    float4* paints;     // [N] r, g, b, gate; likewise
    TileRect* rects;    // [N]
    int* radii;         // [N]
    int* large;         // [N] the rows whose rectangles exceed LARGE_AREA
    Disc* discs;        // [N] for surfels; written as the ellipses are
};

// A tile's first pixel, and its list's place among all the lists.
struct __align__(16) TileList {
    int left, top, start, length;
};

// Each tile's Gaussians, nearest first.
struct TileLists {
    TileList* tiles;       // [T] longest list first, so that the slowest blocks start early
    int* rows;             // [capacity]
    unsigned char* masks;  // [capacity] one bit for each patch of the tile that the ellipse reaches
};

// Sums over pixels. With h = opacity·falloff·∂L/∂α and (x, y) the offset from the centre, the
// mass Σh is stored apart: it is the gate's gradient, and it is non-zero exactly where a row was touched.
struct __align__(16) Moments {
    float x, y, xx, xy;  // Σh·x and so on
    float yy, r, g, b;   // then the colour's gradient
};

// The same for a surfel, with its gate multiplied in. disc.cuh explains t.
struct __align__(16) SurfelMoments {
    float uu, uv, vv, u, v;  // Σh·u² and so on, where the plane prevails
    float tu, tv, t;         // Σt·u, Σt·v and Σt
    float x, y;              // Σh·(the offset from the filter's centre), where the filter prevails
    Vec3 normal;             // the normal's gradient
    float r, g, b;
    alignas(16) Vec3 depth;  // Σ∂L/∂z·(u, v, 1), where the filter prevails
    alignas(16) Vec3 mean;   // the gradient, in the world, of a texture read at the centre
};

// A patch has a pixel for each lane of a warp.
constexpr int PATCH_WIDTH = 8, PATCH_HEIGHT = 4, PATCHES = 8;
static_assert(TILE == 16, "a tile is two patches wide and four high");

// A larger rectangle gets a whole block in binning, so that no warp is left with a long tail of work.
constexpr int LARGE_AREA = 48;

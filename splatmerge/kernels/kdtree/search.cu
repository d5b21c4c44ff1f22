// Exact k nearest neighbours in the tree that gpu.py builds, one thread a query. Twin: cpu/neighbours.py.
//
// Squared distances are compared by their bits. That orders them as floats do, and leaves room above
// infinity for "nothing found yet", and above that for the NaN of the fillers in the leaves.
using Distance = unsigned;
constexpr Distance NOTHING = 0x7f800001u;

// Boxes and points share this rounding, so a box is never farther than a point in it. Boxes that only tie
// with the worst neighbour can then be skipped, which is what makes duplicates cheap.
__device__ __forceinline__ Distance squared_length(float x, float y, float z) {
    return __float_as_uint(__fmaf_rn(z, z, __fmaf_rn(y, y, __fmul_rn(x, x))));
}

__device__ __forceinline__ float gap(float at, float low, float high) {
    return fmaxf(fmaxf(low - at, at - high), 0.0f);
}

__device__ __forceinline__ float3 position(int4 entry) {
    return make_float3(__int_as_float(entry.x), __int_as_float(entry.y), __int_as_float(entry.z));
}

// The best k ≤ CAPACITY so far, ascending. They fill the last slots, so that every index is a constant.
template <int CAPACITY>
struct BestInRegisters {
    Distance distances[CAPACITY];
    int rows[CAPACITY];

    __device__ __forceinline__ void start(int k, float*, long long*) {
#pragma unroll
        for (int i = 0; i < CAPACITY; ++i) distances[i] = i < CAPACITY - k ? 0u : NOTHING, rows[i] = -1;
    }
    __device__ __forceinline__ Distance worst() const { return distances[CAPACITY - 1]; }
    __device__ __forceinline__ void insert(Distance distance, int row) {
#pragma unroll
        for (int i = CAPACITY - 1; i > 0; --i) {
            rows[i] = distance < distances[i - 1] ? rows[i - 1] : distance < distances[i] ? row : rows[i];
            distances[i] = max(distances[i - 1], min(distance, distances[i]));
        }
        rows[0] = distance < distances[0] ? row : rows[0];
        distances[0] = min(distance, distances[0]);
    }
    __device__ __forceinline__ void finish(int k, float* out_distances, long long* out_rows) const {
#pragma unroll
        for (int i = 0; i < CAPACITY; ++i) {
            const int slot = i - (CAPACITY - k);
            if (slot >= 0) out_distances[slot] = __uint_as_float(distances[i]), out_rows[slot] = rows[i];
        }
    }
};

// The best so far for any k, kept in the output itself.
struct BestInMemory {
    Distance* distances;
    long long* rows;
    int last;

    __device__ __forceinline__ void start(int k, float* out_distances, long long* out_rows) {
        distances = reinterpret_cast<Distance*>(out_distances), rows = out_rows, last = k - 1;
        for (int i = 0; i < k; ++i) distances[i] = NOTHING, rows[i] = -1;
    }
    __device__ __forceinline__ Distance worst() const { return distances[last]; }
    __device__ __forceinline__ void insert(Distance distance, int row) {
        int i = last;
        for (; i > 0 && distance < distances[i - 1]; --i) distances[i] = distances[i - 1], rows[i] = rows[i - 1];
        distances[i] = distance, rows[i] = row;
    }
    __device__ __forceinline__ void finish(int, float*, long long*) const {}
};

struct Visit { int node; Distance distance; };

// The children of `node`, the nearer first. Their boxes are 12 consecutive floats.
__device__ __forceinline__ void order_children(const float4* boxes, int node, float3 at, Visit& near, Visit& far) {
    const float4 a = __ldg(boxes + 3 * node), b = __ldg(boxes + 3 * node + 1), c = __ldg(boxes + 3 * node + 2);
    const Distance left = squared_length(gap(at.x, a.x, a.w), gap(at.y, a.y, b.x), gap(at.z, a.z, b.y));
    const Distance right = squared_length(gap(at.x, b.z, c.y), gap(at.y, b.w, c.z), gap(at.z, c.x, c.w));
    near = {2 * node + (right < left), min(left, right)};
    far = {near.node ^ 1, max(left, right)};
}

template <class Best>
__device__ __forceinline__ void search(const int4* entries, const float4* boxes, int leaves, int leaf_size,
                                       const int4* queries, int count, bool skip_self, int k, float* distances,
                                       long long* rows) {
    const int thread = blockIdx.x * THREADS + threadIdx.x;
    if (thread >= count) return;
    const int4 query = __ldg(queries + thread);
    if (query.w < 0) return;
    const float3 at = position(query);
    const int skipped = skip_self ? query.w : -1;
    distances += (long long)query.w * k, rows += (long long)query.w * k;
    Best best;
    best.start(k, distances, rows);

    Visit pending[MAX_DEPTH];
    pending[0] = {1, 0u};
    for (int waiting = 1; waiting > 0;) {
        // Walk to the next leaf worth scanning, so that the warp's threads scan their leaves together.
        Visit visit = {0, NOTHING};
        while (visit.distance >= best.worst() ? waiting > 0 : visit.node < leaves) {
            if (visit.distance >= best.worst()) {
                visit = pending[--waiting];
            } else {
                Visit far;
                order_children(boxes, visit.node, at, visit, far);
                if (far.distance < best.worst()) pending[waiting++] = far;
            }
        }
        const int4* leaf = entries + (visit.node - leaves) * leaf_size;
        const int scanned = visit.distance < best.worst() ? leaf_size : 0;
        for (int i = 0; i < scanned; ++i) {
            const int4 entry = __ldg(leaf + i);
            const float3 point = position(entry);
            const Distance distance = squared_length(point.x - at.x, point.y - at.y, point.z - at.z);
            if (distance < best.worst() && entry.w != skipped) best.insert(distance, entry.w);
        }
    }
    best.finish(k, distances, rows);
}

extern "C" __global__ void __launch_bounds__(THREADS) search_8(
    const int4* entries, const float4* boxes, int leaves, int leaf_size, const int4* queries, int count,
    bool skip_self, int k, float* distances, long long* rows) {
    search<BestInRegisters<8>>(entries, boxes, leaves, leaf_size, queries, count, skip_self, k, distances, rows);
}

extern "C" __global__ void __launch_bounds__(THREADS) search_16(
    const int4* entries, const float4* boxes, int leaves, int leaf_size, const int4* queries, int count,
    bool skip_self, int k, float* distances, long long* rows) {
    search<BestInRegisters<16>>(entries, boxes, leaves, leaf_size, queries, count, skip_self, k, distances, rows);
}

extern "C" __global__ void __launch_bounds__(THREADS) search_32(
    const int4* entries, const float4* boxes, int leaves, int leaf_size, const int4* queries, int count,
    bool skip_self, int k, float* distances, long long* rows) {
    search<BestInRegisters<32>>(entries, boxes, leaves, leaf_size, queries, count, skip_self, k, distances, rows);
}

extern "C" __global__ void __launch_bounds__(THREADS) search_any(
    const int4* entries, const float4* boxes, int leaves, int leaf_size, const int4* queries, int count,
    bool skip_self, int k, float* distances, long long* rows) {
    search<BestInMemory>(entries, boxes, leaves, leaf_size, queries, count, skip_self, k, distances, rows);
}

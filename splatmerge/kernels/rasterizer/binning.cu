// Builds each tile's list: count, allot, fill, then sort every list on its own in shared memory.
// Sizes stay on the device, so the host never waits, and the work follows the lists' real length.
#include "rasterizer/frame.cuh"

typedef unsigned long long Key;  // depth bits above the row: nearest first, ties by row

constexpr int THREADS = 256;
constexpr int SORT_THREADS = CHUNK / ITEMS;  // each holds ITEMS keys
constexpr Key LAST_KEY = ~0ull;

// Whether the ellipse reaches any point of the pixel box [x0, x0 + width) × [y0, y0 + height).
// The minimum of q lies on one of the two edges that face the centre.
INLINE bool reaches(const Ellipse& e, int x0, int y0, int width, int height) {
    const float left = x0 - e.x, right = left + (width - 1), top = y0 - e.y, bottom = top + (height - 1);
    const float near_x = clamp(0.f, left, right), near_y = clamp(0.f, top, bottom);
    const float y = clamp(-e.b / e.c * near_x, top, bottom), x = clamp(-e.b / e.a * near_y, left, right);
    return fminf(near_x * (e.a * near_x + 2.f * e.b * y) + e.c * y * y,
                 near_y * (e.c * near_y + 2.f * e.b * x) + e.a * x * x) <= e.reach;
}

// The tile that is number `index` of the rectangle, or −1 if the ellipse misses it.
INLINE int reached_tile(const Ellipse& e, TileRect rect, int index, int columns) {
    const int width = rect.x1 - rect.x0, x = rect.x0 + index % width, y = rect.y0 + index / width;
    return reaches(e, x * TILE, y * TILE, TILE, TILE) ? y * columns + x : -1;
}

INLINE Key make_key(const Ellipse& e, int row) { return (Key)__float_as_uint(e.depth) << 32 | (unsigned)row; }

INLINE int inclusive_warp_sum(int value) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        const int below = __shfl_up_sync(ALL_LANES, value, step);
        if (threadIdx.x % 32 >= step) value += below;
    }
    return value;
}

// A warp spreads the candidate tiles of its 32 rows evenly over its lanes.
INLINE void bin_small(const Frame& frame, int first_row, int n, int columns, int* counters, Key* keys) {
    const int lane = threadIdx.x % 32;
    int area = first_row + lane < n ? frame.rects[first_row + lane].area() : 0;
    if (area > LARGE_AREA) area = 0;
    const int end = inclusive_warp_sum(area), total = __shfl_sync(ALL_LANES, end, 31);
    for (int candidate = lane; candidate - lane < total; candidate += 32) {
        int owner = 0;
#pragma unroll
        for (int step = 16; step > 0; step /= 2)
            if (__shfl_sync(ALL_LANES, end, owner + step - 1) <= candidate) owner += step;
        const int index = candidate - __shfl_sync(ALL_LANES, end - area, owner), row = first_row + owner;
        int tile = -1;
        Key key = 0;
        if (candidate < total) {
            const Ellipse ellipse = frame.ellipses[row];
            tile = reached_tile(ellipse, frame.rects[row], index, columns);
            key = make_key(ellipse, row);
        }
        // Neighbouring rows mostly share tiles: one atomic serves all lanes of a tile.
        const unsigned peers = __match_any_sync(ALL_LANES, tile);
        const int leader = __ffs(peers) - 1;
        const bool leads = tile >= 0 && lane == leader;
        if (keys) {
            const int first = leads ? atomicAdd(&counters[tile * COUNTER_STRIDE], __popc(peers)) : 0;
            const int slot = __shfl_sync(ALL_LANES, first, leader) + __popc(peers & ((1u << lane) - 1));
            if (tile >= 0) keys[slot] = key;
        } else if (leads) {
            atomicAdd(&counters[tile * COUNTER_STRIDE], __popc(peers));
        }
    }
}

// Runs twice: with null `keys` it counts, then it fills. Being one kernel, both runs round alike and so
// agree on every tile. The first `large_blocks` blocks share the large rectangles.
extern "C" __global__ void __launch_bounds__(THREADS) bin(
    Frame frame, int n, int columns, int large_blocks, int* counters, unsigned long long* keys) {
    if (frame.status->halted) return;
    if (blockIdx.x >= large_blocks) {
        bin_small(frame, (blockIdx.x - large_blocks) * THREADS + threadIdx.x / 32 * 32, n, columns, counters, keys);
        return;
    }
    for (int item = blockIdx.x; item < frame.status->n_large; item += large_blocks) {
        const int row = frame.large[item];
        const Ellipse ellipse = frame.ellipses[row];
        const TileRect rect = frame.rects[row];
        for (int index = threadIdx.x; index < rect.area(); index += THREADS) {
            const int tile = reached_tile(ellipse, rect, index, columns);
            if (tile < 0) continue;
            if (keys) keys[atomicAdd(&counters[tile * COUNTER_STRIDE], 1)] = make_key(ellipse, row);
            else atomicAdd(&counters[tile * COUNTER_STRIDE], 1);
        }
    }
}

constexpr int ALLOT_THREADS = 1024, LENGTH_CLASSES = 128;

// Four classes to an octave, the longest lists first.
INLINE int length_class(int count) {
    return LENGTH_CLASSES - 1 - (int)((__float_as_uint(count + 1.f) - __float_as_uint(1.f)) >> 21);
}

// The sum of `value` over lower threads, and over all in `total`.
INLINE long long exclusive_block_sum(long long value, long long& total) {
    __shared__ long long warp_totals[ALLOT_THREADS / 32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    long long sum = value;
    for (int step = 1; step < 32; step *= 2) {
        const long long below = __shfl_up_sync(ALL_LANES, sum, step);
        if (lane >= step) sum += below;
    }
    if (lane == 31) warp_totals[warp] = sum;
    __syncthreads();
    total = 0;
    for (int other = 0; other < ALLOT_THREADS / 32; ++other) {
        if (other < warp) sum += warp_totals[other];
        total += warp_totals[other];
    }
    return sum - value;
}

// One block. Turns counts into places, and zeroes them for the next view. If the lists do not fit,
// they are all left empty and the frame halts.
extern "C" __global__ void __launch_bounds__(ALLOT_THREADS) allot(
    Frame frame, TileLists lists, int tiles, int columns, int capacity, int* __restrict__ counts,
    int* __restrict__ cursors, int2* extra_chunks) {
    __shared__ int class_sizes[LENGTH_CLASSES], class_cursors[LENGTH_CLASSES], n_extra;
    if (threadIdx.x < LENGTH_CLASSES) class_sizes[threadIdx.x] = 0;
    if (threadIdx.x == 0) n_extra = 0;
    const bool was_halted = frame.status->halted;
    __syncthreads();

    long long own = 0, total;
#pragma unroll 4
    for (int tile = threadIdx.x; tile < tiles; tile += ALLOT_THREADS) {
        const int count = counts[tile * COUNTER_STRIDE];
        own += count;
        atomicAdd(&class_sizes[length_class(count)], 1);
    }
    const long long before = exclusive_block_sum(own, total);
    const bool fits = !was_halted && total <= capacity;
    if (threadIdx.x < 32) {
        int carried = 0;
        for (int c = threadIdx.x; c < LENGTH_CLASSES; c += 32) {
            const int end = carried + inclusive_warp_sum(class_sizes[c]);
            class_cursors[c] = end - class_sizes[c];
            carried = __shfl_sync(ALL_LANES, end, 31);
        }
    }
    __syncthreads();

    int start = fits ? (int)before : 0;
    for (int tile = threadIdx.x; tile < tiles; tile += ALLOT_THREADS) {
        const int count = counts[tile * COUNTER_STRIDE], length = fits ? count : 0;
        const int rank = atomicAdd(&class_cursors[length_class(count)], 1);
        counts[tile * COUNTER_STRIDE] = 0, cursors[tile * COUNTER_STRIDE] = start;
        lists.tiles[rank] = {tile % columns * TILE, tile / columns * TILE, start, length};
        start += length;
        for (int offset = CHUNK; offset < length; offset += CHUNK)
            extra_chunks[atomicAdd(&n_extra, 1)] = make_int2(rank, offset);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        frame.status->n_extra_chunks = n_extra;
        if (!was_halted) frame.status->needed = total < 0x7fffffff ? (int)total : 0x7fffffff;
        if (fits) frame.status->drawn += 1;
        else frame.status->halted = 1;
    }
}

// Up to CHUNK consecutive entries of one tile's list: a block's work in the two sorting kernels.
// The first blocks take the first chunks of so many `tiles`, and the others take the extra chunks.
struct Chunk {
    TileList tile = {};
    int offset = 0, length = 0;

    INLINE Chunk(const Frame& frame, const TileLists& lists, const int2* extra_chunks, int tiles) {
        const int extra = (int)blockIdx.x - tiles;
        if (extra >= 0 && extra >= frame.status->n_extra_chunks) return;
        tile = lists.tiles[extra < 0 ? blockIdx.x : extra_chunks[extra].x];
        offset = extra < 0 ? 0 : extra_chunks[extra].y;
        length = min(tile.length - offset, CHUNK);
    }

    INLINE void publish(const Frame& frame, const TileLists& lists, int rank, Key key) const {
        const int row = (int)(unsigned)key, x = tile.left, y = tile.top;
        const Ellipse ellipse = frame.ellipses[row];
        unsigned mask = 0;
#pragma unroll
        for (int patch = 0; patch < PATCHES; ++patch)
            mask |= reaches(ellipse, x + patch % 2 * PATCH_WIDTH, y + patch / 2 * PATCH_HEIGHT, PATCH_WIDTH, PATCH_HEIGHT)
                    << patch;
        lists.rows[tile.start + rank] = row;
        lists.masks[tile.start + rank] = (unsigned char)mask;
    }
};

// One spare slot after each thread's run keeps the runs in different banks.
struct SharedKeys {
    Key slots[CHUNK + CHUNK / ITEMS + 1];
    INLINE Key& operator[](int index) { return slots[index + (unsigned)index / ITEMS]; }
};

INLINE void sort_registers(Key (&own)[ITEMS]) {
#pragma unroll
    for (int pass = 0; pass < ITEMS; ++pass)
#pragma unroll
        for (int i = pass % 2; i + 1 < ITEMS; i += 2) {
            const Key a = own[i], b = own[i + 1];
            own[i] = a < b ? a : b, own[i + 1] = a < b ? b : a;
        }
}

// This thread's ITEMS outputs, from `first` on, of merging two neighbouring sorted runs of `width`.
INLINE void merge_runs(SharedKeys& shared, int first, int width, int length, Key (&own)[ITEMS]) {
    const int begin = first & ~(2 * width - 1), middle = min(begin + width, length), end = min(middle + width, length);
    const int taken = first - begin;
    int low = max(0, taken - (end - middle)), high = min(taken, middle - begin);
    while (low < high) {
        const int probe = (low + high) / 2;
        if (shared[begin + probe] <= shared[middle + taken - 1 - probe]) low = probe + 1;
        else high = probe;
    }
    int left = begin + low, right = middle + taken - low;
    Key a = left < middle ? shared[left] : LAST_KEY, b = right < end ? shared[right] : LAST_KEY;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        const bool from_left = a <= b;
        own[i] = from_left ? a : b;
        const int next = from_left ? ++left : ++right;
        const Key loaded = next < (from_left ? middle : end) ? shared[next] : LAST_KEY;
        if (from_left) a = loaded;
        else b = loaded;
    }
}

// Merge-sorts a chunk. A list of one chunk is then done; longer ones go back to `keys` for merge_chunks.
extern "C" __global__ void __launch_bounds__(SORT_THREADS) sort_chunks(
    Frame frame, TileLists lists, int tiles, const int2* extra_chunks, unsigned long long* keys) {
    __shared__ SharedKeys shared;
    if (blockIdx.x == 0 && threadIdx.x == 0) frame.status->n_large = 0;
    const Chunk chunk(frame, lists, extra_chunks, tiles);
    if (chunk.length == 0) return;
    Key* unsorted = keys + chunk.tile.start + chunk.offset;
    const int runs = (chunk.length + ITEMS - 1) / ITEMS, padded = runs * ITEMS, first = threadIdx.x * ITEMS;
    const bool working = first < padded;

    Key own[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        const int index = i * runs + threadIdx.x;
        own[i] = working && index < chunk.length ? unsorted[index] : LAST_KEY;
    }
    if (working) sort_registers(own);
    for (int width = ITEMS;; width *= 2) {
        if (working) {
#pragma unroll
            for (int i = 0; i < ITEMS; ++i) shared[first + i] = own[i];
        }
        __syncthreads();
        if (width >= padded) break;
        if (working) merge_runs(shared, first, width, padded, own);
        __syncthreads();
    }
    if (chunk.tile.length > CHUNK) {
        for (int i = threadIdx.x; i < chunk.length; i += SORT_THREADS) unsorted[i] = shared[i];
    } else {
#pragma unroll 2
        for (int i = threadIdx.x; i < chunk.length; i += SORT_THREADS) chunk.publish(frame, lists, i, shared[i]);
    }
}

// A key's place in a long list is its place in its own chunk plus the smaller keys in the others.
extern "C" __global__ void __launch_bounds__(SORT_THREADS) merge_chunks(
    Frame frame, TileLists lists, int tiles, const int2* extra_chunks, const unsigned long long* keys) {
    __shared__ Key other[CHUNK];
    const Chunk chunk(frame, lists, extra_chunks, tiles);
    if (chunk.tile.length <= CHUNK) return;
    const Key* list = keys + chunk.tile.start;
    Key own[ITEMS];
    int ranks[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        ranks[i] = i * SORT_THREADS + threadIdx.x;
        own[i] = ranks[i] < chunk.length ? list[chunk.offset + ranks[i]] : LAST_KEY;
    }
    for (int offset = 0; offset < chunk.tile.length; offset += CHUNK) {
        if (offset == chunk.offset) continue;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) {
            const int index = i * SORT_THREADS + threadIdx.x;
            other[index] = offset + index < chunk.tile.length ? list[offset + index] : LAST_KEY;
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) {
            int below = 0;
#pragma unroll
            for (int step = CHUNK / 2; step > 0; step /= 2)
                if (other[below + step - 1] < own[i]) below += step;
            ranks[i] += below + (other[below] < own[i]);
        }
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
        if (own[i] != LAST_KEY) chunk.publish(frame, lists, ranks[i], own[i]);
}

// A greedy walk through each run of coded rows: a block to a run, and a thread to a row.
// Twin: plain_walk in __init__.py, which explains the arguments.

constexpr int SYMBOLS = 256;

// A move to the row at `place`. Of two that cost the same, the earlier place wins.
struct Move {
    float cost;
    int place;

    __device__ __forceinline__ Move best_of_warp() const {
        Move best = *this;
#pragma unroll
        for (int flip = 16; flip > 0; flip /= 2) {
            const Move other = {__shfl_xor_sync(~0u, best.cost, flip), __shfl_xor_sync(~0u, best.place, flip)};
            if (other.cost < best.cost || (other.cost == best.cost && other.place < best.place)) best = other;
        }
        return best;
    }
};

extern "C" __global__ void __launch_bounds__(LONGEST_RUN) walk(
    const unsigned char* runs, const long long* tiers, const float* bits, const float* barred, int length,
    int channels, long long* paths) {
    __shared__ Move bests[2][32];  // of each warp. Steps take turns at the two, so that each needs one barrier
    const int place = threadIdx.x, lane = place % 32, warps = blockDim.x / 32;
    const long long first = (long long)blockIdx.x * length;
    const unsigned char* rows = runs + first * channels;
    bool free = place < length;
    const float* lengths = free ? bits + tiers[first + place] * channels * SYMBOLS : bits;
    const float bar = free ? barred[first + place] : 0.f;

    for (int step = 0, here = 0; step < length; ++step) {
        float cost = 0.f;
        for (int channel = 0; free && step > 0 && channel < channels; ++channel) {
            const unsigned char change = rows[place * channels + channel] - rows[here * channels + channel];
            cost += lengths[channel * SYMBOLS + change];
        }
        const Move best = Move{free ? cost + bar : TAKEN, place}.best_of_warp();
        if (lane == 0) bests[step % 2][place / 32] = best;
        __syncthreads();
        here = bests[step % 2][min(lane, warps - 1)].best_of_warp().place;
        if (place == here) free = false, paths[first + step] = here;
    }
}

// What a kernel compiled for the CPU needs from the scheduler in runtime.cpp.
#pragma once

struct uint3 { unsigned x, y, z; };
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
using Word = unsigned long long;

// A finished warp collective. Lanes that took no part hold all-ones, which is NaN as a float.
struct Exchange { unsigned lanes; Word values[32]; };
struct Votes { int yes, threads; };

extern int lane;
// Each waits for the other threads. They must all come from the same `line`.
const Exchange& exchange(unsigned mask, Word value, int line);
Votes barrier(bool vote, int line);
[[noreturn]] void fail(const char* format, ...);
// Returns null, or a message saying what went wrong.
const char* run(void (*kernel)(void**), const unsigned* shape, void** arguments);
}  // namespace emulator

// CUDA's built-in types and functions, for compiling kernels with g++. Like NVRTC, it has no system headers.
// __CUDA_ARCH__ stays undefined, so kernels can guard inline PTX with it.
#pragma once
#include "runtime.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __shared__ thread_local
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((void)0)

using size_t = decltype(sizeof 0);
constexpr int warpSize = 32;
extern "C" int printf(const char*, ...);
extern "C" void* memcpy(void*, const void*, size_t);
[[noreturn]] inline void __trap(int line = __builtin_LINE()) { emulator::fail("__trap at line %d", line); }

// Vector types
#define EMULATOR_VECTORS(name, T)                                                      \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                 \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };      \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                         \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(double, double)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)
EMULATOR_VECTORS(short, short)
EMULATOR_VECTORS(ushort, unsigned short)
EMULATOR_VECTORS(uchar, unsigned char)
EMULATOR_VECTORS(longlong, long long)
EMULATOR_VECTORS(ulonglong, unsigned long long)
struct float3 { float x, y, z; };
struct int3 { int x, y, z; };
inline float3 make_float3(float x, float y, float z) { return {x, y, z}; }
inline int3 make_int3(int x, int y, int z) { return {x, y, z}; }
inline uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }

namespace emulator {
template <class T> struct Identity { using type = T; };
template <class T> using Same = typename Identity<T>::type;  // keeps an argument out of type deduction

template <class To, class From> To bits(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

// Conversions on a GPU saturate and send NaN to 0. A plain cast is not emulated so.
template <class T> T saturate(float x, double low, double high) {
    return x != x ? 0 : T(x < low ? low : x > high ? high : x);
}

template <class T> T shuffle(unsigned mask, T value, int source, int line) {
    return bits<T>(exchange(mask, bits<Word>(value), line).values[source]);
}

inline unsigned lanes_with(const Exchange& all, Word value) {
    unsigned lanes = 0;
    for (int i = 0; i < 32; ++i) lanes |= unsigned(all.values[i] == value) << i;
    return lanes & all.lanes;
}

// Calls a kernel with the driver's array of pointers to arguments, and lists the arguments' sizes.
template <class T> T load(void* address) {
    alignas(T) char copy[sizeof(T)];
    __builtin_memcpy(copy, address, sizeof(T));
    return *reinterpret_cast<T*>(copy);
}
template <size_t... I, class... A> void call(void (*kernel)(A...), void** arguments) {
    if constexpr (sizeof...(I) == sizeof...(A)) kernel(load<A>(arguments[I])...);
    else call<I..., sizeof...(I)>(kernel, arguments);
}
template <class... A> void list_sizes(void (*)(A...), int* sizes) { ((*sizes++ = sizeof(A)), ...); }
}  // namespace emulator

#define EMULATOR_EXPORT(kernel)                                                                         \
    extern "C" [[gnu::visibility("default")]] const char* launch_##kernel(unsigned* shape, void** all) { \
        return emulator::run([](void** arguments) { emulator::call(::kernel, arguments); }, shape, all);\
    }                                                                                                   \
    extern "C" [[gnu::visibility("default")]] void sizes_##kernel(int* sizes) {                          \
        emulator::list_sizes(::kernel, sizes);                                                          \
    }

// Arithmetic
#define EMULATOR_UNARY(name)                                       \
    inline float name##f(float x) { return __builtin_##name##f(x); } \
    inline float name(float x) { return __builtin_##name##f(x); }    \
    inline double name(double x) { return __builtin_##name(x); }
#define EMULATOR_BINARY(name)                                                  \
    inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); }    \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
EMULATOR_UNARY(sqrt) EMULATOR_UNARY(cbrt) EMULATOR_UNARY(exp) EMULATOR_UNARY(exp2) EMULATOR_UNARY(expm1)
EMULATOR_UNARY(log) EMULATOR_UNARY(log2) EMULATOR_UNARY(log10) EMULATOR_UNARY(log1p) EMULATOR_UNARY(erf)
EMULATOR_UNARY(sin) EMULATOR_UNARY(cos) EMULATOR_UNARY(tan) EMULATOR_UNARY(asin) EMULATOR_UNARY(acos)
EMULATOR_UNARY(atan) EMULATOR_UNARY(tanh) EMULATOR_UNARY(fabs) EMULATOR_UNARY(floor) EMULATOR_UNARY(ceil)
EMULATOR_UNARY(trunc) EMULATOR_UNARY(round) EMULATOR_UNARY(rint)
EMULATOR_BINARY(fmin) EMULATOR_BINARY(fmax) EMULATOR_BINARY(pow) EMULATOR_BINARY(atan2)
EMULATOR_BINARY(copysign) EMULATOR_BINARY(fmod) EMULATOR_BINARY(hypot)
inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline double rsqrt(double x) { return 1.0 / sqrt(x); }
inline void sincosf(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }
inline void __sincosf(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __powf(float x, float y) { return powf(x, y); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1.0f / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __saturatef(float x) { return x > 0.0f ? (x < 1.0f ? x : 1.0f) : 0.0f; }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> T abs(T x) { return x < 0 ? -x : x; }
template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return b < a || a != a ? b : a; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return b > a || a != a ? b : a; }

// Bits and conversions
inline unsigned __float_as_uint(float x) { return emulator::bits<unsigned>(x); }
inline int __float_as_int(float x) { return emulator::bits<int>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bits<float>(x); }
inline float __int_as_float(int x) { return emulator::bits<float>(x); }
inline long long __double_as_longlong(double x) { return emulator::bits<long long>(x); }
inline double __longlong_as_double(long long x) { return emulator::bits<double>(x); }
#define EMULATOR_ROUNDING(suffix, rounded)                                 \
    inline int __float2int_##suffix(float x) {                             \
        return emulator::saturate<int>(rounded(x), -2147483648.0, 2147483647.0); \
    }                                                                      \
    inline unsigned __float2uint_##suffix(float x) { return emulator::saturate<unsigned>(rounded(x), 0, 4294967295.0); }
EMULATOR_ROUNDING(rn, rintf) EMULATOR_ROUNDING(rz, truncf) EMULATOR_ROUNDING(rd, floorf) EMULATOR_ROUNDING(ru, ceilf)
inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(unsigned x) { return x; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned x, unsigned y) { return emulator::Word(x) * y >> 32; }
inline unsigned __brev(unsigned x) {
    unsigned reversed = 0;
    for (int i = 0; i < 32; ++i) reversed |= (x >> i & 1) << (31 - i);
    return reversed;
}

// Memory. Fibers change only at collectives, so plain updates are atomic.
template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }
template <class T> void __stcg(T* address, emulator::Same<T> value) { *address = value; }
template <class T> void __stcs(T* address, emulator::Same<T> value) { *address = value; }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __nanosleep(unsigned) {}
#define EMULATOR_ATOMIC(name, updated)                               \
    template <class T> T name(T* address, emulator::Same<T> value) { \
        T old = *address;                                            \
        *address = updated;                                          \
        return old;                                                  \
    }
EMULATOR_ATOMIC(atomicAdd, old + value) EMULATOR_ATOMIC(atomicSub, old - value) EMULATOR_ATOMIC(atomicExch, value)
EMULATOR_ATOMIC(atomicMin, min(old, value)) EMULATOR_ATOMIC(atomicMax, max(old, value))
EMULATOR_ATOMIC(atomicOr, old | value) EMULATOR_ATOMIC(atomicAnd, old & value) EMULATOR_ATOMIC(atomicXor, old ^ value)
EMULATOR_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
template <class T> T atomicCAS(T* address, emulator::Same<T> expected, emulator::Same<T> value) {
    T old = *address;
    if (old == expected) *address = value;
    return old;
}

// Collectives. The caller's line tells one call from another.
#define EMULATOR_LINE int line = __builtin_LINE()
inline void __syncthreads(EMULATOR_LINE) { emulator::barrier(false, line); }
inline int __syncthreads_count(int vote, EMULATOR_LINE) { return emulator::barrier(vote, line).yes; }
inline int __syncthreads_or(int vote, EMULATOR_LINE) { return emulator::barrier(vote, line).yes > 0; }
inline int __syncthreads_and(int vote, EMULATOR_LINE) { return emulator::barrier(!vote, line).yes == 0; }
inline void __syncwarp(unsigned mask = ~0u, EMULATOR_LINE) { emulator::exchange(mask, 0, line); }
inline unsigned __ballot_sync(unsigned mask, int vote, EMULATOR_LINE) {
    return emulator::lanes_with(emulator::exchange(mask, vote != 0, line), 1);
}
inline int __any_sync(unsigned mask, int vote, EMULATOR_LINE) { return __ballot_sync(mask, vote, line) != 0; }
inline int __all_sync(unsigned mask, int vote, EMULATOR_LINE) { return __ballot_sync(mask, !vote, line) == 0; }
template <class T> unsigned __match_any_sync(unsigned mask, T value, EMULATOR_LINE) {
    auto word = emulator::bits<emulator::Word>(value);
    return emulator::lanes_with(emulator::exchange(mask, word, line), word);
}
template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32, EMULATOR_LINE) {
    return emulator::shuffle(mask, value, (emulator::lane & -width) | (source & (width - 1)), line);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32, EMULATOR_LINE) {
    int lane = emulator::lane, source = lane ^ (flip & 31);
    return emulator::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane, line);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32, EMULATOR_LINE) {
    unsigned lane = emulator::lane;
    return emulator::shuffle(mask, value, lane % width >= delta ? lane - delta : lane, line);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32, EMULATOR_LINE) {
    unsigned lane = emulator::lane;
    return emulator::shuffle(mask, value, lane % width + delta < unsigned(width) ? lane + delta : lane, line);
}

// Runs a grid on one CPU thread: blocks in order, and each block's threads as fibers.
//
// A warp runs as far as it can before the next starts, and odd blocks run their threads backwards, so a
// missing barrier shows as a wrong result. Shared memory starts every block as NaN.
#include "runtime.h"

#include <link.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

uint3 threadIdx, blockIdx, blockDim, gridDim;

// Saves the callee-saved registers and the stack pointer, then resumes another stack (System V x86-64).
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
    .text
    .hidden switch_stack
    .globl switch_stack
switch_stack:
    pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
    movq %rsp, (%rdi)
    movq %rsi, %rsp
    popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
    popq %rax
    jmp *%rax
)");

namespace emulator {
int lane;

namespace {
constexpr int MAX_THREADS = 1024, SAVED_REGISTERS = 6;
constexpr size_t STACK_BYTES = 128 * 1024 + 320;  // the odd part spreads the stacks over the cache sets
enum State { READY, IN_COLLECTIVE, AT_BARRIER, EXITED };

struct Fiber {
    void* stack;
    uint3 index;
    State state;
    unsigned mask;
    int line;
    Word value;
};

Fiber fibers[MAX_THREADS], *current;
Exchange exchanges[32];  // of the running warp, by the lowest lane of the mask
Votes votes;
void* scheduler;
char* stacks;
char message[512];
void (*entry)(void**);
void** entry_arguments;

// __shared__ variables are this library's only thread-local data, which is how they are found.
thread_local volatile char shared_marker;
char* shared_memory;
size_t shared_bytes;

int find_shared_memory(dl_phdr_info* library, size_t, void*) {
    char* start = static_cast<char*>(library->dlpi_tls_data);
    for (int i = 0; start && i < library->dlpi_phnum; ++i) {
        const auto& segment = library->dlpi_phdr[i];
        if (segment.p_type == PT_TLS && start <= &shared_marker && &shared_marker < start + segment.p_memsz) {
            shared_memory = start;
            shared_bytes = segment.p_memsz;
            return 1;
        }
    }
    return 0;
}

void suspend(State state) {
    current->state = state;
    switch_stack(&current->stack, scheduler);
}

void fiber_main() {
    entry(entry_arguments);
    suspend(EXITED);
}

bool report(const char* fault, int line, int other_line) {
    snprintf(message, sizeof message, "%s (lines %d and %d)", fault, line, other_line);
    return false;
}

// Completes the collectives that all their live lanes have reached. Returns whether there was one.
bool complete_collectives(Fiber* warp, int lanes) {
    bool completed = false;
    for (int first = 0; first < lanes; ++first) {
        const Fiber& leader = warp[first];
        if (leader.state != IN_COLLECTIVE) continue;
        unsigned arrived = 0, missing = 0;
        for (int i = 0; i < lanes; ++i) {
            if (!(leader.mask >> i & 1) || warp[i].state == EXITED) continue;
            bool here = warp[i].state == IN_COLLECTIVE && warp[i].mask == leader.mask && warp[i].line == leader.line;
            (here ? arrived : missing) |= 1u << i;
        }
        if (missing) continue;
        Exchange& result = exchanges[__builtin_ctz(leader.mask)];
        result.lanes = arrived;
        for (int i = 0; i < 32; ++i) {
            result.values[i] = arrived >> i & 1 ? warp[i].value : ~0ull;
            if (arrived >> i & 1) warp[i].state = READY;
        }
        completed = true;
    }
    return completed;
}

// Runs until every lane has exited or is at a barrier.
bool run_warp(Fiber* warp, int lanes, bool backwards) {
    do {
        for (int i = 0; i < lanes; ++i) {
            lane = backwards ? lanes - 1 - i : i;
            current = warp + lane;
            if (current->state != READY) continue;
            threadIdx = current->index;
            switch_stack(&scheduler, current->stack);
            if (message[0]) return false;
        }
    } while (complete_collectives(warp, lanes));
    for (int i = 0; i < lanes; ++i)
        for (int j = 0; warp[i].state == IN_COLLECTIVE && j < lanes; ++j)
            if (warp[j].state != EXITED && (warp[j].line != warp[i].line || warp[j].mask != warp[i].mask))
                return report("deadlock: lanes diverge at a warp collective", warp[i].line, warp[j].line);
    return true;
}

bool run_block(int threads, bool backwards) {
    memset(shared_memory, 0xff, shared_bytes);
    for (int i = 0; i < threads; ++i) {
        void** top = reinterpret_cast<void**>(stacks + (i + 1) * STACK_BYTES);
        top[-1] = nullptr;
        top[-2] = reinterpret_cast<void*>(fiber_main);
        fibers[i].stack = top - 2 - SAVED_REGISTERS;
        fibers[i].state = READY;
    }
    const int warps = (threads + 31) / 32;
    do {
        for (int i = 0; i < warps; ++i) {
            int first = 32 * (backwards ? warps - 1 - i : i);
            if (!run_warp(fibers + first, threads - first < 32 ? threads - first : 32, backwards)) return false;
        }
        votes = {};
        for (int i = 0, line = 0; i < threads; ++i) {
            if (fibers[i].state == EXITED) continue;
            if (votes.threads++ && fibers[i].line != line)
                return report("threads diverge at __syncthreads", line, fibers[i].line);
            line = fibers[i].line;
            votes.yes += fibers[i].value;
            fibers[i].state = READY;
        }
    } while (votes.threads);
    return true;
}
}  // namespace

const Exchange& exchange(unsigned mask, Word value, int line) {
    if (!(mask >> lane & 1)) fail("lane %d is not in its own mask (line %d)", lane, line);
    current->mask = mask;
    current->value = value;
    current->line = line;
    suspend(IN_COLLECTIVE);
    return exchanges[__builtin_ctz(mask)];
}

Votes barrier(bool vote, int line) {
    current->mask = 0;
    current->value = vote;
    current->line = line;
    suspend(AT_BARRIER);
    return votes;
}

void fail(const char* format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    suspend(EXITED);
    __builtin_unreachable();
}

const char* run(void (*kernel)(void**), const unsigned* shape, void** arguments) {
    gridDim = {shape[0], shape[1], shape[2]};
    blockDim = {shape[3], shape[4], shape[5]};
    const Word threads = Word(blockDim.x) * blockDim.y * blockDim.z;
    if (!threads || threads > MAX_THREADS || blockDim.z > 64) return "invalid block size";
    if (gridDim.x >> 31 || gridDim.y > 65535 || gridDim.z > 65535) return "invalid grid size";
    if (!stacks) {
        void* memory = mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (memory == MAP_FAILED) return "no memory for the stacks";
        stacks = static_cast<char*>(memory);
    }
    shared_marker = 0;  // thread-local data is allocated by its first use
    if (!dl_iterate_phdr(find_shared_memory, nullptr)) return "cannot locate shared memory";
    for (unsigned i = 0; i < threads; ++i)
        fibers[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / (blockDim.x * blockDim.y)};
    entry = kernel;
    entry_arguments = arguments;
    message[0] = 0;
    bool backwards = false;
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x, backwards = !backwards)
                if (!run_block(threads, backwards)) return message;
    return nullptr;
}
}  // namespace emulator

// Called by the checks that -fsanitize=alignment,null,bounds compiles into the kernels.
struct Location { const char* file; unsigned line, column; };
extern "C" void __ubsan_handle_type_mismatch_v1(const Location* at, void* pointer) {
    emulator::fail("%s access at %s:%u", pointer ? "misaligned" : "null", at->file, at->line);
}
extern "C" void __ubsan_handle_out_of_bounds(const Location* at, void*) {
    emulator::fail("array index out of bounds at %s:%u", at->file, at->line);
}

// Runs a grid on the host, one block after another. Each thread is a fiber, and runs until it has to wait.
//
// The order is as unkind as a GPU's may be, so that a missing barrier or wait shows. A warp runs as far as it can
// before the next one starts, and blocks alternate between ascending and descending order. Shared memory starts as
// NaNs.

#include "block.h"

#include <cstring>
#include <deque>
#include <utility>

constexpr u32 MAX_THREADS = 1024;
constexpr u32 STACK_WORDS = 16 << 10;
constexpr u8 POISON = 0xFF;

Index threadIdx, blockIdx, gridDim;
alignas(1024) u8 shared[256 << 10];

// Saves the registers of the System V ABI on this stack, stores its top at `from`, and resumes the stack `to`. The C
// library's `swapcontext` makes a system call, which would take most of the time.
extern "C" void switch_stack(u64** from, u64* to);
constexpr int SAVED_REGISTERS = 6;
asm(R"(.text
switch_stack:
    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
    ret)");

namespace {

struct Copy {
    u8* destination;
    const u8* source;
    u32 group;
};

struct Thread {
    u64* stack_top = nullptr;
    bool has_ended = false;
    // The thread cannot run while this byte has that value.
    const u8* awaited = nullptr;
    u8 blocking_value = 0;
    std::deque<Copy> copies;
    u32 committed_groups = 0;

    bool can_run() const {
        return !has_ended && !(awaited && *awaited == blocking_value);
    }
};

// Threads that wait for one another. Some start the next round while others still read this one's words, so those are
// kept twice, by the parity of the round.
struct Team {
    u32 members = 0;
    u32 arrived = 0;
    u8 round = 0;
    // Whether any member has voted for true in this round, and in the last.
    bool vote = false;
    bool last_vote = false;
    block::LaneWords words[2][32];

    void release_if_complete() {
        if (arrived == members) {
            arrived = 0;
            round++;
            last_vote = std::exchange(vote, false);
        }
    }

    void meet() {
        const u8 this_round = round;
        arrived++;
        release_if_complete();
        block::wait_while(round, this_round);
    }

    void leave() {
        members--;
        release_if_complete();
    }
};

alignas(16) u64 stacks[MAX_THREADS][STACK_WORDS];
Thread threads[MAX_THREADS];
Team warps[MAX_THREADS / 32];
Team whole_block;
u64* scheduler_stack;
u32 shared_bytes;
const char* failure;
void (*kernel)(const void* args);
const void* kernel_args;

void yield() {
    switch_stack(&threads[threadIdx.x].stack_top, scheduler_stack);
}

void thread_main() {
    kernel(kernel_args);
    threads[threadIdx.x].has_ended = true;
    warps[threadIdx.x / 32].leave();
    whole_block.leave();
    yield();
}

void start_threads(u32 count) {
    whole_block = {count};
    for (u32 i = 0; i < count; i++) {
        // The first switch returns into `thread_main`, with the stack aligned as after a call.
        u64* return_address = &stacks[i][STACK_WORDS - 2];
        *return_address = (u64)thread_main;
        threads[i].stack_top = return_address - SAVED_REGISTERS;
        threads[i].has_ended = false;
        threads[i].awaited = nullptr;
        threads[i].copies.clear();
    }
    for (u32 warp = 0; warp < count / 32; warp++) {
        warps[warp] = {32};
    }
}

// Gives each lane that can run a turn, and returns whether there was any.
bool run_lanes(u32 warp, bool descending) {
    bool any_ran = false;
    for (u32 lane = 0; lane < 32 && !failure; lane++) {
        threadIdx.x = 32 * warp + (descending ? 31 - lane : lane);
        if (threads[threadIdx.x].can_run()) {
            switch_stack(&scheduler_stack, threads[threadIdx.x].stack_top);
            any_ran = true;
        }
    }
    return any_ran;
}

void run_block(u32 thread_count, bool descending) {
    memset(shared, POISON, shared_bytes);
    start_threads(thread_count);
    const u32 warp_count = thread_count / 32;
    while (whole_block.members > 0 && !failure) {
        bool any_ran = false;
        for (u32 warp = 0; warp < warp_count; warp++) {
            while (run_lanes(descending ? warp_count - 1 - warp : warp, descending)) {
                any_ran = true;
            }
        }
        if (!any_ran && !failure) {
            failure = "the threads of a block wait for one another for ever";
        }
    }
}

}  // namespace

// Runs one launch, and returns null or what went wrong. Only one may run at a time.
extern "C" const char* launch(void (*entry)(const void*), const void* args, const Index* grid, u32 thread_count,
                              u32 dynamic_shared_bytes) {
    kernel = entry;
    kernel_args = args;
    gridDim = *grid;
    shared_bytes = dynamic_shared_bytes;
    failure = nullptr;
    for (u32 i = 0; i < grid->x * grid->y * grid->z && !failure; i++) {
        blockIdx = {i % grid->x, i / grid->x % grid->y, i / grid->x / grid->y};
        run_block(thread_count, i % 2);
    }
    return failure;
}

namespace block {

void fail(const char* message) {
    failure = message;
    yield();
    __builtin_unreachable();
}

void wait_while(const u8& byte, u8 value) {
    Thread& thread = threads[threadIdx.x];
    thread.awaited = &byte;
    thread.blocking_value = value;
    yield();
    thread.awaited = nullptr;
}

bool barrier(bool vote) {
    whole_block.vote |= vote;
    whole_block.meet();
    return whole_block.last_vote;
}

const LaneWords* gather(const u32* words, int count) {
    Team& warp = warps[threadIdx.x / 32];
    LaneWords* lanes = warp.words[warp.round % 2];
    for (int i = 0; i < count; i++) {
        lanes[threadIdx.x % 32][i] = words[i];
    }
    warp.meet();
    return lanes;
}

u8* shared_at(u32 address, u32 bytes, u32 alignment) {
    if ((u64)address + bytes > shared_bytes || address % alignment) {
        fail("an address in shared memory is out of bounds or misaligned");
    }
    return shared + address;
}

void start_copy(u8* destination, const u8* source) {
    if ((u64)source % 16) {
        fail("the source of a copy is misaligned");
    }
    Thread& thread = threads[threadIdx.x];
    memset(destination, POISON, 16);
    thread.copies.push_back({destination, source, thread.committed_groups});
}

void commit_copies() {
    threads[threadIdx.x].committed_groups++;
}

void finish_copies(u32 pending_groups) {
    Thread& thread = threads[threadIdx.x];
    while (!thread.copies.empty() && thread.committed_groups - thread.copies.front().group > pending_groups) {
        memcpy(thread.copies.front().destination, thread.copies.front().source, 16);
        thread.copies.pop_front();
    }
}

}  // namespace block

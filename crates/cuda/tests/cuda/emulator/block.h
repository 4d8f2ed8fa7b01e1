// A thread block on the host: what `block.cpp` offers to a kernel's threads.
//
// Each kernel is compiled with these headers, so they use none of the standard library's, which are slow to compile.

#pragma once
#pragma GCC visibility push(default)

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

struct Index {
    u32 x, y, z;
};

extern Index threadIdx, blockIdx, gridDim;
extern u8 shared[];

namespace block {

// Ends the launch with an error.
[[noreturn]] void fail(const char* message);

// Lets other threads run for as long as the byte has this value.
void wait_while(const u8& byte, u8 value);

// Waits for all threads that have not ended, and returns whether any of them voted for true.
bool barrier(bool vote);

// Waits for the warp, and returns the words that each of its lanes has given. They last until the caller's next call.
using LaneWords = u32[6];
const LaneWords* gather(const u32* words, int count);

// The place in shared memory of so many bytes at a 32-bit address. They must be in bounds and aligned.
u8* shared_at(u32 address, u32 bytes, u32 alignment);

// A `cp.async` spoils its destination at once, and fills it only when its thread waits for it.
void start_copy(u8* destination, const u8* source);
void commit_copies();
void finish_copies(u32 pending_groups);

}  // namespace block

#pragma GCC visibility pop

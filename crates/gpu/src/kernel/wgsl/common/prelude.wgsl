// The bindings, constants and loads that every kernel uses.
//
// A kernel is compiled for one shape and one schedule. `preprocess.rs` resolves its `#include`, `#if` and `#for` lines,
// and `mod.rs` puts two things before it:
// - Constants of type u32, where a flag is 0 or 1. Each kernel's header lists its own. All kernels get these:
//     THREADS       the threads of a block
//     ALIGNED       whether each row that is loaded four numbers at a time is known to be whole, aligned vectors
//     MAY_MEET_FXC  whether the compiler may be FXC, which DirectX 12 uses on a plain install
// - The types that it shares with the host, which are declared and documented in `kernel/args/`: `Address`, its `Args`,
//   the structs within those, and the records of the batch metadata.
//
// The kernels use CUDA's words: a block is a workgroup, a thread is an invocation, and shared memory is workgroup
// memory. A warp is any 32 consecutive threads, whatever the size of the device's subgroups, and its threads are lanes.
//
// Bindings:
//   0     the arguments
//   1, 2  the heap, under two types: one buffer with the activations, the constants and the batch metadata
//   3, 4  two banks, which are buffers of weights
//   5, 6  the layer's KV cache or recurrent state, under two types; the heap again for a kernel that has neither
//
// Compilers take two bindings to be two buffers. So what a kernel has written through one name, it must not read
// through the other, even after a barrier.
//
// The x of an `Address` is a byte offset into the heap, and 0 is null. For a matrix it is an offset into a bank, whose
// number is y.

@group(0) @binding(0) var<uniform> args: Args;
@group(0) @binding(1) var<storage, read_write> heap: array<u32>;
@group(0) @binding(2) var<storage, read_write> heap_vectors: array<vec4<u32>>;

// Stands for a missing row, expert or token.
const NONE = 0xFFFFFFFFu;

#if MAY_MEET_FXC
    var<workgroup> uniform_word: u32;
#end

// Returns `x`, which must be the same in all threads. The whole block must call this. FXC lets a number from memory
// decide whether a barrier is reached only if it has come through shared memory like this.
fn as_uniform(thread: u32, x: u32) -> u32 {
    #if MAY_MEET_FXC
        if thread == 0u {
            uniform_word = x;
        }
        return workgroupUniformLoad(&uniform_word);
    #else
        return x;
    #end
}

fn div_ceil(count: u32, size: u32) -> u32 {
    return (count + size - 1u) / size;
}

// Loads a u32 from the array at an address of the heap.
fn word(address: Address, index: u32) -> u32 {
    return heap[address.x / 4u + index];
}

fn load_float(address: Address, index: u32) -> f32 {
    return bitcast<f32>(word(address, index));
}

// Returns `fallback` if the address is null. It has no branch, which would keep loads from being in flight together.
fn load_float_or(address: Address, index: u32, fallback: f32) -> f32 {
    let is_null = address.x == 0u;
    return select(load_float(address, select(index, 0u, is_null)), fallback, is_null);
}

fn store_float(address: Address, index: u32, x: f32) {
    heap[address.x / 4u + index] = bitcast<u32>(x);
}

// `index` counts vectors of four numbers.
fn load_vector(address: Address, index: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(heap_vectors[address.x / 16u + index]);
}

// Loads four neighbouring numbers of a row, or zeros past its width. The row begins at number `row_start` of the array.
fn load_four(address: Address, row_start: u32, column: u32, width: u32) -> vec4<f32> {
    if ALIGNED == 1u {
        let vector = load_vector(address, (row_start + min(column, width - 4u)) / 4u);
        return select(vector, vec4<f32>(), column >= width);
    }
    if column >= width {
        return vec4<f32>();
    }
    if (row_start | width) % 4u == 0u {
        return load_vector(address, (row_start + column) / 4u);
    }
    return load_four_singly(address, row_start, column, width);
}

// The same through `heap`, one number at a time.
fn load_four_singly(address: Address, row_start: u32, column: u32, width: u32) -> vec4<f32> {
    let indices = min(vec4(column) + vec4(0u, 1u, 2u, 3u), vec4(width - 1u)) + row_start;
    let x = vec4(
        load_float(address, indices.x),
        load_float(address, indices.y),
        load_float(address, indices.z),
        load_float(address, indices.w),
    );
    return select(vec4<f32>(), x, are_within(column, width));
}

// Says which of the four columns from `column` on lie within a row.
fn are_within(column: u32, width: u32) -> vec4<bool> {
    return vec4(column) + vec4(0u, 1u, 2u, 3u) < vec4(width);
}

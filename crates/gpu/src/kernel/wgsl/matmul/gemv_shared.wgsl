// The sizes that follow from the constants of `gemv.wgsl`, and its shared memory.
//
// A group is 32 columns, and an octet is 8. A slab is as many chunks of the input as shared memory holds at a time.

#include "common/norm.wgsl"

// A team is the K_SPLITS warps that share their tiles.
const TEAMS = THREADS / 32u / K_SPLITS;
// The chunks of a tile that a team takes in one turn of the main loop.
const BATCH_CHUNKS = K_SPLITS * STAGES;
const SLAB_CHUNKS = BATCH_CHUNKS * SLAB_BATCHES;
// The two tiles of a pair give one tile of results.
const OUTPUT_TILES = WARP_TILES - PAIRED;
const BLOCK_ROWS = 16u * TEAMS * OUTPUT_TILES;
// With subgroups, the four lanes of a quad add their sums before those go to shared memory.
const THREADS_PER_SUM = 1u + 3u * SUBGROUPS;
const SUMS_PER_TOKEN = THREADS / THREADS_PER_SUM;

const SLAB_OCTETS = TOKENS * INPUT_COPIES * SLAB_CHUNKS * 16u;

// During the main loop this is the slab, as [token][input copy][chunk][octet of a group][group]. A vector is eight
// activations: f16 numbers, or else the high bytes of four 16-bit integers, their low bytes, and the same again.
// Afterwards it holds the threads' sums, as [token][sum]. A vector then has two rows of each of a warp's tiles.
var<workgroup> shared_vectors: array<vec4<u32>, max(max(SLAB_OCTETS, TOKENS * SUMS_PER_TOKEN), THREADS)>;

// For each group of the slab: x is its scale, y the sum of its activations, and w that of their squares. If each 16
// weights have a scale of their own, y and z are the sums of the group's two halves.
// Afterwards each w holds a lane's sum of squares instead, as [token][split][lane of a quad].
var<workgroup> group_stats: array<vec4<f32>, TOKENS * INPUT_COPIES * SLAB_CHUNKS * 4u>;

// This is only used with NORM_FIRST.
var<workgroup> token_norms: array<NormStats, TOKENS>;

// What `shrink.cu` and `expand.cu` share: each row of a stack's results finds its own LoRA of each matrix.
//
// A skill's adapters are one run of 16-byte units, which begins with an entry for each matrix of the model. `down` is
// [rank][columns, up to a multiple of 8] and `up` is [rank / 8][rows][8], both in f16.

// The rank is a multiple of 8, and 0 if there is none.
struct Adapter { const uint4 *down, *up; u32 rank; float factor; };

INLINE u32 all_rows(const Args& a) { return count_of(a.batch, a.count_index) * a.choices; }
INLINE float* middle_of(const Args& a, u32 row) { return a.middle + ((u64)row * gridDim.z + blockIdx.z) * a.rank; }

INLINE Adapter adapter_of(const Args& a, u32 row) {
    const u32 token = row / a.choices;
    const uint4* skill = a.batch.spans[row_at(a.batch, a.count_index != COUNT_OF_TOKENS ? a.batch.outputs[token] : token).span].adapters;
    if (!skill) return {};
    const uint4 entry = skill[a.sides[blockIdx.z].entry + (a.route ? (u32)a.route[row + token * a.choices] : 0)];
    return {skill + entry.x, skill + entry.y, entry.z, __uint_as_float(entry.w)};
}

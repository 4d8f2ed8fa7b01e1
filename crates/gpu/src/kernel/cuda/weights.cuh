// Repacked weights and their decoding into tensor-core operands. `layout.rs` describes and writes the bytes.
//
// A chunk is 16 rows by 128 columns. Lane 4g + t holds columns 32t to 32t + 31 of rows g and g + 8, so it needs one
// scale a row. Product j of a chunk takes columns 32t + 4j to 32t + 4j + 3 from each t; activations are ordered to suit.
//
// A code q in the low bits of an f16 is the subnormal number q · 2^−24, so one multiply-add turns two codes into two
// weights. Each row's scales are raised to near 2^15 for that, and the row's header has the factor that undoes it.

constexpr int FLOATS = 0, ROW = 1, GROUP = 2, WIDE = 3, LADDER = 4, TWO_LEVEL_32 = 5, TWO_LEVEL_16 = 6;

// `a` multiplies the stored scales, or with `b` is the ladder. `factor` multiplies the row's results.
struct __align__(16) Header { float a, b, factor, unused; };
struct Outlier { u32 column; float amount; };

// Where a column's f16 lies in a chunk's 256 bytes of activations or column factors: a lane reads 16 bytes at a time.
INLINE u32 lane_order(u32 column) { return column / 128 * 256 + column % 32 / 8 * 64 + column % 128 / 32 * 16 + column % 8 * 2; }

template <class L> struct Matrix {
    static constexpr int CODE_BYTES = 256 * L::BITS, BYTES = CODE_BYTES + 32 * L::LANE_BYTES + 8 * L::QUAD_BYTES;
    // A chunk in shared memory, with its column factors.
    static constexpr int SLOT = BYTES + (L::COLUMN_FACTORS ? 256 : 0);

    const u8* base;
    u32 tiles, chunks;

    // The low byte of a handle numbers the matrix's layout among the kernel's.
    INLINE Matrix(u64 handle, u32 rows, u32 cols) : base((const u8*)(handle & ~255ull)), tiles((rows + 15) / 16), chunks((cols + 127) / 128) {}
    INLINE const Header* headers(u32 tile) const { return (const Header*)base + 16 * tile; }
    INLINE const u8* factors(u32 chunk) const { return base + 256 * (tiles + chunk); }
    INLINE const u8* chunk(u32 tile, u32 chunk) const {
        return factors(L::COLUMN_FACTORS ? chunks : 0) + (u64)(tile * chunks + chunk) * BYTES;
    }

    // A warp starts copying a chunk into a slot. Each lane's addresses are 16 bytes past those of the lane before.
    INLINE static void fetch(u32 slot, const u8* chunk, const u8* factors) {
        copy_bytes<BYTES, 32>(slot, chunk, threadIdx.x % 32);
        if (L::COLUMN_FACTORS) copy_bytes<256, 32>(slot + BYTES, factors, threadIdx.x % 32);
    }

    // The sum of a row's outliers, each times `x(column)`.
    template <class X> INLINE float outliers(u32 row, X x) const {
        float sum = 0;
        if (L::OUTLIERS) {
            const u32* starts = (const u32*)chunk(tiles, 0);
            const Outlier* entries = (const Outlier*)(starts + 16 * tiles + 2);
            for (u32 i = starts[row]; i < starts[row + 1]; i++) sum = fmaf(entries[i].amount, x(entries[i].column), sum);
        }
        return sum;
    }
};

// One lane's share of a chunk. `r` is 0 for row g and 1 for row g + 8; pair `i` is columns 2i and 2i + 1 of its 32.
template <class L> struct Chunk {
    static constexpr int BITS = L::BITS;
    // Codes of 3, 5 and 6 bits have their high bits in a second plane.
    static constexpr int LOW = BITS == 3 ? 2 : BITS == 5 || BITS == 6 ? 4 : BITS, HIGH = BITS - LOW;

    u32 words[2 * BITS], own[2], quad[2], factors[16];

    INLINE Chunk(const u8* chunk, const u8* column_factors, u32 lane) {
        if constexpr (BITS % 2 == 0) {
            UNROLL for (int v = 0; v < BITS / 2; v++) split(words + 4 * v, ((const uint4*)chunk)[32 * v + lane]);
        } else {
            UNROLL for (int v = 0; v < BITS; v++) split(words + 2 * v, ((const uint2*)chunk)[32 * v + lane]);
        }
        chunk += Matrix<L>::CODE_BYTES;
        read<L::LANE_BYTES>(own, chunk, lane);
        read<L::QUAD_BYTES>(quad, chunk + 32 * L::LANE_BYTES, lane / 4);
        UNROLL for (int v = 0; v < 4; v++) if (L::COLUMN_FACTORS) split(factors + 4 * v, ((const uint4*)column_factors)[4 * v + lane % 4]);
    }

    INLINE static void split(u32* to, uint4 v) { to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w; }
    INLINE static void split(u32* to, uint2 v) { to[0] = v.x, to[1] = v.y; }
    template <int SIZE> INLINE static void read(u32* to, const u8* from, u32 i) {
        if (SIZE == 2) to[0] = ((const u16*)from)[i];
        if (SIZE == 4) to[0] = ((const u32*)from)[i];
        if (SIZE == 8) split(to, ((const uint2*)from)[i]);
    }

    // A byte as a float, by way of the bits of 2^23 + byte.
    INLINE static float byte(u32 word, int i) { return __uint_as_float(__byte_perm(word, 0x4B000000, 0x7650 + i)) - 8388608.0f; }

    // The scale and the minimum of pairs 8 · half to 8 · half + 7.
    INLINE float2 scale(int r, int half, float2 header) const {
        float s = 1, m = 0;
        if (L::SCALES == GROUP) s = unpack(own[0], r), m = L::MINIMA ? unpack(own[1], r) : 0;
        if (L::SCALES == WIDE) s = unpack(quad[0], r);
        if (L::SCALES == LADDER) {
            float rung = byte(own[0], r);
            return {L::ZERO_RUNG && rung == 0 ? 0 : exp2_fast(fmaf(rung, header.y, header.x)), 0};
        }
        if (L::SCALES == TWO_LEVEL_32) {
            s = unpack(quad[0], r) * (byte(own[0], r) - 128);
            if (L::MINIMA) m = -unpack(quad[1], r) * byte(own[0], 2 + r);
        }
        if (L::SCALES == TWO_LEVEL_16) {
            s = unpack(quad[0], r) * (L::MINIMA ? byte(own[0] & 0x0F0F0F0F, 2 * half + r) : byte(own[0], 2 * half + r) - 128);
            if (L::MINIMA) m = -unpack(quad[1], r) * byte(own[0] >> 4 & 0x0F0F0F0F, 2 * half + r);
        }
        return {s * header.x, m * header.x};
    }

    // The bit at which `codes` leaves pair i. Those that already lie in an f16's mantissa need no shift.
    INLINE static constexpr int place(int i) { return HIGH || L::TABLED ? 0 : i * LOW % 8; }

    INLINE u32 codes(int r, int i) const {
        const u32 word = words[r * BITS + i * LOW / 16];
        if (L::SCALES == FLOATS) return word;
        if (L::TABLED) {
            u32 levels[2];
            UNROLL for (int odd = 0; odd < 2; odd++) {
                u32 nibbles = word >> 16 * odd, low = nibbles & 0x7777;
                levels[odd] = __byte_perm(__byte_perm(L::T0, L::T1, low), __byte_perm(L::T2, L::T3, low), 0x3210 | (nibbles & 0x8888) >> 1);
            }
            return __byte_perm(levels[0], levels[1], i % 4 * 0x101 + 0x400) & 0x00FF00FF;
        }
        u32 codes = word >> (i * LOW % 16 - place(i)) & ((1u << LOW) - 1) * 0x10001 << place(i);
        if (HIGH) {
            const u32 high = words[r * BITS + LOW + i * HIGH / 16];
            const int by = i * HIGH % 16 - LOW;
            codes |= (by < 0 ? high << -by : high >> by) & ((1u << HIGH) - 1) * 0x10001 << LOW;
        }
        return codes;
    }

    // For integer products: four codes times 2^RAISED, a byte each, of which a row has eight sets. They are two pairs
    // interleaved: APART columns from one another if they can be MASKED out of a word, and else neighbours.
    static constexpr bool MASKED = BITS < 8 && !HIGH && !L::TABLED;
    static constexpr int APART = MASKED ? 16 / BITS : 4, RAISED = MASKED ? 8 - BITS : 0;

    INLINE u32 bytes(int r, int i) const {
        if constexpr (MASKED) return words[r * BITS + i * BITS / 8] << (RAISED - i * BITS % 8) & (((1u << BITS) - 1) << RAISED) * 0x01010101;
        return BITS == 8 ? words[r * BITS + i] : codes(r, 2 * i) + 256 * codes(r, 2 * i + 1);
    }

    INLINE static u32 twice(float x) { return pack(x, x); }
    INLINE static constexpr u32 powers(int e) { return (15 + e) * 0x04000400; }

    // The left operand of product j, for rows with these headers.
    INLINE void operand(u32 (&a)[4], int j, const float2 (&headers)[2]) const {
        UNROLL for (int n = 0; n < 4; n++) {
            const int r = n % 2, i = 2 * j + n / 2;
            if (L::SCALES == FLOATS) {
                a[n] = codes(r, i);
                continue;
            }
            const float2 s = scale(r, i / 8, headers[r]);
            if (L::MINIMA || L::OFFSET == 1.5f) {
                // Here the offset times the scale would round, and alike for a whole group. So the codes are centred first.
                constexpr float CENTRE = ((1 << BITS) - 1) / 2.0f;
                const u32 centred = fma_pairs(codes(r, i), powers(14 - place(i)), twice(-CENTRE * 0x1p-10f));
                a[n] = fma_pairs(centred, twice(s.x * 0x1p-14f), twice(fmaf(s.x, CENTRE - L::OFFSET, s.y) * 0x1p-24f));
            } else {
                a[n] = fma_pairs(codes(r, i), place(i) ? mul_pairs(twice(s.x), powers(-place(i))) : twice(s.x), twice(s.x * (-L::OFFSET * 0x1p-24f)));
            }
            if (L::COLUMN_FACTORS) a[n] = mul_pairs(a[n], factors[i]);
        }
    }
};

// Adding −0 changes no bit.
INLINE float addend(const Part& part, int side, u32 at) { return part.addends[side] ? part.addends[side][at] : -0.0f; }

INLINE const Part& part_of(const Part (&parts)[MAX_PARTS], u32 block) {
    u32 index = 0;
    UNROLL for (int i = 1; i < MAX_PARTS; i++) index += parts[i].first_block <= block;
    return parts[index];
}

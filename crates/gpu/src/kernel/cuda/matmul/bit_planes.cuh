// Turns the bit planes of rows that differ in width into ordinary 8-bit codes. `bit_planes.rs` describes the bytes.

#include "common/math.cuh"

// Swaps bit b of each byte of word w with bit w of that byte of word b.
INLINE void transpose_bits(u32* words) {
    UNROLL
    for (int distance = 1; distance < 8; distance *= 2) {
        const u32 mask = distance == 1 ? 0x55555555 : distance == 2 ? 0x33333333 : 0x0F0F0F0F;
        UNROLL
        for (int pair = 0; pair < 4; pair++) {
            const int i = pair / distance * distance + pair;
            const u32 low = words[i];
            const u32 high = words[i + distance];
            words[i] = select_bits(mask, low, high << distance);
            words[i + distance] = select_bits(mask, low >> distance, high);
        }
    }
}

// Writes the 8 words of codes of each of a lane's two rows. The y of a row's header has the places of its extra planes.
INLINE void load_bit_planes(u32* words, const u8* chunk, const float2 (&headers)[2], u32 lane) {
    u32 common_planes[6];
    UNROLL
    for (int i = 0; i < 3; i++) {
        copy_words(common_planes + 2 * i, ((const uint2*)chunk)[32 * i + lane]);
    }
    UNROLL
    for (int r = 0; r < 2; r++) {
        u32* planes = words + 8 * r;
        auto place = [&](int index) { return __byte_perm(__float_as_uint(headers[r].y), 0, 0x4440 + index); };
        UNROLL
        for (int i = 0; i < 3; i++) {
            planes[5 + i] = common_planes[3 * r + i];
            planes[4 - i] = place(i) ? *(const u32*)(chunk + 4 * (lane % 4) + 16 * place(i)) : 0;
        }
        copy_words(planes, place(3) ? *(const uint2*)(chunk + 8 * (lane % 4) + 16 * place(3)) : uint2{0, 0});
        transpose_bits(planes);
    }
}

// Turns a lane's fragment into codes, scales and weights. One shift and mask gives four neighbouring codes, a byte
// each. A weight is `scale · (code − offset) + minimum`.
//
// Constants, beside those of `weights.wgsl`:
//   F16_WEIGHTS       whether the weights are f16, and not codes
//   FP8_WEIGHTS       whether the codes are E4M3 floats. They have no offset, and never meet integer activations.
//   SCALES            one of the SCALES_ constants below
//   SUB_BLOCK_SCALES  whether each 16 weights have a scale of their own
//   LOW_BITS          the bits of a code that lie in its first plane of words
//   HIGH_BITS         the rest, which codes of 3, 5 and 6 bits have in words of their own
//   TWICE_OFFSET      twice the offset, which may be a half
//   MINIMA            whether groups have a minimum, which may come from a zero point
//   REBASED           whether codes of 8 bits were stored with no offset, so that their minimum must undo one of 128
//   ZERO_RUNG         whether rung 0 of a ladder stands for a scale of 0
//   TABLED            whether a code is first looked up in the 16 bytes of TABLE_0 to TABLE_3

#include "matmul/weights.wgsl"
#if GRID
    #include "matmul/grid.wgsl"
#end
#if SYMBOL_BITS
    #include "matmul/trellis.wgsl"
#end

// How a layout stores its scales. The numbers are those of `ScaleKind` in Rust. With 0 the weights are f16, and with 1
// there is only the row's scale, in its header.
const SCALES_GROUP = 2u;  // An f16 for each 32 columns.
const SCALES_WIDE = 3u;  // An f16 for each 128 columns.
const SCALES_LADDER = 4u;  // A byte for each 32 columns, the rung, which goes into the exponent.
const SCALES_TWO_LEVEL_32 = 5u;  // An f16 times an integer for each 32 columns, as in Q4_K.
const SCALES_TWO_LEVEL_16 = 6u;  // An f16 times an integer for each 16 columns, as in Q6_K.
const SCALES_GROUP_64 = 7u;  // An f16 for each 64 columns.
const SCALES_E4M3 = 8u;  // An unsigned 8-bit float for each 16 columns, as in NVFP4.
// The IQ types have 9 and 10: an f16 times an odd integer for each 32 or 16 columns.
const SCALES_ODD_STEPS_32 = 9u;

const FLOAT_WEIGHTS = F16_WEIGHTS == 1u || FP8_WEIGHTS == 1u;
// The integer dot products take signed bytes, so codes that fill a byte have their offset of 128 subtracted beforehand.
// Those of a trellis are under 128.
const SIGNED_CODES = (BITS == 8u && SYMBOL_BITS == 0u) || TABLED == 1u;
// What is still to be subtracted from the bytes of `four_codes`.
const CODE_OFFSET = select(f32(TWICE_OFFSET) / 2.0, 0.0, SIGNED_CODES);
// What is still to be subtracted from the floats of `four_levels`.
const HALF_OFFSET = f32(TWICE_OFFSET % 2u) * 0.5;
// Multiplies the z of a row's header. For integer codes that includes a factor of 2^24, which only CUDA needs.
const HEADER_UNIT = select(1.0 / 16777216.0, 1.0, FLOAT_WEIGHTS);

fn byte_of(bytes: u32, index: u32) -> f32 {
    return f32((bytes >> (8u * index)) & 255u);
}

// Returns the scale and the minimum of 16 columns: the lane's first if `sub_block` is 0, and its last if that is 1.
// `header` is the x and y of the row's. Signed bytes are stored plus 128.
fn scale_and_minimum(fragment: FragmentPointer, half: u32, sub_block: u32, header: vec2<f32>) -> vec2<f32> {
    let lane_scales = (*fragment).lane_scales;
    let quad_scale = unpack2x16float((*fragment).quad_scales.x)[half];
    let quad_minimum = -unpack2x16float((*fragment).quad_scales.y)[half];
    let wide = vec2(quad_scale, quad_minimum);
    var result = vec2(1.0, 0.0);
    if SCALES == SCALES_GROUP {
        result = vec2(unpack2x16float(lane_scales.x)[half], unpack2x16float(lane_scales.y)[half]);
    }
    if SCALES == SCALES_WIDE || SCALES == SCALES_GROUP_64 {
        result = vec2(quad_scale, -quad_minimum);
    }
    if SCALES == SCALES_E4M3 {
        // The header makes up for the different bias of an f16's exponent.
        result.x = unpack2x16float(((lane_scales.x >> (16u * sub_block + 8u * half)) & 127u) << 7u).x;
    }
    #if GRID
        if SCALES >= SCALES_ODD_STEPS_32 {
            result.x = quad_scale * f32(2u * grid_sub_scale(fragment, half, sub_block * SUB_BLOCK_SCALES) + 1u);
        }
    #end
    if SCALES == SCALES_LADDER {
        let rung = byte_of(lane_scales.x, half);
        return vec2(select(exp2(fma(rung, header.y, header.x)), 0.0, ZERO_RUNG == 1u && rung == 0.0), 0.0);
    }
    if SCALES == SCALES_TWO_LEVEL_32 {
        result = wide * vec2(byte_of(lane_scales.x, half) - 128.0, byte_of(lane_scales.x, 2u + half));
    }
    if SCALES == SCALES_TWO_LEVEL_16 && MINIMA == 0u {
        result.x = wide.x * (byte_of(lane_scales.x, 2u * sub_block + half) - 128.0);
    }
    if SCALES == SCALES_TWO_LEVEL_16 && MINIMA == 1u {
        // Each byte has a scale in its low four bits, and a minimum in its high four.
        let scale = byte_of(lane_scales.x & 0x0F0F0F0Fu, 2u * sub_block + half);
        let minimum = byte_of((lane_scales.x >> 4u) & 0x0F0F0F0Fu, 2u * sub_block + half);
        result = wide * vec2(scale, minimum);
    }
    #if ZERO_POINTS
        result.y = -result.x * byte_of((*fragment).zero_points, half);
    #end
    #if REBASED
        result.y = fma(result.x, 128.0, result.y);
    #end
    return vec2(result.x * header.x, select(0.0, result.y * header.x, MINIMA == 1u));
}

#if !F16_WEIGHTS
    // Returns the table's byte for the low four bits of `code`.
    fn look_up(code: u32) -> u32 {
        let is_upper = (code & 8u) != 0u;
        let even_word = select(TABLE_0, TABLE_2, is_upper);
        let odd_word = select(TABLE_1, TABLE_3, is_upper);
        return (select(even_word, odd_word, (code & 4u) != 0u) >> (code % 4u * 8u)) & 255u;
    }

    // Returns the codes of the lane's columns 4j to 4j + 3, as signed bytes that still include CODE_OFFSET.
    fn four_codes(fragment: FragmentPointer, half: u32, j: u32) -> u32 {
        #if LANE_WORDS
            #if GRID
                return four_grid_levels(fragment, half, j);
            #else
                return four_trellis_codes(fragment, half, j);
            #end
        #else
            #if BIT_PLANES
                let codes = four_plane_codes(fragment, half, j);
            #else
                const LOW_MASK = 0x01010101u * ((1u << LOW_BITS) - 1u);
                var codes = ((*fragment).words[half * BITS + j * LOW_BITS / 8u] >> (j * LOW_BITS % 8u)) & LOW_MASK;
            #end
            #if HIGH_BITS
                const HIGH_MASK = 0x01010101u * ((1u << HIGH_BITS) - 1u);
                let high_word = (*fragment).words[half * BITS + LOW_BITS + j * HIGH_BITS / 8u];
                codes |= ((high_word >> (j * HIGH_BITS % 8u)) & HIGH_MASK) << LOW_BITS;
            #end
            #if TABLED
                codes = look_up(codes)
                    | (look_up(codes >> 8u) << 8u)
                    | (look_up(codes >> 16u) << 16u)
                    | (look_up(codes >> 24u) << 24u);
            #end
            return select(codes, codes ^ 0x80808080u, SIGNED_CODES);
        #end
    }

    // Returns the codes of the same columns as they are stored, 16 bits each: those of 4j and 4j + 2 in x, and the
    // others in y.
    fn code_pairs(fragment: FragmentPointer, half: u32, j: u32) -> vec2<u32> {
        if HIGH_BITS + TABLED + GRID + SYMBOL_BITS + BIT_PLANES == 0u {
            let word = (*fragment).words[half * BITS + j * BITS / 8u];
            return (vec2(word) >> (vec2(0u, 8u) + j * BITS % 8u)) & vec2(0x00010001u * ((1u << BITS) - 1u));
        }
        let codes = four_codes(fragment, half, j) ^ select(0u, 0x80808080u, SIGNED_CODES);
        return vec2(codes, codes >> 8u) & vec2(0x00FF00FFu);
    }

    // Returns the codes of the same columns as floats, less the offset's whole part.
    fn four_levels(fragment: FragmentPointer, half: u32, j: u32) -> vec4<f32> {
        let unsigned_codes = four_codes(fragment, half, j) ^ select(0u, 0x80808080u, SIGNED_CODES);
        #if FP8_WEIGHTS
            // A code's bits move into an f16. The header makes up for the different bias of that one's exponent.
            let even_and_odd = vec2(unsigned_codes << 8u, unsigned_codes);
            let halves = (even_and_odd & vec2(0x80008000u)) | ((even_and_odd >> vec2(1u)) & vec2(0x3F803F80u));
            return unpack_halves(halves.x, halves.y).xzyw;
        #else
            let bytes = (vec4(unsigned_codes) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
            // A byte becomes a float by way of the bits of 2^23 + byte.
            return bitcast<vec4<f32>>(bytes | vec4(0x4B000000u)) - (8388608.0 + f32(TWICE_OFFSET / 2u));
        #end
    }
#end

// Returns the weights of the lane's columns 4j to 4j + 3, without their column factors and the z of their row's header.
fn dequantize_four(fragment: FragmentPointer, half: u32, j: u32, header: vec2<f32>) -> vec4<f32> {
    #if F16_WEIGHTS
        return unpack_halves((*fragment).words[16u * half + 2u * j], (*fragment).words[16u * half + 2u * j + 1u]);
    #else
        let scaling = scale_and_minimum(fragment, half, j / 4u, header);
        return fma(four_levels(fragment, half, j), vec4(scaling.x), vec4(scaling.y - HALF_OFFSET * scaling.x));
    #end
}

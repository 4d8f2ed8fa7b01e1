// Repacked weights. `layout.rs` describes the bytes.
//
// A chunk is 16 rows by 128 columns. Lane 4g + t holds columns 32t to 32t + 31 of rows g (r = 0) and g + 8 (r = 1), and
// one shift and mask gives it four neighbouring codes, a byte each.

@group(0) @binding(3) var<storage, read> first_bank: array<vec4<u32>>;
@group(0) @binding(4) var<storage, read> second_bank: array<vec4<u32>>;

// `base` counts vectors within the bank of that `side`.
struct Matrix { side: u32, base: u32, tiles: u32, chunks: u32 }
struct Chunk { words: array<u32, 2u * BITS>, own: vec2<u32>, quad: vec2<u32> }

// Bytes are signed in the dot products, so codes of 8 bits are taken less 128.
const SIGNED = BITS == 8u || TABLED == 1u;
const OFFSET = select(f32(TWICE_OFFSET) / 2.0, 0.0, SIGNED);
// What a header's factor lacks for integer codes.
const UNIT = select(1.0 / 16777216.0, 1.0, FLOATS == 1u);

// The low byte of a handle numbers the matrix's layout.
fn matrix_at(side: u32, address: Address, rows: u32, cols: u32) -> Matrix {
    return Matrix(side, address.x / 256u * 16u, blocks_of(rows, 16u), blocks_of(cols, 128u));
}

fn stored(m: Matrix, i: u32) -> vec4<u32> {
    if m.side == 0u { return first_bank[m.base + i]; }
    return second_bank[m.base + i];
}

// Word `i` after vector `at`.
fn stored_word(m: Matrix, at: u32, i: u32) -> u32 {
    if m.side == 0u { return first_bank[m.base + at + i / 4u][i % 4u]; }
    return second_bank[m.base + at + i / 4u][i % 4u];
}

// x multiplies the stored scales, or with y is the ladder. z multiplies the row's results.
fn header_of(m: Matrix, row: u32) -> vec4<f32> { return bitcast<vec4<f32>>(stored(m, row)); }

fn four_halves(low: u32, high: u32) -> vec4<f32> { return vec4(unpack2x16float(low), unpack2x16float(high)); }

fn column_factors(m: Matrix, column: u32) -> vec4<f32> {
    return four_halves(stored_word(m, 16u * m.tiles, column / 2u), stored_word(m, 16u * m.tiles, column / 2u + 1u));
}

// Those of eight columns, as f16.
fn column_octet(m: Matrix, column: u32) -> vec4<u32> { return stored(m, 16u * m.tiles + column / 8u); }

fn chunk_start(m: Matrix, tile: u32, chunk: u32) -> u32 {
    return 16u * (m.tiles + COLUMN_FACTORS * m.chunks) + (tile * m.chunks + chunk) * CHUNK_VECTORS;
}

fn read_scales(m: Matrix, at: u32, size: u32, i: u32) -> vec2<u32> {
    if size == 0u { return vec2<u32>(); }
    if size == 2u { return vec2(stored_word(m, at, i / 2u) >> (i % 2u * 16u), 0u); }
    if size == 4u { return vec2(stored_word(m, at, i), 0u); }
    return vec2(stored_word(m, at, 2u * i), stored_word(m, at, 2u * i + 1u));
}

fn load_chunk(m: Matrix, tile: u32, chunk: u32, lane: u32) -> Chunk {
    let at = chunk_start(m, tile, chunk);
    var c: Chunk;
#if ODD_BITS
#for v BITS
    c.words[2 * $v] = stored_word(m, at + 16u * $v, 2u * lane);
    c.words[2 * $v + 1] = stored_word(m, at + 16u * $v, 2u * lane + 1u);
#end
#else
#for v HALF_BITS
    let words_$v = stored(m, at + 32u * $v + lane);
#for i 4
    c.words[4 * $v + $i] = words_$v[$i];
#end
#end
#end
    c.own = read_scales(m, at + 16u * BITS, LANE_BYTES, lane);
    c.quad = read_scales(m, at + 16u * BITS + 2u * LANE_BYTES, QUAD_BYTES, lane / 4u);
    return c;
}

fn byte_of(x: u32, i: u32) -> f32 { return f32((x >> (8u * i)) & 255u); }

// The scale and the minimum of the lane's first (`second` = 0) or last 16 columns.
fn scale_of(c: ptr<function, Chunk>, r: u32, second: u32, header: vec2<f32>) -> vec2<f32> {
    let own = (*c).own;
    let wide = vec2(unpack2x16float((*c).quad.x)[r], -unpack2x16float((*c).quad.y)[r]);
    var s = vec2(1.0, 0.0);
    if SCALES == 2u { s = vec2(unpack2x16float(own.x)[r], unpack2x16float(own.y)[r]); }
    if SCALES == 3u { s.x = wide.x; }
    if SCALES == 4u {
        let rung = byte_of(own.x, r);
        return vec2(select(exp2(fma(rung, header.y, header.x)), 0.0, ZERO_RUNG == 1u && rung == 0.0), 0.0);
    }
    if SCALES == 5u { s = wide * vec2(byte_of(own.x, r) - 128.0, byte_of(own.x, 2u + r)); }
    if SCALES == 6u && MINIMA == 0u { s.x = wide.x * (byte_of(own.x, 2u * second + r) - 128.0); }
    if SCALES == 6u && MINIMA == 1u {
        s = wide * vec2(byte_of(own.x & 0x0F0F0F0Fu, 2u * second + r), byte_of((own.x >> 4u) & 0x0F0F0F0Fu, 2u * second + r));
    }
    return vec2(s.x * header.x, select(0.0, s.y * header.x, MINIMA == 1u));
}

#if !FLOATS
fn look_up(code: u32) -> u32 {
    let upper = (code & 8u) != 0u;
    return (select(select(T0, T2, upper), select(T1, T3, upper), (code & 4u) != 0u) >> (code % 4u * 8u)) & 255u;
}

// Columns 4j to 4j + 3, as signed bytes from which OFFSET is still to be taken.
fn codes_of(c: ptr<function, Chunk>, r: u32, j: u32) -> u32 {
    var codes = ((*c).words[r * BITS + j * LOW / 8u] >> (j * LOW % 8u)) & (0x01010101u * ((1u << LOW) - 1u));
#if HIGH
    codes |= (((*c).words[r * BITS + LOW + j * HIGH / 8u] >> (j * HIGH % 8u)) & (0x01010101u * ((1u << HIGH) - 1u))) << LOW;
#end
#if TABLED
    codes = look_up(codes) | (look_up(codes >> 8u) << 8u) | (look_up(codes >> 16u) << 16u) | (look_up(codes >> 24u) << 24u);
#end
    return select(codes, codes ^ 0x80808080u, SIGNED);
}
#end

// Columns 4j to 4j + 3, but for their column factors and their row's factor.
fn weights_of(c: ptr<function, Chunk>, r: u32, j: u32, header: vec2<f32>) -> vec4<f32> {
#if FLOATS
    return four_halves((*c).words[16u * r + 2u * j], (*c).words[16u * r + 2u * j + 1u]);
#else
    // A byte becomes a float by way of the bits of 2^23 + byte.
    let bytes = (vec4(codes_of(c, r, j) ^ select(0u, 0x80808080u, SIGNED)) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    let levels = bitcast<vec4<f32>>(bytes | vec4(0x4B000000u)) - (8388608.0 + f32(TWICE_OFFSET / 2u));
    let s = scale_of(c, r, j / 4u, header);
    return fma(levels, vec4(s.x), vec4(s.y - f32(TWICE_OFFSET % 2u) * 0.5 * s.x));
#end
}

// A row's outliers are entries x to y − 1.
fn outliers_of(m: Matrix, row: u32) -> vec2<u32> {
    if OUTLIERS == 0u { return vec2<u32>(); }
    return vec2(stored_word(m, chunk_start(m, m.tiles, 0u), row), stored_word(m, chunk_start(m, m.tiles, 0u), row + 1u));
}

struct Outlier { column: u32, amount: f32 }

fn outlier_at(m: Matrix, i: u32) -> Outlier {
    let at = chunk_start(m, m.tiles, 0u) + 4u * m.tiles;
    return Outlier(stored_word(m, at, 2u * i + 2u), bitcast<f32>(stored_word(m, at, 2u * i + 3u)));
}

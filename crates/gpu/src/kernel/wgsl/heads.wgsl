// Queries, keys and values on their way into attention, and the cache that holds the last two.
//
// A head's share of a page is its keys as [piece of 16 bytes][64 positions], its values as [position][dimension], and a
// scale for each key and each value. Vectors are f16 within ±256, so they cannot overflow, or with BYTE_CACHE whole
// 127ths of their peak. What is stored is always finite, and the scale of a vector that was not is NaN.

@group(0) @binding(5) var<storage, read_write> cache: array<u32>;
@group(0) @binding(6) var<storage, read_write> cache_vectors: array<vec4<u32>>;

const PAGE = 64u;
const QUADS = PADDED / 4u;
const VECTOR_WORDS = PADDED / (2u + 2u * BYTE_CACHE);
const VALUES = PAGE * VECTOR_WORDS;
const SCALES = 2u * VALUES;
const TEAM = 16u;

var<workgroup> heads: array<vec4<f32>, ITEMS * QUADS>;
var<workgroup> team_sums: array<vec2<f32>, THREADS>;
var<workgroup> team_peaks: array<u32, THREADS>;

// The first word of a head's share of the page that holds a position.
fn page_start(span: Span, kv_head: u32, position: u32) -> u32 {
    let page = word(a.batch.words, select(span.block_table, span.window_block_table, a.kv_cache.windowed == 1u) + 2u * (position / PAGE));
    return page * (a.kv_cache.page_bytes.x / 4u) + kv_head * (SCALES + 2u * PAGE);
}

// Four dimensions of a head as they are, and what normalises them.
struct Raw { x: vec4<f32>, gain: vec4<f32>, bias: vec4<f32> }

fn gather(at: Address, start: u32, d: vec4<u32>, otherwise: f32) -> vec4<f32> {
#if ALIGNED
    return select(vector_at(at, select((start + d.x) / 4u, 0u, at.x == 0u)), vec4(otherwise), at.x == 0u);
#else
    return vec4(float_or(at, start + d.x, otherwise), float_or(at, start + d.y, otherwise), float_or(at, start + d.z, otherwise), float_or(at, start + d.w, otherwise));
#end
}

fn raw_at(source: HeadSource, start: u32, d: vec4<u32>) -> Raw {
    return Raw(gather(source.x, start, d, 0.0), gather(source.norm.weight, 0u, d, 1.0), gather(source.norm.bias, 0u, d, 0.0));
}

fn normed(raw: Raw, found: vec2<f32>) -> vec4<f32> { return fma((raw.x - found.x) * found.y, raw.gain, raw.bias); }

// Each of the first ITEMS teams of threads puts a head, which begins at `start`, in its place in `heads`.
fn load_heads(thread: u32, source: HeadSource, row: u32, start: u32) {
    let item = thread / TEAM;
    var sums = vec2<f32>();
#for i ROUNDS
    let first_$i = 4u * (thread % TEAM + $i * TEAM);
    let real_$i = within(first_$i, HEAD_DIM);
    let d_$i = select(vec4(0u, 1u, 2u, 3u) % HEAD_DIM, vec4(first_$i) + vec4(0u, 1u, 2u, 3u), real_$i);
    let turned_$i = (d_$i < vec4(2u * HALF)) & vec4(source.cos_sin.x != 0u);
    let second_$i = d_$i >= vec4(HALF);
    let pair_$i = 2u * (row * HALF + select(d_$i, d_$i - HALF, second_$i)) * vec4<u32>(turned_$i);
    let own_$i = raw_at(source, start, d_$i);
    let other_$i = raw_at(source, start, select(d_$i, select(d_$i + HALF, d_$i - HALF, second_$i), turned_$i));
#if ALIGNED
    let turns_$i = array(vector_at(source.cos_sin, pair_$i.x / 4u), vector_at(source.cos_sin, pair_$i.x / 4u + 1u));
    let cosines_$i = vec4(turns_$i[0].xz, turns_$i[1].xz);
    let sines_$i = vec4(turns_$i[0].yw, turns_$i[1].yw);
#else
    let cosines_$i = gather(source.cos_sin, 0u, pair_$i, 1.0);
    let sines_$i = gather(source.cos_sin, 1u, pair_$i, 0.0);
#end
    let x_$i = select(vec4<f32>(), own_$i.x, real_$i);
    sums += vec2(add_up(x_$i), dot(x_$i, x_$i));
#end
    team_sums[thread] = sums;
    workgroupBarrier();
    var peak = 0u;
    if item < ITEMS {
        sums = vec2<f32>();
        for (var i = 0u; i < TEAM; i++) { sums += team_sums[item * TEAM + i]; }
        let mean = select(0.0, sums.x / f32(HEAD_DIM), source.norm.kind == LAYER);
        let factor = inverseSqrt(max(sums.y / f32(HEAD_DIM) - mean * mean, 0.0) + source.norm.epsilon);
        let found = vec2(mean, select(factor, 1.0, source.norm.kind == NO_NORM));
#for i ROUNDS
        if first_$i < PADDED {
            let plain = normed(own_$i, found);
            let rotated = fma(plain, cosines_$i, normed(other_$i, found) * select(-sines_$i, sines_$i, second_$i));
            let x = select(vec4<f32>(), select(plain, rotated, turned_$i), real_$i);
            heads[item * QUADS + first_$i / 4u] = x;
            peak = max(peak, magnitude(x));
        }
#end
    }
    team_peaks[thread] = peak;
    workgroupBarrier();
}

// An even team stores its head as a key, and an odd one as a value.
fn store_entry(thread: u32, page: u32, slot: u32) {
    let item = thread / TEAM;
    var peak = 0u;
    for (var i = 0u; i < TEAM; i++) { peak = max(peak, team_peaks[item * TEAM + i]); }
    peak = select(peak & INFINITE, peak, BYTE_CACHE == 1u || peak >= INFINITE);
    let top = f32(128u - BYTE_CACHE);
    let factor = lift(peak, top);
    for (var piece = thread % TEAM; piece < VECTOR_WORDS / 4u; piece += TEAM) {
#if BYTE_CACHE
#for i 4
        let word_$i = pack4x8snorm(round(heads[item * QUADS + 4u * piece + $i] * factor) / top);
#end
        let packed = vec4(word_0, word_1, word_2, word_3);
#else
        let low = heads[item * QUADS + 2u * piece] * factor;
        let high = heads[item * QUADS + 2u * piece + 1u] * factor;
        let packed = vec4(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
#end
        let x = select(vec4<u32>(), packed, peak < INFINITE);
        if item % 2u == 0u {
            cache_vectors[page / 4u + piece * PAGE + slot] = x;
        } else {
#for i 4
            cache[page + VALUES + slot * VECTOR_WORDS + 4u * piece + $i] = x[$i];
#end
        }
    }
    if thread % TEAM == 0u { cache[page + SCALES + item % 2u * PAGE + slot] = bitcast<u32>(bitcast<f32>(peak) / top); }
}

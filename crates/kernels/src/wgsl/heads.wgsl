// Queries, keys and values on their way into attention, and the cache that holds the last two.
//
// A head's share of a page is its keys as [8 dimensions][64 positions], its values as [position][dimension], and a
// scale for each key and each value. Vectors are f16 within ±256, so they cannot overflow; what is stored is always
// finite, and the scale of a vector that was not is NaN.

@group(0) @binding(5) var<storage, read_write> cache: array<u32>;
@group(0) @binding(6) var<storage, read_write> cache_vectors: array<vec4<u32>>;

const PAGE = 64u;
const QUADS = PADDED / 4u;
const VALUES = 32u * PADDED;
const SCALES = 64u * PADDED;
const TEAM = 16u;

var<workgroup> heads: array<vec4<f32>, ITEMS * QUADS>;
var<workgroup> team_sums: array<vec2<f32>, THREADS>;
var<workgroup> team_peaks: array<u32, THREADS>;

// The first word of a head's share of the page that holds a position.
fn page_start(span: Span, kv_head: u32, position: u32) -> u32 {
    let page = word(a.frame.words, select(span.tables.x, span.tables.y, a.windowed == 1u) + 2u * (position / PAGE));
    return page * (a.page_bytes.x / 4u) + kv_head * (SCALES + 2u * PAGE);
}

fn normed(source: Source, start: u32, d: u32, found: vec2<f32>) -> f32 {
    return fma((float_at(source.x, start + d) - found.x) * found.y, float_or(source.norm.gain, d, 1.0), float_or(source.norm.bias, d, 0.0));
}

fn rotated(source: Source, row: u32, start: u32, d: u32, found: vec2<f32>) -> f32 {
    if d >= HEAD_DIM { return 0.0; }
    let x = normed(source, start, d, found);
    if d >= 2u * HALF || source.turns.x == 0u { return x; }
    let pair = select(d, d - HALF, d >= HALF);
    let other = normed(source, start, select(d + HALF, pair, d >= HALF), found) * select(-1.0, 1.0, d >= HALF);
    return fma(x, float_at(source.turns, 2u * (row * HALF + pair)), other * float_at(source.turns, 2u * (row * HALF + pair) + 1u));
}

// Each of the first ITEMS teams of threads puts a head, which begins at `start`, in its place in `heads`.
fn load_heads(thread: u32, source: Source, row: u32, start: u32) {
    let item = thread / TEAM;
    var sums = vec2<f32>();
    if item < ITEMS {
#for i ROUNDS
        {
            let x = read_four(source.x, start, 4u * (thread % TEAM + $i * TEAM), HEAD_DIM);
            sums += vec2(add_up(x), dot(x, x));
        }
#end
    }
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
        if thread % TEAM + $i * TEAM < QUADS {
            let d = 4u * (thread % TEAM + $i * TEAM);
            let x = vec4(rotated(source, row, start, d, found), rotated(source, row, start, d + 1u, found),
                rotated(source, row, start, d + 2u, found), rotated(source, row, start, d + 3u, found));
            heads[item * QUADS + d / 4u] = x;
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
    peak = select(peak & INFINITE, peak, peak >= INFINITE);
    let factor = lift(peak, 128.0);
    for (var octet = thread % TEAM; octet < PADDED / 8u; octet += TEAM) {
        let low = heads[item * QUADS + 2u * octet] * factor;
        let high = heads[item * QUADS + 2u * octet + 1u] * factor;
        let packed = vec4(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
        let x = select(vec4<u32>(), packed, peak < INFINITE);
        if item % 2u == 0u {
            cache_vectors[page / 4u + octet * PAGE + slot] = x;
        } else {
#for i 4
            cache[page + VALUES + slot * (PADDED / 2u) + 4u * octet + $i] = x[$i];
#end
        }
    }
    if thread % TEAM == 0u { cache[page + SCALES + item % 2u * PAGE + slot] = bitcast<u32>(bitcast<f32>(peak) / 128.0); }
}

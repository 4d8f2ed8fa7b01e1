// Matrices of one layout times TOKENS rows, with their norm before and the epilogue after.
//
// Grid: x runs over the parts' tiles, y over blocks of rows, z over the chosen experts. SPLITS warps of 32 threads share
// TILES tiles (in a pair, the same tile of each matrix) and take their chunks in turn. A thread fetches
// STEPS chunks ahead. The activations go by in slabs, which the block rounds to 16 bits with a scale for each 32; their
// high and low bytes then meet the codes in integer dot products.
// Order: a lane sums its groups in turn, then the lanes of a row are added, warp by warp. TOKENS has no part in it.

struct Args {
    frame: Frame,
    x: Address,
    route: Address,
    width: u32,
    of_outputs: u32,
    copies: u32,  // the output rows that read one input row
    top_k: u32,
    layout_index: u32,
    first_bank: u32,
    second_bank: u32,
    @align(16) norm: Norm,
    @align(16) parts: array<Part, 8>,
}

const TEAMS = THREADS / 32u / SPLITS;
const BATCH = SPLITS * STEPS;
const SLAB = BATCH * BATCHES;
const OUTPUTS = TILES - PAIRED;
// Subgroups add up each four threads' sums beforehand.
const STRIDE = 1u + 3u * SUBGROUPS;

// Of each chunk, as [octet of a group][group]: eight activations as f16 or as (high, low, high, low) bytes.
var<workgroup> inputs: array<vec4<u32>, INPUTS * TOKENS * SLAB * 16u>;
// Of each group: the scale, and the totals of its halves.
var<workgroup> groups: array<vec4<f32>, INPUTS * TOKENS * SLAB * 4u>;
// Each thread's sums, two rows of each tile; and with a norm that waits, its sum of squares.
var<workgroup> partial: array<vec4<f32>, THREADS>;
var<workgroup> partial_squares: array<f32, THREADS>;

struct Octet { low: vec4<f32>, high: vec4<f32>, squares: f32 }

fn read_octet(m: Matrix, start: u32, column: u32, width: u32, found: vec2<f32>) -> Octet {
    var x = Octet(read_four(a.x, start, column, width), read_four(a.x, start, column + 4u, width), 0.0);
#if NORM_WAITS
    x = Octet(x.low * read_four(a.norm.gain, 0u, column, width), x.high * read_four(a.norm.gain, 0u, column + 4u, width), dot(x.low, x.low) + dot(x.high, x.high));
#end
#if NORM_FIRST
    x = Octet(normalize_four(x.low, found, column, width), normalize_four(x.high, found, column + 4u, width), 0.0);
#end
#if COLUMN_FACTORS
    let factors = column_octet(m, column);
    x = Octet(x.low * four_halves(factors.x, factors.y), x.high * four_halves(factors.z, factors.w), x.squares);
#end
    return x;
}

fn round_four(x: vec4<f32>) -> vec2<u32> {
#if FLOATS
    return vec2(pack2x16float(x.xy), pack2x16float(x.zw));
#else
    // Adding 128 first makes both bytes signed.
    let shifted = fma(x, vec4(1.0 / 32767.0), vec4(128.0 / 32767.0));
    let even = pack2x16snorm(shifted.xz);
    let odd = pack2x16snorm(shifted.yw);
    return vec2(((even >> 8u) & 0x00FF00FFu) | (odd & 0xFF00FF00u), ((even & 0x00FF00FFu) | ((odd & 0x00FF00FFu) << 8u)) ^ 0x80808080u);
#end
}

const TOP = select(32512.0, 16384.0, FLOATS == 1u);

// Rounds one row's share of a slab into place `row`, and returns this thread's sum of squares.
fn stage(thread: u32, m: Matrix, row: u32, start: u32, first_chunk: u32, width: u32, found: vec2<f32>) -> f32 {
    var squares = 0.0;
    let octets = 16u * min(SLAB, m.chunks - first_chunk);
    var next = read_octet(m, start, 128u * first_chunk + 8u * min(thread, octets - 1u), width, found);
    for (var base = 0u; base < octets; base += THREADS) {
        let i = base + thread;
        let column = 128u * first_chunk + 8u * min(i, octets - 1u);
        let x = next;
        next = read_octet(m, start, 128u * first_chunk + 8u * min(i + THREADS, octets - 1u), width, found);
        var peak = max(magnitude(x.low), magnitude(x.high));
        var totals = vec2(add_up(x.low + x.high), 0.0);
#if SUBGROUPS
        peak = max(peak, subgroupShuffleXor(peak, 1u));
        peak = max(peak, subgroupShuffleXor(peak, 2u));
        totals.x += subgroupShuffleXor(totals.x, 1u);
        totals.y = subgroupShuffleXor(totals.x, 2u);
#else
        for (var n = 1u; n < 4u; n++) {
            let other = read_octet(m, start, column ^ (8u * n), width, found);
            peak = max(peak, max(magnitude(other.low), magnitude(other.high)));
            totals += add_up(other.low + other.high) * select(vec2(0.0, 1.0), vec2(1.0, 0.0), n == 1u);
        }
#end
        if i >= octets { continue; }
        squares += x.squares;
        let factor = lift(peak, TOP);
        inputs[(row * SLAB + i / 16u) * 16u + i % 4u * 4u + i % 16u / 4u] = vec4(round_four(x.low * factor), round_four(x.high * factor));
        if i % 4u == 0u { groups[row * SLAB * 4u + i / 4u] = vec4(bitcast<f32>(peak) / TOP, totals, totals.x + totals.y); }
    }
    return squares;
}

fn dot_bytes(x: u32, y: u32) -> i32 {
#if INTEGER_DOTS
    return dot4I8Packed(x, y);
#else
    let shifts = vec4(24u, 16u, 8u, 0u);
    return dot(bitcast<vec4<i32>>(vec4(x) << shifts) >> vec4(24u), bitcast<vec4<i32>>(vec4(y) << shifts) >> vec4(24u));
#end
}

// A chunk's products with the activations at `at`, for the lane's two rows.
fn multiply(c: ptr<function, Chunk>, headers: vec4<f32>, at: u32, t: u32, before: vec2<f32>) -> vec2<f32> {
    let group = groups[4u * at + t];
#for v 4
    let x_$v = inputs[16u * at + 4u * $v + t];
#end
    var sums = before;
#for r 2
    {
        let header = select(headers.xy, headers.zw, $r == 1);
#if FLOATS
        var sum = vec4<f32>();
#for v 4
        sum = fma(weights_of(c, $ru, 2u * $v, header), four_halves(x_$v.x, x_$v.y), sum);
        sum = fma(weights_of(c, $ru, 2u * $v + 1u, header), four_halves(x_$v.z, x_$v.w), sum);
#end
        sums[$r] = fma(add_up(sum), group.x, sums[$r]);
#else
        var high = 0;
        var low = 0;
#for v 4
        {
            let first = codes_of(c, $ru, 2u * $v);
            let second = codes_of(c, $ru, 2u * $v + 1u);
            high = dot_bytes(second, x_$v.z) + (dot_bytes(first, x_$v.x) + high);
            low = dot_bytes(second, x_$v.w) + (dot_bytes(first, x_$v.y) + low);
            if $v == 3 || ($v == 1 && SCALES == 6u) {
                let s = scale_of(c, $ru, $vu / 2u, header);
                let total = select(group.w, group[1 + $v / 2], SCALES == 6u);
                sums[$r] = fma(s.x, fma(f32(256 * high + low), group.x, -OFFSET * total), sums[$r]);
                if MINIMA == 1u { sums[$r] = fma(s.y, total, sums[$r]); }
                high = 0;
                low = 0;
            }
        }
#end
#end
    }
#end
    return sums;
}

fn outlier_sum(m: Matrix, row: u32, start: u32, width: u32, found: vec2<f32>) -> f32 {
    var sum = 0.0;
    let range = outliers_of(m, row);
    for (var i = range.x; i < range.y; i++) {
        let outlier = outlier_at(m, i);
        let column = outlier.column / 4u * 4u;
        sum = fma(outlier.amount, normalize_four(read_four(a.x, start, column, width), found, column, width)[outlier.column % 4u], sum);
    }
    return sum;
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let part = part_of(block.x);
    let first_token = block.y * TOKENS;
#if ONE_TOKEN
    let tokens = 1u;
#else
    if first_token >= count_of(a.of_outputs) { return; }
    let tokens = min(TOKENS, count_of(a.of_outputs) - first_token);
#end
#if ROUTED
    let addresses = expert_matrices(part, u32(float_at(a.route, 2u * first_token * a.top_k + block.z)));
    if addresses.y == 0u { return; }
#else
    let addresses = vec4(part.first, part.second);
#end
    let lane = thread % 32u;
    let split = thread / 32u % SPLITS;
    let first_tile = (block.x - part.first_block) * TEAMS * OUTPUTS;
    // A team past the last tile repeats it, and writes nothing.
#for m TILES
    let matrix_$m = matrix_at($m * PAIRED, select(addresses.xy, addresses.zw, $m * PAIRED == 1u), part.rows, part.cols);
    let tile_$m = min(first_tile + thread / 32u / SPLITS + $m * (1u - PAIRED) * TEAMS, matrix_$m.tiles - 1u);
    let headers_$m = vec4(header_of(matrix_$m, 16u * tile_$m + lane / 4u).xy, header_of(matrix_$m, 16u * tile_$m + lane / 4u + 8u).xy);
    var sums_$m: array<vec2<f32>, TOKENS>;
#end
    let chunks = matrix_0.chunks;
    let first_row = first_token * a.top_k + block.z;
    let start = first_row / a.copies * a.width + 128u * part.first_chunk;

    // Each of the first threads will finish one row, for each token.
    let row = min(16u * first_tile + thread, part.rows - 1u);
    let finishes = thread < 16u * TEAMS * OUTPUTS && 16u * first_tile + thread < part.rows;
    var epilogue = epilogue_of(part, first_row, row);
#for m SIDES
    let factor_$m = header_of(matrix_$m, row).z * UNIT;
#end
#for s STEPS
#for m TILES
    var next_$s_$m = load_chunk(matrix_$m, tile_$m, min($s * SPLITS + split, chunks - 1u), lane);
#end
#end

    // A plain RMS norm's factor can wait for the results; any other must be known first.
    var found: array<vec2<f32>, TOKENS>;
    var squares: array<f32, TOKENS>;
#for n TOKENS
    found[$n] = vec2(0.0, 1.0);
#if NORM_FIRST
    if $n < tokens { found[$n] = moments(thread, start + $n * a.width, part.cols); }
#end
#end

    for (var slab = 0u; slab < chunks; slab += SLAB) {
        if slab > 0u { workgroupBarrier(); }
#for n TOKENS
        if $n < tokens {
            squares[$n] += stage(thread, matrix_0, $nu, start + $n * a.width, slab, part.cols, found[$n]);
#if SECOND_INPUT
            _ = stage(thread, matrix_1, TOKENS + $n, start + $n * a.width + TWO_INPUTS * part.cols, slab, part.cols, found[$n]);
#end
        }
#end
        workgroupBarrier();
        for (var chunk = slab + split; chunk < min(slab + SLAB, chunks); chunk += BATCH) {
#for s STEPS
#for m TILES
            var weights_$s_$m = next_$s_$m;
            if chunk + BATCH + $s * SPLITS < chunks { next_$s_$m = load_chunk(matrix_$m, tile_$m, chunk + BATCH + $s * SPLITS, lane); }
#end
#end
#for s STEPS
#for n TOKENS
            if chunk + $s * SPLITS < chunks && $n < tokens {
#for m TILES
                sums_$m[$n] = multiply(&weights_$s_$m, headers_$m, ($m * SECOND_INPUT * TOKENS + $n) * SLAB + chunk - slab + $s * SPLITS, lane % 4u, sums_$m[$n]);
#end
            }
#end
#end
        }
    }

    let source = thread / 16u % TEAMS * SPLITS * 32u + thread % 8u * 4u;
#for n TOKENS
    if $n < tokens {
        if $n > 0 {
            epilogue = epilogue_of(part, first_row + $n, row);
            workgroupBarrier();
        }
        var own = vec4<f32>();
#for m TILES
        own[2 * $m] = sums_$m[$n].x;
        own[2 * $m + 1] = sums_$m[$n].y;
#end
        var own_squares = squares[$n];
#if SUBGROUPS
        own += subgroupShuffleXor(own, 1u);
        own += subgroupShuffleXor(own, 2u);
        own_squares += subgroupShuffleXor(own_squares, 1u);
        own_squares += subgroupShuffleXor(own_squares, 2u);
#end
        partial[thread] = own;
        partial_squares[thread] = own_squares;
        workgroupBarrier();
        var factor = 1.0;
#if NORM_WAITS
        if thread < 8u {
            var sum = 0.0;
            for (var i = thread * STRIDE; i < THREADS; i += 8u * STRIDE) { sum += partial_squares[i]; }
            reduced[thread] = bitcast<u32>(sum);
        }
        workgroupBarrier();
        own_squares = 0.0;
        for (var i = 0u; i < 8u; i++) { own_squares += bitcast<f32>(reduced[i]); }
        factor = inverseSqrt(own_squares / f32(part.cols) + a.norm.epsilon);
#end
        if finishes {
            var sum = vec4<f32>();
            for (var i = 0u; i < 4u * SPLITS; i += STRIDE) { sum += partial[source + i / 4u * 32u + i % 4u]; }
            let tiles = select(sum.xz, sum.yw, thread % 16u >= 8u);
            var results = select(tiles, tiles.yy, thread >= 16u * TEAMS);
#for m SIDES
            results[$m] = fma(results[$m], factor_$m, outlier_sum(matrix_$m, row, start + $n * a.width, part.cols, found[$n])) * factor;
#end
            finish(part, first_row + $n, row, results, epilogue);
        }
    }
#end
}

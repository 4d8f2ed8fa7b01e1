// Matrices of one layout times TOKENS rows, with their norm before and the epilogue after.
//
// Grid: x runs over the parts' tiles, y over blocks of rows, z over the chosen experts. SPLITS warps of 32 threads share
// TILES tiles (in a pair, the same tile of each matrix) and take their chunks in turn. A thread fetches STEPS chunks
// ahead. The activations go by in slabs, which the block rounds to 16 bits with a scale for each 32, ROUNDS octets a
// thread at once; their high and low bytes then meet the codes in integer dot products.
// Order: a lane sums its groups in turn, then the lanes of a row are added, warp by warp. TOKENS has no part in it.

const TEAMS = THREADS / 32u / SPLITS;
const BATCH = SPLITS * STEPS;
const SLAB = BATCH * BATCHES;
const OUTPUTS = TILES - PAIRED;
const ROWS = 16u * TEAMS * OUTPUTS;
// Subgroups add up each four threads' sums beforehand.
const STRIDE = 1u + 3u * SUBGROUPS;
const SUMS = THREADS / STRIDE;

// For each token, input and chunk, as [octet of a group][group]: eight activations as f16 or as (high, low, high, low)
// bytes. In the end it holds the threads' sums instead: two rows of each tile.
var<workgroup> inputs: array<vec4<u32>, max(max(TOKENS * INPUTS * SLAB * 16u, TOKENS * SUMS), THREADS)>;
// Of each group: the scale, the total (or those of its halves, if they have scales of their own), and the sum of squares.
var<workgroup> groups: array<vec4<f32>, TOKENS * INPUTS * SLAB * 4u>;
// Each token's moments. A plain RMS norm's factor can wait for the results; any other must be known first.
var<workgroup> found: array<vec2<f32>, TOKENS>;

fn moments_of(token: u32) -> vec2<f32> {
#if NORM_FIRST
    return found[token];
#else
    return vec2(0.0, 1.0);
#end
}

// The block's share of the input. `bases` are those of its two matrices, whose column factors apply to it.
struct Slab { first: Matrix, bases: vec2<u32>, start: u32, width: u32, first_column: u32, octets: u32 }
struct Octet { low: vec4<f32>, high: vec4<f32>, squares: f32 }

// Which of the slab's rows an octet is of: one for each token and input.
fn row_of(slab: Slab, item: u32) -> u32 {
    return select(item / slab.octets, SECOND_INPUT * u32(item >= slab.octets), TOKENS == 1u);
}

fn read_octet(slab: Slab, item: u32) -> Octet {
    let row = row_of(slab, item);
    let side = row % INPUTS;
    let start = slab.start + row / INPUTS * a.width + TWO_INPUTS * side * slab.width;
    let column = slab.first_column + 8u * (item - row * slab.octets);
    var x = Octet(read_four(a.x, start, column, slab.width), read_four(a.x, start, column + 4u, slab.width), 0.0);
#if NORM_WAITS
    x = Octet(x.low * read_four(a.norm.weight, 0u, column, slab.width), x.high * read_four(a.norm.weight, 0u, column + 4u, slab.width), dot(x.low, x.low) + dot(x.high, x.high));
#end
#if NORM_FIRST
    x = Octet(normalize_four(x.low, found[row / INPUTS], column, slab.width), normalize_four(x.high, found[row / INPUTS], column + 4u, slab.width), 0.0);
#end
#if COLUMN_FACTORS
    let factors = column_octet(Matrix(side, select(slab.bases.x, slab.bases.y, side == 1u), slab.first.tiles, slab.first.chunks), column);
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

// Rounds an octet into shared memory. Four neighbouring threads hold a group.
fn keep(slab: Slab, item: u32, x: Octet, wanted: bool) {
    var peak = max(magnitude(x.low), magnitude(x.high));
    var totals = vec3(add_up(x.low + x.high), 0.0, x.squares);
#if SUBGROUPS
    peak = max(peak, subgroupShuffleXor(peak, 1u));
    peak = max(peak, subgroupShuffleXor(peak, 2u));
    totals.x += subgroupShuffleXor(totals.x, 1u);
    totals.y = subgroupShuffleXor(totals.x, 2u);
#if NORM_WAITS
    totals.z += subgroupShuffleXor(totals.z, 1u);
    totals.z += subgroupShuffleXor(totals.z, 2u);
#end
#else
    for (var n = 1u; n < 4u; n++) {
        let other = read_octet(slab, item ^ n);
        peak = max(peak, max(magnitude(other.low), magnitude(other.high)));
        totals += vec3(add_up(other.low + other.high) * select(vec2(0.0, 1.0), vec2(1.0, 0.0), n == 1u), other.squares);
    }
#end
    if !wanted { return; }
    let i = item + row_of(slab, item) * (16u * SLAB - slab.octets);
    let factor = lift(peak, TOP);
    inputs[i / 16u * 16u + i % 4u * 4u + i % 16u / 4u] = vec4(round_four(x.low * factor), round_four(x.high * factor));
    if i % 4u == 0u { groups[i / 4u] = vec4(bitcast<f32>(peak) / TOP, select(totals.x + totals.y, totals.x, SCALES == 6u), totals.yz); }
}

fn stage(thread: u32, slab: Slab, tokens: u32) {
    let items = tokens * INPUTS * slab.octets;
    for (var first = 0u; first < items; first += ROUNDS * THREADS) {
#for r ROUNDS
        let item_$r = first + $r * THREADS + thread;
        let x_$r = read_octet(slab, min(item_$r, items - 1u));
#end
#for r ROUNDS
        keep(slab, min(item_$r, items - 1u), x_$r, item_$r < items);
#end
    }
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
                let total = select(group.y, group[1 + $v / 2], SCALES == 6u);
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

fn outlier_sum(m: Matrix, row: u32, start: u32, width: u32, token: u32) -> f32 {
    var sum = 0.0;
    let range = outliers_of(m, row);
    for (var i = range.x; i < range.y; i++) {
        let outlier = outlier_at(m, i);
        let column = outlier.column / 4u * 4u;
        sum = fma(outlier.amount, normalize_four(read_four(a.x, start, column, width), moments_of(token), column, width)[outlier.column % 4u], sum);
    }
    return sum;
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    var part = part_of(block.x);
#if COLS
    part.cols = COLS;
#end
#if RIDERS
    if block.x >= FIRST_RIDER {
        ride(thread, block.x - part.first_block, part);
        return;
    }
#end
    let first_token = block.y * TOKENS;
#if ONE_TOKEN
    let tokens = 1u;
#else
    if first_token >= count_of(a.count_index) { return; }
    let tokens = min(TOKENS, count_of(a.count_index) - first_token);
#end
#if ROUTED
    let addresses = expert_matrices(part, u32(float_at(a.route, 2u * first_token * a.top_k + block.z)));
    if addresses.y == 0u { return; }
#else
    let addresses = vec4(part.matrices_0, part.matrices_1);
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

#for s STEPS
#for m TILES
    var next_$s_$m = load_chunk(matrix_$m, tile_$m, min($s * SPLITS + split, chunks - 1u), lane);
#end
#end
    // Each of the first threads will finish a row.
    var row = min(16u * first_tile + thread % ROWS, part.rows - 1u);
    var epilogue = epilogue_of(part, first_row + min(thread / ROWS, tokens - 1u), row);
    var factors = vec2<f32>();
#for m SIDES
    factors[$m] = header_of(matrix_$m, row).z;
#end
#if NORM_FIRST
    for (var n = 0u; n < tokens; n++) {
        let own = moments(thread, start + n * a.width, part.cols);
        if thread == 0u { found[n] = own; }
    }
    workgroupBarrier();
#end

    var squares: array<f32, TOKENS>;
    for (var first = 0u; first < chunks; first += SLAB) {
        let bases = vec2(matrix_0.base, matrix_at(1u, addresses.zw, part.rows, part.cols).base);
        stage(thread, Slab(matrix_0, bases, start, part.cols, 128u * first, 16u * min(SLAB, chunks - first)), tokens);
        workgroupBarrier();
        for (var chunk = first + split; chunk < min(first + SLAB, chunks); chunk += BATCH) {
#for s STEPS
#for m TILES
            var weights_$s_$m = next_$s_$m;
#if !ONE_BATCH
            if chunk + BATCH + $s * SPLITS < chunks { next_$s_$m = load_chunk(matrix_$m, tile_$m, chunk + BATCH + $s * SPLITS, lane); }
#end
#end
#end
#for s STEPS
            // The tests nest, so that each token can use the codes that the one before it unpacked.
#for n TOKENS
            if select($n < tokens, chunk + $s * SPLITS < chunks, $n == 0) {
                let at_$n = $n * INPUTS * SLAB + chunk - first + $s * SPLITS;
                squares[$n] += groups[4u * at_$n + lane % 4u].w;
#for m TILES
                sums_$m[$n] = multiply(&weights_$s_$m, headers_$m, at_$n + $m * SECOND_INPUT * SLAB, lane % 4u, sums_$m[$n]);
#end
#end
#for n TOKENS
            }
#end
#end
#if ONE_BATCH
            break;
#end
        }
        workgroupBarrier();
#if ONE_BATCH
        break;
#end
    }

#for n TOKENS
    {
        var own = vec4<f32>();
#for m TILES
        own[2 * $m] = sums_$m[$n].x;
        own[2 * $m + 1] = sums_$m[$n].y;
#end
#if SUBGROUPS
        own += subgroupShuffleXor(own, 1u);
        own += subgroupShuffleXor(own, 2u);
#end
        if thread % STRIDE == 0u { inputs[$n * SUMS + thread / STRIDE] = bitcast<vec4<u32>>(own); }
#if NORM_WAITS
#if SUBGROUPS
        squares[$n] += subgroupShuffleXor(squares[$n], 1u);
        squares[$n] += subgroupShuffleXor(squares[$n], 2u);
#end
        if thread < 32u * SPLITS && lane < 4u { groups[($n * SPLITS + split) * 4u + lane].w = squares[$n]; }
#end
    }
#end
    workgroupBarrier();

    for (var item = thread; item < tokens * ROWS; item += THREADS) {
        let n = item / ROWS;
        let place = item % ROWS;
        if 16u * first_tile + place >= part.rows { continue; }
        if TOKENS * ROWS > THREADS && item >= THREADS {
            row = 16u * first_tile + place;
            epilogue = epilogue_of(part, first_row + n, row);
#for m SIDES
            factors[$m] = header_of(matrix_$m, row).z;
#end
        }
        let source = place / 16u % TEAMS * SPLITS * 32u + place % 8u * 4u;
        var sum = vec4<f32>();
        var total = 0.0;
        for (var i = 0u; i < 4u * SPLITS; i += STRIDE) {
            sum += bitcast<vec4<f32>>(inputs[n * SUMS + (source + i / 4u * 32u + i % 4u) / STRIDE]);
            total += groups[n * SPLITS * 4u + i].w;
        }
        let factor = select(1.0, inverseSqrt(total / f32(part.cols) + a.norm.epsilon), NORM_WAITS == 1u);
        let tiles = select(sum.xz, sum.yw, place % 16u >= 8u);
        var results = select(tiles, tiles.yy, place >= 16u * TEAMS);
#for m SIDES
        results[$m] = fma(results[$m], factors[$m] * UNIT, outlier_sum(matrix_$m, row, start + n * a.width, part.cols, n)) * factor;
#end
        finish(part, first_row + n, row, results, epilogue);
    }
}

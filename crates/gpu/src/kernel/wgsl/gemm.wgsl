// Matrices of one layout times prepared rows, in cooperative matrices.
//
// Grid: x runs over blocks of TOKENS slots, y over the parts' tiles. Every 32 threads decode one tile into shared
// memory (in a pair, half of them take each matrix), and each subgroup multiplies DOWN by ACROSS cooperative matrices.
// While one half of a chunk is multiplied, the next is decoded and its inputs are loaded.
// The sums pass through scratch memory on their way to the epilogue. Order: chunk after chunk.

@group(0) @binding(5) var<storage, read_write> floats: array<f32>;
@group(0) @binding(6) var<storage, read_write> halves: array<f16>;

const ROWS = THREADS / 2u;
const OUTPUT_ROWS = ROWS >> PAIRED;
const STRIDE = 136u;
// Keeps decoded weights within f16.
const SHRINK = select(1.0 / 512.0, 1.0, FLOATS == 1u) * select(1.0, 1.0 / 2048.0, COLUMN_FACTORS == 1u);

var<workgroup> decoded: array<f16, ROWS * STRIDE>;

// The thread's share of columns 16j to 16j + 15, as they are reordered.
fn decode(weights: ptr<function, Chunk>, m: Matrix, chunk: u32, j: u32, thread: u32, headers: vec4<f32>) {
#for r 2
    var x_$r = weights_of(weights, $ru, j, vec2(headers[2 * $r], headers[2 * $r + 1]));
#if COLUMN_FACTORS
    x_$r *= column_factors(m, 128u * chunk + 32u * (thread % 4u) + 4u * j);
#end
    let halves_$r = vec4<f16>(x_$r);
#for i 4
    decoded[(thread / 32u * 16u + thread % 32u / 4u + 8u * $r) * STRIDE + 16u * j + 4u * (thread % 4u) + $i] = halves_$r[$i];
#end
#end
}

fn shrunk_header(m: Matrix, row: u32) -> vec2<f32> {
    let header = header_of(m, row);
    return vec2(select(header.x * SHRINK, header.x + log2(SHRINK), SCALES == 4u), header.y);
}

fn outliers_times(m: Matrix, row: u32, slot: u32, first_chunk: u32) -> f32 {
    var sum = 0.0;
    let range = outliers_of(m, row);
    for (var i = range.x; i < range.y; i++) {
        let outlier = outlier_at(m, i);
        sum += outlier.amount * f32(halves[a.operand.x / 2u + operand_index(a.width, slot, 128u * first_chunk + reordered(outlier.column))]);
    }
    return sum;
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(subgroup_id) subgroup: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let part = part_of(block.y);
    let first_slot = block.x * TOKENS;
    // No return may come before a cooperative operation, so a block with nothing to do goes through no chunks.
#if ROUTED
    let expert = word(a.experts, block.x);
    let addresses = expert_matrices(part, select(expert, 0u, expert == NONE));
    let idle = expert == NONE || addresses.y == 0u;
#else
    let addresses = vec4(part.matrices_0, part.matrices_1);
    let idle = first_slot >= count_of(a.count_index);
#end
    let lane = thread % 32u;
    let first_row = (block.y - part.first_block) * OUTPUT_ROWS;
    let side = thread / 2u / OUTPUT_ROWS;
    let own = matrix_at(side, select(addresses.xy, addresses.zw, side == 1u), select(part.rows, 1u, idle), select(part.cols, 0u, idle));
    let tile = min((first_row + thread / 2u % OUTPUT_ROWS) / 16u, own.tiles - 1u);
    let headers = vec4(shrunk_header(own, 16u * tile + lane / 4u), shrunk_header(own, 16u * tile + lane / 4u + 8u));

    let top = subgroup / (TOKENS / (ACROSS * SIDE)) * DOWN * SIDE;
    let left = subgroup % (TOKENS / (ACROSS * SIDE)) * ACROSS * SIDE;
    let input_chunk = part.first_chunk + TWO_INPUTS * (top / OUTPUT_ROWS) * own.chunks;
#for m DOWN
#for n ACROSS
    var sums_$m_$n = Sums();
#end
#end
    var weights: Chunk;
    if !idle { weights = load_chunk(own, tile, 0u, lane); }
#for n ACROSS
    let inputs_$n = a.operand.x / 2u + operand_index(a.width, first_slot + left + $n * SIDE, 128u * input_chunk);
#for k DEPTH
    var right_$k_$n = coopLoad<Right>(&halves[inputs_$n + $k * SIDE * SIDE], SIDE);
#end
#end
#for j 4
    decode(&weights, own, 0u, $ju, thread, headers);
#end
    workgroupBarrier();
    for (var chunk = 0u; chunk < own.chunks; chunk++) {
        let next = min(chunk + 1u, own.chunks - 1u);
        let coming = load_chunk(own, tile, next, lane);
#for h 2
        let ahead_$h = select(chunk, next, $h == 1);
#for k DEPTH
        {
#for m DOWN
            let left_$m = coopLoadT<Left>(&decoded[(top + $m * SIDE) * STRIDE + 64u * $h + $k * SIDE], STRIDE);
#for n ACROSS
            sums_$m_$n = coopMultiplyAdd(left_$m, right_$k_$n, sums_$m_$n);
#end
#end
#for n ACROSS
            right_$k_$n = coopLoad<Right>(&halves[inputs_$n + (128u * ahead_$h + 64u - 64u * $h + $k * SIDE) * SIDE], SIDE);
#end
            if $k * SIDE % 16u == 0u { decode(&weights, own, ahead_$h, 4u - 4u * $h + $k * SIDE / 16u, thread, headers); }
        }
#end
        weights = coming;
        workgroupBarrier();
#end
    }

    let sums = a.partials.x / 4u + (block.y * a.slot_count + first_slot) * ROWS;
#for m DOWN
#for n ACROSS
    coopStore(sums_$m_$n, &floats[sums + (left + $n * SIDE) * ROWS + top + $m * SIDE], ROWS);
#end
#end
    storageBarrier();
    let row = first_row + thread % OUTPUT_ROWS;
    if idle || row >= part.rows { return; }
    let first = matrix_at(0u, addresses.xy, part.rows, part.cols);
    let second = matrix_at(PAIRED, select(addresses.xy, addresses.zw, PAIRED == 1u), part.rows, part.cols);
    let factors = vec2(header_of(first, row).z, header_of(second, row).z) * (UNIT / SHRINK);
    let bias = float_or(part.bias, row, 0.0);
    let kind = select(part.activation_kind, firstTrailingBit(ACTIVATIONS), countOneBits(ACTIVATIONS) == 1u);
    let count = count_of(a.count_index);
    for (var token = thread / OUTPUT_ROWS; token < TOKENS; token += 8u * (THREADS / OUTPUT_ROWS)) {
        // Loads come before stores, so that they are in flight together.
#for i 8
        let slot_$i = first_slot + token + $i * (THREADS / OUTPUT_ROWS);
        let at_$i = sums + (slot_$i - first_slot) * ROWS + thread % OUTPUT_ROWS;
#if ROUTED
        let out_row_$i = word(a.slots, 2u * slot_$i + 1u);
#else
        let out_row_$i = select(NONE, slot_$i, slot_$i < count);
#end
        let out_$i = select(out_row_$i, 0u, out_row_$i == NONE) * part.stride + row;
        var results_$i = vec2(floats[at_$i], floats[at_$i + PAIRED * OUTPUT_ROWS]) * factors;
#if OUTLIERS
        results_$i += vec2(outliers_times(first, row, slot_$i, part.first_chunk), outliers_times(second, row, slot_$i, part.first_chunk + TWO_INPUTS * own.chunks));
#end
        results_$i *= float_at(a.slots, 2u * slot_$i);
#if ADAPTED
        results_$i += vec2(float_or(part.addends_0, out_$i, 0.0), float_or(part.addends_1, out_$i, 0.0));
#end
        var times_$i = select(1.0, results_$i.y, PAIRED == 1u);
        var plus_$i = 0.0;
        if TIMES > PAIRED { times_$i = float_or(part.times, out_$i, 1.0); }
        if PLUS == 1u { plus_$i = float_or(part.plus, out_$i, 0.0); }
#end
#for i 8
        if out_row_$i != NONE { put(part.out, out_$i, fma(activate(kind, part.activation_constant, results_$i.x + bias), times_$i, plus_$i)); }
#end
    }
}

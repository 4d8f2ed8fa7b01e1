// Matrices of one layout times prepared rows, in cooperative matrices.
//
// Grid: x runs over blocks of TOKENS slots, y over the parts' tiles. For each chunk, every 32 threads decode one tile
// into shared memory (in a pair, half of them take each matrix), and each subgroup multiplies DOWN by ACROSS
// cooperative matrices. The sums pass through scratch memory on their way to the epilogue. Order: chunk after chunk.

struct Args {
    frame: Frame,
    operand: Address,
    slots: Address,
    experts: Address,  // with a route: of each block of slots, or NONE
    sums: Address,
    unused: Address,
    slot_count: u32,
    of_outputs: u32,
    layout_index: u32,
    first_bank: u32,
    second_bank: u32,
    width: u32,
    @align(16) parts: array<Part, PARTS>,
}

@group(0) @binding(5) var<storage, read_write> floats: array<f32>;
@group(0) @binding(6) var<storage, read_write> halves: array<f16>;

const ROWS = THREADS / 2u;
const OUTPUT_ROWS = ROWS >> PAIRED;
const STRIDE = 136u;
// Keeps decoded weights within f16.
const SHRINK = select(1.0 / 512.0, 1.0, FLOATS == 1u) * select(1.0, 1.0 / 2048.0, COLUMN_FACTORS == 1u);

var<workgroup> decoded: array<f16, ROWS * STRIDE>;

fn result_of(m: Matrix, row: u32, sum: f32, slot: u32, first_chunk: u32) -> f32 {
    var result = sum * (header_of(m, row).z * (UNIT / SHRINK));
    let range = outliers_of(m, row);
    for (var i = range.x; i < range.y; i++) {
        let outlier = outlier_at(m, i);
        result += outlier.amount * f32(halves[a.operand.x / 2u + operand_index(a.width, slot, 128u * first_chunk + reordered(outlier.column))]);
    }
    return result * float_at(a.slots, 2u * slot);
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
    let addresses = vec4(part.first, part.second);
    let idle = first_slot >= count_of(a.of_outputs);
#end
    let lane = thread % 32u;
    let first_row = (block.y - part.first_block) * OUTPUT_ROWS;
    let side = thread / 2u / OUTPUT_ROWS;
    let own = matrix_at(side, select(addresses.xy, addresses.zw, side == 1u), select(part.rows, 1u, idle), select(part.cols, 0u, idle));
    let tile = min((first_row + thread / 2u % OUTPUT_ROWS) / 16u, own.tiles - 1u);
#for r 2
    let header_$r = header_of(own, 16u * tile + lane / 4u + 8u * $r).xy;
#end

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
    for (var chunk = 0u; chunk < own.chunks; chunk++) {
#for j 8
        {
            var factors = vec4(SHRINK);
#if COLUMN_FACTORS
            factors *= column_factors(own, 128u * chunk + 32u * (lane % 4u) + 4u * $j);
#end
#for r 2
            let x_$r = vec4<f16>(weights_of(&weights, $ru, $ju, header_$r) * factors);
#for i 4
            decoded[(thread / 32u * 16u + lane / 4u + 8u * $r) * STRIDE + 16u * $j + 4u * (lane % 4u) + $i] = x_$r[$i];
#end
#end
        }
#end
        weights = load_chunk(own, tile, min(chunk + 1u, own.chunks - 1u), lane);
#for n ACROSS
        let inputs_$n = a.operand.x / 2u + operand_index(a.width, first_slot + left + $n * SIDE, 128u * (input_chunk + chunk));
#end
        workgroupBarrier();
#for k DEPTH
        {
#for n ACROSS
            let right_$n = coopLoad<Right>(&halves[inputs_$n + $k * SIDE * SIDE], SIDE);
#end
#for m DOWN
            let left_$m = coopLoadT<Left>(&decoded[(top + $m * SIDE) * STRIDE + $k * SIDE], STRIDE);
#for n ACROSS
            sums_$m_$n = coopMultiplyAdd(left_$m, right_$n, sums_$m_$n);
#end
#end
        }
#end
        workgroupBarrier();
    }

    let sums = a.sums.x / 4u + (block.y * a.slot_count + first_slot) * ROWS;
#for m DOWN
#for n ACROSS
    coopStore(sums_$m_$n, &floats[sums + (left + $n * SIDE) * ROWS + top + $m * SIDE], ROWS);
#end
#end
    storageBarrier();
    let row = first_row + thread % OUTPUT_ROWS;
    if idle || row >= part.rows { return; }
    for (var token = thread / OUTPUT_ROWS; token < TOKENS; token += 4u * (THREADS / OUTPUT_ROWS)) {
        // Loads come before stores, so that they are in flight together.
#for i 4
        let slot_$i = first_slot + token + $i * (THREADS / OUTPUT_ROWS);
        let at_$i = sums + (slot_$i - first_slot) * ROWS + thread % OUTPUT_ROWS;
        let out_row_$i = word(a.slots, 2u * slot_$i + 1u);
        let epilogue_$i = epilogue_of(part, select(out_row_$i, 0u, out_row_$i == NONE), row);
        var results_$i = vec2(result_of(matrix_at(0u, addresses.xy, part.rows, part.cols), row, floats[at_$i], slot_$i, part.first_chunk), 0.0);
#if PAIRED
        results_$i.y = result_of(matrix_at(1u, addresses.zw, part.rows, part.cols), row, floats[at_$i + OUTPUT_ROWS], slot_$i, part.first_chunk + TWO_INPUTS * own.chunks);
#end
#end
#for i 4
        if out_row_$i != NONE { finish(part, out_row_$i, row, results_$i, epilogue_$i); }
#end
    }
}

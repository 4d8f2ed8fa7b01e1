// A few rows of floats that ride with a `gemv` of one token in another layout, to save a launch. They lie in the second
// bank. A block takes rows g and g + 8 of a tile, and a thread every THREADS-th octet of their columns.

#if RIDERS
fn ride(thread: u32, block: u32, part: Part) {
    let m = matrix_at(1u, part.matrices_0, part.rows, part.cols);
    let row = block / 8u * 16u + block % 8u + thread % 2u * 8u;
    let epilogue = epilogue_of(part, 0u, min(row, part.rows - 1u));
    let factor = header_of(m, row).z;
    // The two rows' sums, and that of the squares.
    var sums = vec4<f32>();
    for (var i = thread; i < 16u * m.chunks; i += THREADS) {
        let column = i / 16u * 128u + i % 4u * 32u + i % 16u / 4u * 8u;
        let at = 16u * m.tiles + (block / 8u * m.chunks + i / 16u) * 256u + i % 16u / 4u * 32u + block % 8u * 4u + i % 4u;
        var low = read_four(a.x, 0u, column, part.cols);
        var high = read_four(a.x, 0u, column + 4u, part.cols);
#if NORM_WAITS
        sums.z += dot(low, low) + dot(high, high);
        low *= read_four(a.norm.weight, 0u, column, part.cols);
        high *= read_four(a.norm.weight, 0u, column + 4u, part.cols);
#end
#for r 2
        let weights_$r = stored(m, at + 128u * $r);
        sums[$r] += dot(four_halves(weights_$r.x, weights_$r.y), low) + dot(four_halves(weights_$r.z, weights_$r.w), high);
#end
    }
    inputs[thread] = bitcast<vec4<u32>>(sums);
    workgroupBarrier();
    if thread < 16u {
        for (var i = 16u; i < THREADS; i += 16u) { sums += bitcast<vec4<f32>>(inputs[thread + i]); }
        inputs[thread] = bitcast<vec4<u32>>(sums);
    }
    workgroupBarrier();
    if thread >= 2u || row >= part.rows { return; }
    sums = vec4<f32>();
    for (var i = 0u; i < 16u; i++) { sums += bitcast<vec4<f32>>(inputs[i]); }
    let norm = select(1.0, inverseSqrt(sums.z / f32(part.cols) + a.norm.epsilon), NORM_WAITS == 1u);
    finish(part, 0u, row, vec2(select(sums.x, sums.y, thread == 1u) * factor * norm, 0.0), epilogue);
}
#end

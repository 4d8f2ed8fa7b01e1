// What `shrink.wgsl` and `expand.wgsl` share. The layouts are those of `adapters.cuh`.

// The first two count vectors from the start of memory.
struct Adapter { down: u32, up: u32, rank: u32, factor: f32 }

fn adapter_of(row: u32, side: u32) -> Adapter {
    let token = row / a.choices;
    var step_row = token;
    if a.count_index == COUNT_OF_OUTPUTS { step_row = word(a.batch.outputs, token); }
    let skill = span_at(row_at(step_row).span).adapters / 16u;
    if skill == 0u { return Adapter(); }
    let entry = vectors[skill + a.sides[side].entry + u32(float_or(a.route, row + token * a.choices, 0.0))];
    return Adapter(skill + entry.x, skill + entry.y, entry.z, bitcast<f32>(entry.w));
}

fn widen(low: u32, high: u32) -> vec4<f32> { return vec4(unpack2x16float(low), unpack2x16float(high)); }

// What every kernel shares. Activations, constants and the step all lie in one buffer, which is bound under several
// types; an address is a byte offset into it, and 0 is null. For a matrix, the second word numbers its bank instead.
//
// `Address`, `Args`, the structs within it and the records of the batch metadata are generated from ../args/.

@group(0) @binding(0) var<uniform> a: Args;
@group(0) @binding(1) var<storage, read_write> memory: array<u32>;
@group(0) @binding(2) var<storage, read_write> vectors: array<vec4<u32>>;

const NONE = 0xFFFFFFFFu;
const LOG2_E = 1.44269504;
const LEAST = -1e30;

fn word(at: Address, i: u32) -> u32 { return memory[at.x / 4u + i]; }
fn float_at(at: Address, i: u32) -> f32 { return bitcast<f32>(word(at, i)); }
fn put(at: Address, i: u32, x: f32) { memory[at.x / 4u + i] = bitcast<u32>(x); }

// Loads avoid branches, which would keep them from being in flight together.
fn float_or(at: Address, i: u32, otherwise: f32) -> f32 { return select(float_at(at, select(i, 0u, at.x == 0u)), otherwise, at.x == 0u); }
fn vector_at(at: Address, i: u32) -> vec4<f32> { return bitcast<vec4<f32>>(vectors[at.x / 16u + i]); }

// Four numbers from `column` on of a row that begins at `start`, with zeros past its width.
fn read_four(at: Address, start: u32, column: u32, width: u32) -> vec4<f32> {
    if ALIGNED == 1u { return select(vector_at(at, (start + min(column, width - 4u)) / 4u), vec4<f32>(), column >= width); }
    if column >= width { return vec4<f32>(); }
    if (start | width) % 4u == 0u { return vector_at(at, (start + column) / 4u); }
    let last = min(vec4(column) + vec4(0u, 1u, 2u, 3u), vec4(width - 1u)) + start;
    let x = vec4(float_at(at, last.x), float_at(at, last.y), float_at(at, last.z), float_at(at, last.w));
    return select(vec4<f32>(), x, within(column, width));
}

fn within(column: u32, width: u32) -> vec4<bool> { return vec4(column) + vec4(0u, 1u, 2u, 3u) < vec4(width); }
fn add_up(x: vec4<f32>) -> f32 { return (x.x + x.y) + (x.z + x.w); }
fn blocks_of(count: u32, size: u32) -> u32 { return (count + size - 1u) / size; }

fn count_of(which: u32) -> u32 { return word(a.batch.words, which); }

fn row_at(i: u32) -> Row { return load_row(a.batch.words, HEADER_WORDS + ROW_WORDS * i); }
fn span_at(i: u32) -> Span { return load_span(a.batch.spans + vec2(4u * SPAN_WORDS * i, 0u), 0u); }

fn saved_state(span: Span, row: u32) -> u32 { return word(a.batch.words, span.saved_states + 2u * row); }

// Spans have `each` items a row and are cut into blocks of `size` items. Gives the span of a block and the block's first
// item there, which may lie past the span's end.
fn locate(block: u32, each: u32, size: u32) -> vec2<u32> {
    var low = 0u;
    var high = count_of(COUNT_OF_SPANS);
    while high - low > 1u {
        let middle = (low + high) / 2u;
        if span_at(middle).first_row * each / size + middle <= block { low = middle; } else { high = middle; }
    }
    return vec2(low, (block - (span_at(low).first_row * each / size + low)) * size);
}

// The greatest magnitude, as bits: their order is the same, and a NaN is the greatest. Compilers may assume that no
// float is NaN, so every test for one is made on bits.
fn magnitude(x: vec4<f32>) -> u32 {
    let bits = bitcast<vec4<u32>>(x) & vec4(0x7FFFFFFFu);
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

const INFINITE = 0x7F800000u;

// What takes a peak to `top`; 0 where that would overflow or the peak is not finite.
fn lift(peak: u32, top: f32) -> f32 {
    return select(0.0, top / bitcast<f32>(peak), peak > 0x0C000000u && peak < INFINITE);
}

fn logistic(numerator: f32, x: f32) -> f32 { return numerator / (1.0 + exp2(min(-LOG2_E * x, 120.0))); }
fn squash(x: f32) -> f32 { return logistic(2.0, 2.0 * x) - 1.0; }

fn activate(kind: u32, factor: f32, x: f32) -> f32 {
    if kind == 0u || magnitude(vec4(x)) >= INFINITE { return x; }
    switch kind {
        case 1u: { return logistic(x, x); }
        case 2u: { return logistic(x, 1.59576912 * fma(0.044715 * x * x, x, x)); }
        case 3u: {
            // erfc by Abramowitz and Stegun, 7.1.26.
            let t = 1.0 / fma(0.2316419, abs(x), 1.0);
            let tail = t * (0.127414796 + t * (-0.142248368 + t * (0.710706871 + t * (-0.726576014 + t * 0.530702715)))) * exp(-0.5 * x * x);
            return x * select(tail, 1.0 - tail, x > 0.0);
        }
        case 4u: { return logistic(1.0, x); }
        case 5u: { return factor * squash(x / factor); }
        default: { return factor * x; }
    }
}

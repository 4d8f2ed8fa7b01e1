// RoPE by itself, for a value that is not only the queries or the keys of one attention.
// Grid: x runs over rows and y over columns. A thread makes one number.

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let row = block.x;
    let column = block.y * THREADS + thread;
    if row >= count_of(COUNT_OF_TOKENS) || column >= a.width { return; }
    let index = row * a.width + column;
    let dimension = column % a.head_dim;
    var result = float_at(a.x, index);
    if dimension < 2u * a.pairs {
        let pair = row * a.pairs + dimension % a.pairs;
        let is_first = dimension < a.pairs;
        let partner = float_at(a.x, select(index - a.pairs, index + a.pairs, is_first));
        let sine = float_at(a.cos_sin, 2u * pair + 1u);
        result = fma(partner, select(sine, -sine, is_first), result * float_at(a.cos_sin, 2u * pair));
    }
    put(a.out, index, result);
}

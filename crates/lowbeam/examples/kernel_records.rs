//! A weighted sum over 64-byte records of sixteen u32, which must be exact.

use lowbeam::kernels::{Gpu, Kernel, Params, Result, Trial};

const RECORDS: u32 = 10_007;

const BODY: &str = "
struct Record { quads: array<vec4u, 4> }
@group(0) @binding(0) var<uniform> weights: Record;
@group(0) @binding(1) var<storage, read> records: array<Record>;
@group(0) @binding(2) var<storage, read_write> sums: array<u32>;

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    for (var turn = 0u; turn < EACH; turn++) {
        let i = (group.x * EACH + turn) * THREADS + thread;
        if i >= arrayLength(&records) { return; }
        var sum = 0u;
        for (var quad = 0; quad < 4; quad++) { sum += dot(records[i].quads[quad], weights.quads[quad]); }
        sums[i] = sum;
    }
}";

fn wgsl(params: &Params) -> String {
    format!("const THREADS = {}u;\nconst EACH = {}u;\n{BODY}", params["threads"], params["each"])
}

fn main() -> Result<()> {
    let kernel = Kernel::new("records", "each record of 16 u32 times the weights, modulo 2^32", wgsl);
    let kernel = kernel.parameter("threads", [64, 256]).parameter("each", [1, 2, 8]);

    let record = |seed: u32| -> [u32; 16] { std::array::from_fn(|i| (16 * seed + i as u32).wrapping_mul(0x9e37_79b9)) };
    let weights = record(RECORDS);
    let records = (0..RECORDS).map(record).collect::<Vec<_>>();
    let oracle =
        |record: &[u32; 16]| record.iter().zip(weights).map(|(x, w)| x.wrapping_mul(w)).fold(0, u32::wrapping_add);
    let sums: Vec<u32> = records.iter().map(oracle).collect();
    let trial = Trial::new(|params| [RECORDS.div_ceil(params["threads"] * params["each"]), 1, 1]);
    let trial = trial.uniform(&weights).input(&records).expect_u32(&sums);

    let gpu = Gpu::open(0)?;
    for params in &kernel.candidates()? {
        kernel.check(params, &trial, &gpu)?;
    }
    let tuned = kernel.tune(&trial, &gpu)?;
    println!("{} takes {:?}", tuned.params, tuned.time);
    Ok(())
}

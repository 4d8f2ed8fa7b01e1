//! A radix-2 complex FFT in one workgroup, checked against the plain sum that defines it.

use lowbeam::kernels::{Gpu, Kernel, Params, Result, Trial};
use std::f64::consts::TAU;

const POINTS: usize = 512;

const BODY: &str = "
@group(0) @binding(0) var<storage, read> signal: array<vec2f, POINTS>;
@group(0) @binding(1) var<storage, read> roots: array<vec2f, POINTS>;
@group(0) @binding(2) var<storage, read_write> spectrum: array<vec2f, POINTS>;
var<workgroup> points: array<vec2f, POINTS>;

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32) {
    for (var i = thread; i < POINTS; i += THREADS) {
        points[reverseBits(i) >> (countLeadingZeros(POINTS) + 1)] = signal[i];
    }
    workgroupBarrier();
    for (var span = 1u; span < POINTS; span *= 2) {
        for (var pair = thread; pair < POINTS / 2; pair += THREADS) {
            let k = pair % span;
            let low = 2 * pair - k;
            let root = roots[k * (POINTS / 2 / span)];
            let even = points[low];
            let odd = points[low + span];
            let turned = root.x * odd + root.y * vec2f(-odd.y, odd.x);
            points[low] = even + turned;
            points[low + span] = even - turned;
        }
        workgroupBarrier();
    }
    for (var i = thread; i < POINTS; i += THREADS) { spectrum[i] = points[i]; }
}";

fn wgsl(params: &Params) -> String {
    format!("const POINTS = {POINTS}u;\nconst THREADS = {}u;\n{BODY}", params["threads"])
}

/// `exp(−2πi · k / POINTS)`. WGSL's own sine is too rough for this.
fn root(k: usize) -> [f64; 2] {
    let angle = -TAU * k as f64 / POINTS as f64;
    [angle.cos(), angle.sin()]
}

/// The discrete Fourier transform by its definition, with real and imaginary parts in turn.
fn oracle(signal: &[[f32; 2]]) -> Vec<f32> {
    let mut spectrum = Vec::new();
    for k in 0..POINTS {
        let mut re = 0.0;
        let mut im = 0.0;
        for (n, point) in signal.iter().enumerate() {
            let [x, y] = point.map(f64::from);
            let [cos, sin] = root(k * n);
            re = re + x * cos - y * sin;
            im = im + x * sin + y * cos;
        }
        spectrum.extend([re as f32, im as f32]);
    }
    spectrum
}

fn main() -> Result<()> {
    let meaning = format!("the discrete Fourier transform of {POINTS} complex f32");
    let kernel = Kernel::new("fft", &meaning, wgsl).parameter("threads", [256, 128, 64, 32]);

    let signal: Vec<[f32; 2]> = (0..POINTS).map(|n| [((n * n) as f32).sin(), (0.3 * n as f32).cos()]).collect();
    let roots: Vec<[f32; 2]> = (0..POINTS).map(|k| root(k).map(|part| part as f32)).collect();
    let trial = Trial::new(|_| [1; 3]).input(&signal).input(&roots).expect_f32(&oracle(&signal), 1e-4);

    let gpu = Gpu::open(0)?;
    for params in &kernel.candidates()? {
        kernel.check(params, &trial, &gpu)?;
    }
    let tuned = kernel.tune(&trial, &gpu)?;
    println!("{} takes {:?}", tuned.params, tuned.time);
    Ok(())
}

//! `y = a · x + b`, with a vector width to tune and a length that no width divides.

use lowbeam::kernels::{Gpu, Kernel, Language, Params, Platform, Result, Trial};

const LENGTH: u32 = 100_003;

fn wgsl(params: &Params) -> String {
    let threads = params["threads"];
    let width = params["width"];
    let loads: Vec<String> = (0..width).map(|lane| format!("x[first + {lane}]")).collect();
    let loads = loads.join(", ");
    format!(
        "struct Line {{ a: f32, b: f32 }}
        @group(0) @binding(0) var<uniform> line: Line;
        @group(0) @binding(1) var<storage, read> x: array<f32>;
        @group(0) @binding(2) var<storage, read_write> y: array<f32>;

        @compute @workgroup_size({threads})
        fn main_kernel(@builtin(global_invocation_id) id: vec3u) {{
            let first = {width} * id.x;
            if first + {width} <= arrayLength(&y) {{
                let vector = line.a * vec{width}f({loads}) + line.b;
                for (var lane = 0u; lane < {width}; lane++) {{ y[first + lane] = vector[lane]; }}
            }} else {{
                for (var i = first; i < arrayLength(&y); i++) {{ y[i] = line.a * x[i] + line.b; }}
            }}
        }}"
    )
}

fn main() -> Result<()> {
    let kernel =
        Kernel::new("affine", "y = a x + b", wgsl).parameter("threads", [64, 128, 256]).parameter("width", [4, 3, 2]);

    let a = 1.5;
    let b = -0.25;
    let x: Vec<f32> = (0..LENGTH).map(|i| (i as f32).sin()).collect();
    let y: Vec<f32> = x.iter().map(|x| a * x + b).collect();
    let trial = Trial::new(|params| [LENGTH.div_ceil(params["threads"] * params["width"]), 1, 1]);
    let trial = trial.uniform(&[a, b]).input(&x).expect_f32(&y, 1e-6);

    let gpu = Gpu::open(0)?;
    kernel.candidates()?.iter().try_for_each(|params| kernel.check(params, &trial, &gpu))?;
    let tuned = kernel.tune(&trial, &gpu)?;
    println!("{} takes {:?}", tuned.params, tuned.time);
    for language in [Language::Msl, Language::Hlsl, Language::SpirV] {
        let emitted = kernel.emit(&tuned.params, &Platform::new(language))?;
        println!("{}// {} bytes of {language}", emitted.header(), emitted.bytes().len());
    }
    Ok(())
}

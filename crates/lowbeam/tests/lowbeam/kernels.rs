//! Users' own GPU kernels.

use crate::skip;
use lowbeam::kernels::{ErrorKind::*, Gpu, Kernel, Trial};

#[test]
fn a_gpu_reports_what_is_wrong_with_a_kernel_and_tunes_past_it() {
    assert_eq!(Gpu::open(99).unwrap_err().kind(), Device);
    let gpu = match Gpu::open(0) {
        Ok(gpu) => gpu,
        Err(why) => return skip::for_tool(why),
    };
    // With a step of 2, it is quicker and leaves numbers out.
    let kernel = Kernel::new("count", "y[i] = i", |params| {
        format!(
            "@group(0) @binding(0) var<storage, read_write> y: array<u32>;
            @compute @workgroup_size(1) fn main_kernel() {{
                for (var i = 0u; i < arrayLength(&y); i += {}) {{ y[i] = i; }}
            }}",
            params["step"]
        )
    });
    let kernel = kernel.parameter("step", [2, 1]).cache(concat!(env!("CARGO_TARGET_TMPDIR"), "/kernels"));
    let trial = |blocks| Trial::new(move |_| [blocks, 1, 1]).expect_u32(&Vec::from_iter(0..1001));
    for (trial, kind, words) in [
        (trial(1), Disagrees, "number 1 of output 0"),
        (trial(u32::MAX), Unsupported, "limit"),
        (trial(1).input(&[0u32]), Device, "buffers"),
    ] {
        let error = kernel.check(&kernel.defaults(), &trial, &gpu).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
    }
    assert_eq!(kernel.tune(&trial(1), &gpu).unwrap().params["step"], 1);
    assert!(kernel.tune(&trial(1), &gpu).unwrap().cached);
}

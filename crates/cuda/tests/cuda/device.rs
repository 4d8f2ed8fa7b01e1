//! Runs the conformance cases on the first CUDA GPU, if there is one.

use crate::skip;
use lowbeam_cuda::{Cuda, Options, device_count};
use lowbeam_diagnostics::conformance::{Case, cases, check_each, check_steps};

#[test]
fn the_gpu_matches_the_reference() {
    if device_count() == 0 {
        return skip::for_hardware("there is no CUDA device");
    }
    let fast = Cuda::new(Options::default()).unwrap();
    let deterministic = Cuda::new(Options { deterministic: true, ..Options::default() }).unwrap();
    check_steps(&fast).unwrap();
    check_steps(&deterministic).unwrap();
    let check = |case: &Case| {
        case.check(&fast)?;
        case.check_invariance(&[&deterministic])
    };
    check_each(&cases(), check).unwrap_or_else(|failures| panic!("{failures}"));
}

/// Their instructions differ, and so do the compiler's faults.
#[test]
fn the_kernels_of_other_gpus_match_the_reference() {
    for sm_arch in [75, 80, 100] {
        match Cuda::new(Options { sm_arch: Some(sm_arch), ..Options::default() }) {
            Ok(cuda) => check_each(&cases(), |case| case.check(&cuda).map(drop))
                .unwrap_or_else(|failures| panic!("SM architecture {sm_arch}: {failures}")),
            Err(error) => skip::for_hardware(error),
        }
    }
}

#[test]
fn a_device_that_is_not_there_is_refused_with_a_remedy() {
    // The second try shows that a failure leaves nothing behind in the registry of GPUs.
    for _ in 0..2 {
        let error = Cuda::new(Options { ordinal: 99, ..Options::default() }).err().unwrap().to_string();
        assert!(error.contains("run on the CPU") || error.contains("lowbeam devices"), "{error}");
    }
}

//! Compiles the kernels for each architecture, which needs only NVRTC, and runs them where there is a GPU.

use lowbeam_cuda::{Compiler, Cuda, Options, device_count};
use lowbeam_diagnostics::conformance::{Case, cases, check_each, check_steps};
use lowbeam_gpu::kernel::{Schedule, Source, Spec, Target, generate};
use lowbeam_gpu::{Bucket, sources};
use lowbeam_plan::NormKind;
use rayon::prelude::*;
use std::collections::HashSet;
use std::io::Write;

/// Written past the test harness's capture, so that it shows.
fn skip(why: impl std::fmt::Display) {
    std::io::stderr().write_all(format!("skipped: {why}\n").as_bytes()).unwrap();
}

fn bucket(rows: usize) -> Bucket {
    let spans = if rows <= 64 { rows } else { 1 };
    Bucket { rows, outputs: spans, spans, decoding: rows <= 64, samples: true, max_kv_len: 0 }
}

/// The rows of a whole model's steps, by turn. Hopper has an instruction for each size, so it takes all.
const SIZES: [&[usize]; 4] = [&[1, 8, 512], &[1, 4, 16, 512], &[1, 4, 8, 16, 32, 64, 512], &[1, 64]];

/// Every template. The four architectures take turns at the layouts, whose decoding is the same for all.
fn kernels(target: &Target, turn: usize) -> Vec<Source> {
    let adapters = [Spec::Shrink { width: 4096, norm: Some(NormKind::Rms) }, Spec::Expand];
    let adapters = adapters.map(|spec| generate(&spec, &Schedule::choose(&spec, target).unwrap(), target));
    let (mut seen, mut kernels, mut turns) = (HashSet::new(), Vec::from(adapters), (0..8).cycle().map(|i| i / 2));
    for case in cases() {
        let has = |words: &[&str]| words.iter().any(|word| case.name.contains(word));
        let (rows, deterministic): (&[usize], &[bool]) = match () {
            _ if has(&["model qwen3_5_moe q4tp"]) => (SIZES[turn], &[false]),
            _ if has(&["8-bit cache, attention 8/2"]) => (&[1, 512], &[false, true]),
            _ if has(&["8-bit"]) => continue,
            _ if has(&["linear Q4_0 64x512", "linear q1s 130x", "fused q8_2f"]) => (&[1, 64], &[false, true]),
            _ if has(&["attention 8/2", "delta rule, 2 heads of 128"]) => (&[1, 512], &[false, true]),
            _ if has(&["attention 6/1", "attention 2/2", "recurrent"]) => (&[1, 512], &[false]),
            _ if has(&[" 64x512", "embed", "fused blr", "fused vbit", "fused Q4_K", "model gpt2 bf16"]) => {
                if turns.next() != Some(turn) {
                    continue;
                }
                (&[1, 64], &[false])
            }
            _ => continue,
        };
        let (plan, buckets) = (case.plan().unwrap(), rows.iter().copied().map(bucket).collect::<Vec<_>>());
        for &deterministic in deterministic {
            let sources = sources(&plan, target, deterministic, &buckets).unwrap();
            kernels.extend(sources.into_iter().filter(|source| seen.insert(source.digest())));
        }
    }
    kernels
}

fn compiles(capability: u32, level: u32, shared_kib: usize, turn: usize) {
    let compiler = match Compiler::find(None) {
        Ok(compiler) => compiler,
        Err(error) => return skip(error),
    };
    let kernels = kernels(&Target::cuda(level, 60, shared_kib << 10), turn);
    assert_eq!(kernels.iter().map(|source| source.name).collect::<HashSet<_>>().len(), 16, "a template is missing");
    // Only Hopper's instructions can draw a remark from the optimiser, which takes most of the time.
    let hasty = (capability != 90 && compiler.version >= (13, 0)).then(|| "--Ofast-compile=max".into());
    let options: Vec<_> = Compiler::options(capability).into_iter().chain(hasty).collect();
    kernels.par_iter().for_each(|source| {
        let (binary, remarks) = compiler.compile(source, &options).unwrap();
        assert!(binary.starts_with(b"\x7fELF") && !remarks.contains("Performance Loss"), "{}: {remarks}", source.name);
    });
}

#[test]
fn kernels_compile_for_turing() {
    compiles(75, 75, 64, 0);
}

#[test]
fn kernels_compile_for_ampere() {
    compiles(80, 80, 99, 1);
}

#[test]
fn kernels_compile_for_hopper() {
    compiles(90, 90, 227, 2);
}

#[test]
fn kernels_compile_for_blackwell() {
    compiles(120, 80, 99, 3);
}

#[test]
fn every_case_has_a_schedule_on_the_smallest_gpu() {
    let target = Target::cuda(75, 14, 64 << 10);
    for case in cases() {
        for deterministic in [false, true] {
            let sources = sources(&case.plan().unwrap(), &target, deterministic, &[1, 8, 64, 2048].map(bucket));
            assert!(sources.as_ref().is_ok_and(|sources| !sources.is_empty()), "{}: {:?}", case.name, sources.err());
        }
    }
}

#[test]
fn the_gpu_matches_the_reference() {
    if device_count() == 0 {
        return skip("there is no CUDA device");
    }
    let [fast, deterministic] =
        [false, true].map(|deterministic| Cuda::new(Options { deterministic, ..Options::default() }).unwrap());
    check_steps(&fast).and_then(|()| check_steps(&deterministic)).unwrap();
    let check = |case: &Case| case.check(&fast).and_then(|_| case.check_invariance(&[&deterministic]));
    check_each(&cases(), check).unwrap_or_else(|failures| panic!("{failures}"));
}

/// Their instructions differ, and so do the compiler's faults.
#[test]
fn the_kernels_of_older_gpus_match_the_reference() {
    for level in [75, 80] {
        match Cuda::new(Options { level: Some(level), ..Options::default() }) {
            Ok(cuda) => check_each(&cases(), |case| case.check(&cuda).map(drop))
                .unwrap_or_else(|failures| panic!("level {level}: {failures}")),
            Err(error) => skip(error),
        }
    }
}

#[test]
fn a_device_that_is_not_there_is_refused_with_a_remedy() {
    let error = Cuda::new(Options { ordinal: 99, ..Options::default() }).err().unwrap().to_string();
    assert!(error.contains("run on the CPU") || error.contains("lowbeam devices"), "{error}");
}

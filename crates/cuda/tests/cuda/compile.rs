//! Compiles every template for each architecture, which needs NVRTC but no GPU.

use crate::skip;
use lowbeam_cuda::Compiler;
use lowbeam_diagnostics::conformance::cases;
use lowbeam_gpu::kernel::{Schedule, Source, Spec, Target, generate};
use lowbeam_gpu::{Bucket, DeviceModel, GraphKey, NullMemory, Schedules, StepAddresses, lower, sources};
use lowbeam_plan::{Capacity, NormKind};
use rayon::prelude::*;
use std::collections::{BTreeSet, HashSet};
use std::path::Path;

/// A generation of GPUs to compile for.
struct Architecture {
    capability: u32,
    /// The architecture whose kernels it takes.
    sm_arch: u32,
    shared_kib: usize,
    /// The rows of the steps of a whole model. Hopper has a `wgmma` for each size, so it takes all.
    model_rows: &'static [usize],
    /// Which quarter of the weight layouts it takes. They are dequantised alike on all architectures.
    layout_share: usize,
}

#[test]
fn kernels_compile_for_turing() {
    compile_all(Architecture {
        capability: 75,
        sm_arch: 75,
        shared_kib: 64,
        model_rows: &[1, 8, 512],
        layout_share: 0,
    });
}

#[test]
fn kernels_compile_for_ampere() {
    let model_rows = &[1, 4, 16, 512];
    compile_all(Architecture { capability: 80, sm_arch: 80, shared_kib: 99, model_rows, layout_share: 1 });
}

#[test]
fn kernels_compile_for_hopper() {
    let model_rows = &[1, 4, 8, 16, 32, 64, 512];
    compile_all(Architecture { capability: 90, sm_arch: 90, shared_kib: 227, model_rows, layout_share: 2 });
}

#[test]
fn kernels_compile_for_blackwell() {
    compile_all(Architecture { capability: 120, sm_arch: 100, shared_kib: 99, model_rows: &[1, 64], layout_share: 3 });
}

#[test]
fn every_case_has_a_schedule_on_the_smallest_gpu() {
    let target = Target::cuda(75, 14, 64 << 10);
    let capacity = Capacity { rows: 2048, outputs: 64, context: 4096, pages: 1, window_pages: 1, slots: 1 };
    let schedules = Schedules::new(target);
    for case in cases() {
        let model = DeviceModel::load(&case.plan().unwrap(), capacity, &target, &mut NullMemory).unwrap();
        // These are the steps that loading lowers.
        for key in GraphKey::largest(&model, capacity) {
            for deterministic in [false, true] {
                let lowered = lower(&model, &schedules, deterministic, &key, StepAddresses::default());
                let launches = lowered.unwrap_or_else(|error| panic!("{}: {error}", case.name)).launches;
                assert!(!launches.is_empty(), "{}", case.name);
            }
        }
    }
}

#[test]
fn a_fault_in_a_kernel_is_reported_with_its_file_and_line() {
    let Some(compiler) = find_compiler() else { return };
    let mut source = default_source(&Spec::Timestamp, &Target::cuda(80, 60, 99 << 10));
    source.text = source.text.replace("args.batch", "args.misspelt");
    let error = compiler.compile(&source, &Compiler::options(80)).err().unwrap().to_string();

    let template = include_str!("../../../gpu/src/kernel/cuda/timestamp.cu");
    let line = 1 + template.lines().position(|line| line.contains("args.batch")).unwrap();
    assert!(error.contains("the timestamp kernel") && error.contains(&format!("timestamp.cu({line})")), "{error}");
}

#[test]
fn an_nvrtc_that_does_not_know_the_card_is_refused_with_its_version() {
    let Some(compiler) = find_compiler() else { return };
    let (major, minor) = compiler.version;
    let error = Compiler::find(995, None).err().unwrap().to_string();
    assert!(error.contains(&format!("version {major}.{minor} ({})", compiler.path.display())), "{error}");
    assert!(error.contains("does not know compute capability 99.5") && error.contains("--upgrade"), "{error}");
}

/// With these options a Hopper checks the kernels of Blackwell.
#[test]
fn blackwells_gemm_compiles_for_hopper_with_pdl_and_without_wgmma() {
    let Some(compiler) = find_compiler() else { return };
    let case = cases().into_iter().find(|case| case.name == "linear Q4_0 64x512").unwrap();
    let kernels = sources(&case.plan().unwrap(), &Target::cuda(100, 132, 99 << 10), false, &[bucket(64)]).unwrap();
    let mut gemm = kernels.into_iter().find(|source| source.name == "gemm").unwrap();
    // An unknown instruction fails the compilation if, and only if, the kernel has it.
    gemm.text = gemm.text.replace("\"wgmma.", "\"unknown.").replace(" wgmma.", " unknown.");
    compiler.compile(&gemm, &Compiler::options(90)).unwrap();
    gemm.text = gemm.text.replace("griddepcontrol.wait", "unknown.wait");
    let error = compiler.compile(&gemm, &Compiler::options(90)).err().unwrap().to_string();
    assert!(error.contains("unknown"), "{error}");
}

/// An NVRTC that knows all the architectures that are tested.
pub fn find_compiler() -> Option<Compiler> {
    Compiler::find(120, None).map_err(skip::for_tool).ok()
}

fn compile_all(architecture: Architecture) {
    let Some(compiler) = find_compiler() else { return };
    let kernels = kernels_to_compile(&architecture);
    let covered: BTreeSet<String> = kernels.iter().map(|source| source.name.to_owned()).collect();
    let mut templates = template_names(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../gpu/src/kernel/cuda"));
    // The chunked delta rule needs TF32.
    templates.retain(|name| architecture.sm_arch >= 80 || !name.starts_with("delta_"));
    assert_eq!(covered, templates, "every template must be compiled");

    let mut options = Compiler::options(architecture.capability);
    // The optimiser takes most of the time, and only Hopper's instructions can draw a remark from it.
    if architecture.capability != 90 && compiler.version >= (13, 0) {
        options.push("--Ofast-compile=max".into());
    }
    kernels.par_iter().for_each(|source| {
        let compiled = compiler.compile(source, &options).unwrap();
        assert!(compiled.cubin.starts_with(b"\x7fELF"), "{}", source.name);
        // With this remark, the compiler says that it has made the `wgmma`s synchronous.
        assert!(!compiled.log.contains("Performance Loss"), "{}: {}", source.name, compiled.log);
    });
}

/// The names of the `.cu` files in a folder and below it.
fn template_names(folder: &Path) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for entry in folder.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            names.extend(template_names(&path));
        } else if path.extension().is_some_and(|extension| extension == "cu") {
            names.insert(path.file_stem().unwrap().to_string_lossy().into_owned());
        }
    }
    names
}

/// A step of up to 64 rows decodes so many sequences, and a larger one prefills one sequence.
pub fn bucket(rows: usize) -> Bucket {
    let decoding = rows <= 64;
    let spans = if decoding { rows } else { 1 };
    Bucket { rows, outputs: spans, spans, decoding, samples: true, max_kv_len: 0 }
}

fn default_source(spec: &Spec, target: &Target) -> Source {
    generate(spec, &Schedule::choose(spec, target).unwrap(), target)
}

/// The distinct kernels of a choice of conformance cases, and those that none of these cases launches.
fn kernels_to_compile(architecture: &Architecture) -> Vec<Source> {
    let target = Target::cuda(architecture.sm_arch, 60, architecture.shared_kib << 10);
    let shrink = Spec::Shrink { width: 4096, norm: Some(NormKind::Rms) };
    let transform = Spec::Transform { block_len: 1024 };
    let other_specs = [
        shrink,
        transform,
        Spec::Expand,
        Spec::ExpertEpilogue,
        Spec::Regroup,
        Spec::ImageFeatures,
        Spec::Rope,
        Spec::Timestamp,
        Spec::Bandwidth,
    ];
    let mut kernels: Vec<Source> = other_specs.iter().map(|spec| default_source(spec, &target)).collect();

    let mut layout_cases = 0;
    for case in cases() {
        let is_any = |names: &[&str]| names.iter().any(|name| case.name.contains(name));
        // The rows of the case's steps, and whether its deterministic kernels are compiled too.
        let (rows, also_deterministic): (&[usize], bool) = if is_any(&["model qwen3_5_moe q4tp"]) {
            (architecture.model_rows, false)
        } else if is_any(&["8-bit cache, attention 8/2"]) {
            (&[1, 512], true)
        } else if is_any(&["8-bit"]) {
            continue;
        } else if is_any(&["linear Q4_0 64x512", "linear q1s 130x", "fused q8_2f"]) {
            (&[1, 64], true)
        } else if is_any(&["attention 8/2", "delta rule, 2 heads of 128"]) {
            (&[1, 512], true)
        } else if is_any(&["encoder attention, 3/3"]) {
            (&[512], false)
        } else if is_any(&["latents, 20"]) {
            (&[1, 512], false)
        } else if is_any(&["basis in order, Q1_0"]) {
            (&[1, 64], false)
        } else if is_any(&["attention 6/1", "attention 2/2", "attention 3/1", "recurrent", "sparse 8/1", "streams 4x"])
        {
            (&[1, 512], false)
        } else if is_any(&[" 64x512", "embed", "fused blr", "fused vbit", "fused Q4_K", "model gpt2 bf16"]) {
            // These cases are dealt to the architectures two at a time.
            let share = layout_cases / 2 % 4;
            layout_cases += 1;
            if share != architecture.layout_share {
                continue;
            }
            (&[1, 64], false)
        } else {
            continue;
        };

        let plan = case.plan().unwrap();
        let buckets: Vec<Bucket> = rows.iter().copied().map(bucket).collect();
        kernels.extend(sources(&plan, &target, false, &buckets).unwrap());
        if also_deterministic {
            kernels.extend(sources(&plan, &target, true, &buckets).unwrap());
        }
    }
    let mut seen = HashSet::new();
    kernels.retain(|source| seen.insert(source.digest()));
    kernels
}

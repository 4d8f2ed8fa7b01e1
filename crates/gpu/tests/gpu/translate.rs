//! The runtime's WGSL validates and translates to MSL, HLSL and SPIR-V, and other people's tools accept the results.

use crate::skip;
use lowbeam_diagnostics::conformance::cases;
use lowbeam_gpu::kernel::{CooperativeMatrices, Schedule, Source, Spec, Target, WgslFeatures, generate};
use lowbeam_gpu::{Bucket, sources};
use lowbeam_kernels::{Feature, Language, Platform};
use lowbeam_plan::NormKind;
use rayon::prelude::*;
use std::collections::{BTreeSet, HashSet};
use std::{fs, path::Path, process::Command};

/// The templates that a device without cooperative matrices is never given.
const MATRIX_TEMPLATES: &[&str] = &["gemm", "gemm_narrow_matrices", "prepare"];
/// The template that a device with them is never given.
const TILED_TEMPLATES: &[&str] = &["gemm_tiled"];

const GLSLANG: &str = "glslangValidator";
const GLSLANG_OPTIONS: &str = "-D -V -S comp -e main_kernel --target-env vulkan1.2 -Od";
const SPIRV_VAL: &str = "spirv-val";
const SPIRV_VAL_OPTIONS: &str = "--target-env vulkan1.2";

/// Intrinsics of shader model 6.4 that glslang lacks.
const GLSLANG_PRELUDE: &str = "\
int4 signed_bytes(uint a) { return int4(a << uint4(24, 16, 8, 0)) >> 24; }
uint4 unsigned_bytes(uint a) { return (a << uint4(24, 16, 8, 0)) >> 24; }
int dot4add_i8packed(uint a, uint b, int c) { return c + dot(signed_bytes(a), signed_bytes(b)); }
uint dot4add_u8packed(uint a, uint b, uint c) { return c + dot(unsigned_bytes(a), unsigned_bytes(b)); }
";

#[test]
fn kernels_translate_with_no_optional_feature() {
    let features = WgslFeatures {
        max_threads: 256,
        subgroups: false,
        integer_dots: false,
        cooperative_matrices: None,
        emulated: false,
    };
    assert_all_translate(&Target::wgsl(features, 60, 16 << 10));
}

#[test]
fn kernels_translate_with_every_optional_feature() {
    let features = WgslFeatures {
        max_threads: 1024,
        subgroups: true,
        integer_dots: true,
        cooperative_matrices: Some(CooperativeMatrices::APPLE),
        emulated: false,
    };
    assert_all_translate(&Target::wgsl(features, 60, 32 << 10));
}

fn assert_all_translate(target: &Target) {
    let kernels = kernels(target);
    assert_covers_every_template(&kernels, target);
    let tools = Tools { has_glslang: is_installed(GLSLANG), has_spirv_val: is_installed(SPIRV_VAL) };
    let failures_of = |source: &Source| {
        [Language::Msl, Language::Hlsl, Language::SpirV].map(|language| {
            let error = translate(source, language, target, &tools).err()?;
            Some(format!("{} as {language}: {error}", source.name))
        })
    };
    let failures: BTreeSet<String> = kernels.par_iter().flat_map_iter(failures_of).flatten().collect();
    assert!(failures.is_empty(), "{}", Vec::from_iter(failures).join("\n"));
}

/// The distinct kernels to translate: every template, and every layout in the templates that read weights.
pub fn kernels(target: &Target) -> Vec<Source> {
    // No plan launches these without a LoRA adapter or a benchmark.
    let others = [Spec::Bandwidth, Spec::Shrink { width: 4096, norm: Some(NormKind::Rms) }, Spec::Expand];
    let mut kernels = Vec::from(others.map(|spec| generate(&spec, &Schedule::choose(&spec, target).unwrap(), target)));

    const FAST: &[bool] = &[false];
    const ALSO_DETERMINISTIC: &[bool] = &[false, true];
    // Each codec goes through a device's GEMM, and through the GEMV or the narrow GEMM.
    let codec_rows: &[usize] = if has_matrices(target) { &[8, 64] } else { &[1, 8, 64] };
    // These are words in the names of conformance cases, with the rows of the steps to lower.
    let chosen_cases: [(&str, &[usize], &[bool]); _] = [
        ("model qwen3_5_moe q4tp", &[1, 8, 512], FAST),
        ("model gpt2 bf16", &[1, 64], FAST),
        ("attention 8/2", &[1, 512], ALSO_DETERMINISTIC),
        ("attention 2/2", &[1, 512], ALSO_DETERMINISTIC),
        ("recurrent delta rule, 1", &[1, 512], ALSO_DETERMINISTIC),
        ("attention 3/1", &[1], FAST),
        ("encoder attention, 3/3", &[512], FAST),
        ("images in the embedding", &[1], FAST),
        ("latents, 3", &[1], FAST),
        ("experts as 5 heads", &[1], FAST),
        ("rows of a clamped SwiGLU", &[1], FAST),
        ("sparse 8/1", &[1, 512], FAST),
        ("streams 4x", &[1], FAST),
        ("rope of", &[1], FAST),
        ("fused blr", &[1, 8, 512], FAST),
        (" 64x512", codec_rows, FAST),
        ("embed", &[1], FAST),
    ];
    let cases = cases();
    for (words, rows, modes) in chosen_cases {
        let buckets: Vec<Bucket> = rows.iter().copied().map(bucket).collect();
        let matching: Vec<_> = cases.iter().filter(|case| case.name.contains(words)).collect();
        assert!(!matching.is_empty(), "no conformance case has {words:?} in its name");
        for case in matching {
            let plan = case.plan().unwrap();
            for &deterministic in modes {
                kernels.extend(sources(&plan, target, deterministic, &buckets).unwrap());
            }
        }
    }
    let mut seen = HashSet::new();
    kernels.retain(|source| seen.insert(source.digest()));
    kernels
}

fn has_matrices(target: &Target) -> bool {
    target.wgsl_features().unwrap().cooperative_matrices.is_some()
}

/// A step of a few rows decodes so many sequences, and a larger one prefills one.
fn bucket(rows: usize) -> Bucket {
    let decoding = rows <= 8;
    let spans = if decoding { rows } else { 1 };
    let max_kv_len = if decoding { 4096 } else { 0 };
    Bucket { rows, outputs: spans, spans, decoding, samples: true, max_kv_len }
}

/// Compares the kernels with the files, so that a new template cannot go untested.
pub fn assert_covers_every_template(kernels: &[Source], target: &Target) {
    let mut names: BTreeSet<&str> = kernels.iter().map(|source| source.name).collect();
    let unused = if has_matrices(target) { TILED_TEMPLATES } else { MATRIX_TEMPLATES };
    assert!(unused.iter().all(|name| !names.contains(name)), "one of {unused:?} is among {names:?}");
    names.extend(unused);
    let files = files_with_entry_points(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/kernel/wgsl"));
    assert!(files.len() >= names.len(), "{files:?} are too few for {names:?}");
    for file in files {
        // A template with two entry points has a file for each, such as `delta_decode`.
        let template = file.rsplit_once('_').map_or(file.as_str(), |(template, _)| template);
        assert!(names.contains(file.as_str()) || names.contains(template), "no kernel was made from {file}.wgsl");
    }
}

/// The stems of the WGSL files under a folder that have an entry point.
fn files_with_entry_points(folder: &Path) -> Vec<String> {
    let mut stems = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            stems.extend(files_with_entry_points(&path));
        } else if path.extension() == Some("wgsl".as_ref()) && fs::read_to_string(&path).unwrap().contains("@compute") {
            stems.push(path.file_stem().unwrap().to_string_lossy().into_owned());
        }
    }
    stems
}

struct Tools {
    has_glslang: bool,
    has_spirv_val: bool,
}

fn is_installed(tool: &str) -> bool {
    let is_found = Command::new(tool).arg("--version").output().is_ok();
    if !is_found {
        skip::for_tool(format!("{tool} is not installed"));
    }
    is_found
}

/// Translates a kernel, and has the language's tool check the result.
fn translate(source: &Source, language: Language, target: &Target, tools: &Tools) -> Result<(), String> {
    let features = target.wgsl_features().unwrap();
    let mut platform =
        Platform::new(language).limits(features.max_threads, target.shared_bytes).without(Feature::Int64);
    if !features.subgroups {
        platform = platform.without(Feature::Subgroups).without(Feature::F16);
    }
    let emitted = source.emit(source.name, source.digest(), &platform).map_err(|error| error.to_string());

    // HLSL has no cooperative matrices, so a DirectX device is never given those GEMMs.
    let is_gemm = ["gemm", "gemm_narrow_matrices"].contains(&source.name);
    if is_gemm && language == Language::Hlsl {
        return match emitted {
            Err(error) if error.contains("needs cooperative matrices") => Ok(()),
            Err(error) => Err(error),
            Ok(_) => Err("it was not refused".into()),
        };
    }
    let code = emitted?.bytes();
    match language {
        Language::Hlsl if tools.has_glslang => run_on(GLSLANG, GLSLANG_OPTIONS, adapt_for_glslang(&code).as_bytes()),
        // Debian's spirv-val is older than cooperative matrices.
        Language::SpirV if tools.has_spirv_val && !is_gemm => run_on(SPIRV_VAL, SPIRV_VAL_OPTIONS, &code),
        _ => Ok(()),
    }
}

/// Adds the prelude. Also, glslang cannot cast 0 to an array, as in `(float[8])0;`, so a variable stands in for each
/// such cast.
fn adapt_for_glslang(hlsl: &[u8]) -> String {
    let mut adapted = String::from(GLSLANG_PRELUDE);
    for (number, line) in str::from_utf8(hlsl).unwrap().lines().enumerate() {
        if let Some(up_to_lengths) = line.strip_suffix("])0;")
            && let Some((before_cast, array_type)) = up_to_lengths.rsplit_once('(')
            && let Some((item_type, lengths)) = array_type.split_once('[')
        {
            adapted += &format!("{item_type} zero{number}[{lengths}]; {before_cast}zero{number};\n");
        } else {
            adapted += &format!("{line}\n");
        }
    }
    adapted
}

/// Runs a tool on a file that holds `input`. If it fails, the error has the start of what it printed.
fn run_on(tool: &str, options: &str, input: &[u8]) -> Result<(), String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("input"), input).unwrap();
    let output = Command::new(tool).args(options.split(' ')).arg("input").current_dir(&folder).output().unwrap();
    if output.status.success() {
        return Ok(());
    }
    let printed: String = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).chars().take(400).collect();
    Err(format!("{tool} {options}: {printed}"))
}

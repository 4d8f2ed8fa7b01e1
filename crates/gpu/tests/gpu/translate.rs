//! The runtime's WGSL validates and translates, and other people's tools accept the translations.

use lowbeam_diagnostics::conformance::cases;
use lowbeam_gpu::kernel::{CooperativeMatrices, Schedule, Source, Spec, Target, WgslFeatures, generate};
use lowbeam_gpu::{Bucket, sources};
use lowbeam_kernels::{Feature, Language, Platform};
use lowbeam_plan::NormKind;
use rayon::prelude::*;
use std::{collections::HashSet, io::Write, process::Command};

/// Intrinsics of shader model 6.4 that glslang lacks.
const GLSLANG_PRELUDE: &str = "\
int4 signed_bytes(uint a) { return int4(a << uint4(24, 16, 8, 0)) >> 24; }
uint4 unsigned_bytes(uint a) { return (a << uint4(24, 16, 8, 0)) >> 24; }
int dot4add_i8packed(uint a, uint b, int c) { return c + dot(signed_bytes(a), signed_bytes(b)); }
uint dot4add_u8packed(uint a, uint b, uint c) { return c + dot(unsigned_bytes(a), unsigned_bytes(b)); }
";

/// glslang cannot cast 0 to an array, as in `(float[8])0;`, so a variable stands in for each such cast.
fn for_glslang(hlsl: &[u8]) -> Vec<u8> {
    let line = |(number, line): (usize, &str)| {
        let cast = line.strip_suffix("])0;").and_then(|rest| rest.rsplit_once('('));
        match cast.and_then(|(before, cast)| Some((before, cast.split_once('[')?))) {
            Some((before, (kind, sides))) => format!("{kind} zero{number}[{sides}]; {before}zero{number};\n"),
            None => format!("{line}\n"),
        }
    };
    let lines = str::from_utf8(hlsl).unwrap().lines().enumerate().map(line);
    [GLSLANG_PRELUDE.to_owned()].into_iter().chain(lines).collect::<String>().into_bytes()
}

fn bucket(rows: usize) -> Bucket {
    let (decoding, spans) = (rows <= 8, if rows <= 8 { rows } else { 1 });
    Bucket { rows, outputs: spans, spans, decoding, samples: true, max_kv_len: if decoding { 4096 } else { 0 } }
}

/// Every template, and every layout in each template that decodes weights.
fn kernels(device: WgslFeatures, shared_bytes: usize) -> Vec<Source> {
    let target = Target::wgsl(device, 60, shared_bytes);
    let others = [Spec::Bandwidth, Spec::Shrink { width: 4096, norm: Some(NormKind::Rms) }, Spec::Expand];
    let others = others.map(|spec| generate(&spec, &Schedule::choose(&spec, &target).unwrap(), &target));
    let (mut seen, mut kernels) = (HashSet::new(), Vec::from(others));
    for case in cases() {
        let has = |words: &[&str]| words.iter().any(|word| case.name.contains(word));
        let (rows, deterministic): (&[usize], &[bool]) = match () {
            _ if has(&["model qwen3_5_moe q4tp"]) => (&[1, 8, 512], &[false]),
            _ if has(&["attention 8/2", "attention 2/2", "recurrent delta rule, 1"]) => (&[1, 512], &[false, true]),
            _ if has(&["fused blr", "model gpt2 bf16"]) => (&[1, 64], &[false]),
            _ if has(&[" 64x512", "embed"]) => {
                (if device.cooperative_matrices.is_some() { &[64] } else { &[1] }, &[false])
            }
            _ => continue,
        };
        let (plan, buckets) = (case.plan().unwrap(), rows.iter().copied().map(bucket).collect::<Vec<_>>());
        for &deterministic in deterministic {
            let sources = sources(&plan, &target, deterministic, &buckets).unwrap();
            kernels.extend(sources.into_iter().filter(|source| seen.insert(source.digest())));
        }
    }
    kernels
}

/// Says that it is skipped, past the test harness's capture, if it is not.
fn installed(tool: &str) -> bool {
    let found = Command::new(tool).arg("--version").output().is_ok();
    if !found {
        std::io::stderr().write_all(format!("skipped: {tool} is not installed\n").as_bytes()).unwrap();
    }
    found
}

fn accepts(command: &str, input: &[u8]) -> Result<(), String> {
    let (folder, mut words) = (tempfile::tempdir().unwrap(), command.split(' '));
    std::fs::write(folder.path().join("input"), input).unwrap();
    let output = Command::new(words.next().unwrap()).args(words).arg("input").current_dir(&folder).output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).chars().take(400).collect::<String>();
    if output.status.success() { Ok(()) } else { Err(format!("{command}: {said}")) }
}

fn translates(device: WgslFeatures, shared_bytes: usize, templates: usize) {
    let kernels = kernels(device, shared_bytes);
    let names: HashSet<_> = kernels.iter().map(|source| source.name).collect();
    assert_eq!(names.len(), templates, "a template is missing from {names:?}");
    let (glslang, spirv_val) = (installed("glslangValidator"), installed("spirv-val"));
    let translate = |source: &Source, language| {
        let mut platform = Platform::new(language).limits(device.max_threads, shared_bytes).without(Feature::Int64);
        if !device.subgroups {
            platform = platform.without(Feature::Subgroups).without(Feature::F16);
        }
        let emitted = source.emit(source.name, source.digest(), &platform);
        // The one kernel that a device without cooperative matrices is never given.
        if source.name == "gemm" && language == Language::Hlsl {
            let refusal = emitted.err().map(|error| error.to_string()).unwrap_or_default();
            return if refusal.contains("needs cooperative matrices") { Ok(()) } else { Err(refusal) };
        }
        let code = emitted.map_err(|error| error.to_string())?.bytes();
        match language {
            Language::Hlsl if glslang => {
                accepts("glslangValidator -D -V -S comp -e main_kernel --target-env vulkan1.2 -Od", &for_glslang(&code))
            }
            // Debian's spirv-val is older than cooperative matrices.
            Language::SpirV if spirv_val && source.name != "gemm" => accepts("spirv-val --target-env vulkan1.2", &code),
            _ => Ok(()),
        }
    };
    let failures = kernels.par_iter().flat_map_iter(|source| {
        let failure = |language| Some(format!("{} as {language}: {}", source.name, translate(source, language).err()?));
        [Language::Msl, Language::Hlsl, Language::SpirV].into_iter().filter_map(failure).collect::<Vec<_>>()
    });
    let failures: std::collections::BTreeSet<String> = failures.collect();
    assert!(failures.is_empty(), "{}", Vec::from_iter(failures).join("\n"));
}

#[test]
fn kernels_translate_with_no_optional_feature() {
    translates(
        WgslFeatures {
            max_threads: 256,
            subgroups: false,
            integer_dots: false,
            cooperative_matrices: None,
            emulated: false,
        },
        16 << 10,
        14,
    );
}

#[test]
fn kernels_translate_with_every_optional_feature() {
    translates(
        WgslFeatures {
            max_threads: 1024,
            subgroups: true,
            integer_dots: true,
            cooperative_matrices: Some(CooperativeMatrices { side: 8, subgroup_size: 32 }),
            emulated: false,
        },
        32 << 10,
        17,
    );
}

//! Emitting, checking and tuning custom kernels, on a mock runner whose outputs and times are scripted.

use lowbeam_kernels::*;
use std::{cell::Cell, time::Duration};

const LANGUAGES: [Language; 4] = [Language::Wgsl, Language::Msl, Language::Hlsl, Language::SpirV];
const SPIRV_MAGIC: u32 = 0x0723_0203;

/// Returns a shader of three lines, which starts with `preamble` and stores the expression `value`.
fn wgsl(preamble: &str, threads: u32, value: &str) -> String {
    format!(
        "{preamble}\n@group(0) @binding(0) var<storage, read_write> y: array<f32>;\n\
         @compute @workgroup_size({threads}) fn main_kernel() {{ y[0] = {value}; }}"
    )
}

fn kernel() -> Kernel {
    Kernel::new("one", "y = 1", |params| wgsl("", params["threads"], "1.0")).parameter("threads", [8, 16, 32, 2048])
}

/// Returns a trial that expects `len` ones. Its grid is the number of threads, which tells the runner the candidate.
fn trial(len: usize) -> Trial {
    Trial::new(|params| [params["threads"], 1, 1]).expect_f32(&vec![1.0; len], 1e-3)
}

/// A runner on which more threads are faster.
struct ScriptedRunner {
    identity: &'static str,
    /// A candidate with this many threads or more writes nothing.
    wrong_from: u32,
    /// The number of jobs that have been timed.
    timed: Cell<usize>,
}

fn scripted(identity: &'static str, wrong_from: u32) -> ScriptedRunner {
    ScriptedRunner { identity, wrong_from, timed: Cell::new(0) }
}

impl Runner for ScriptedRunner {
    fn platform(&self) -> Platform {
        Platform::new(Language::Wgsl)
    }

    fn identity(&self) -> String {
        self.identity.into()
    }

    fn run(&self, job: &Job) -> Result<Vec<Vec<u8>>> {
        let (_, initial) = &job.buffers[0];
        if job.grid[0] >= self.wrong_from {
            return Ok(vec![initial.clone()]);
        }
        Ok(vec![1.0005f32.to_ne_bytes().repeat(initial.len() / size_of::<f32>())])
    }

    fn time(&self, job: &Job) -> Result<Duration> {
        self.timed.set(self.timed.get() + 1);
        Ok(Duration::from_secs(1) / job.grid[0])
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[test]
fn the_meaning_outlasts_schedules_and_languages_and_the_source_does_not() {
    let kernel = kernel();
    let mut source_hashes = Vec::new();
    let mut meaning_hashes = Vec::new();
    for threads in [8, 16] {
        for language in LANGUAGES {
            let emitted = kernel.emit(&kernel.defaults().with("threads", threads), &Platform::new(language)).unwrap();
            let header = emitted.header();
            match emitted.text() {
                Some(text) => assert!(text.starts_with(&header) && text.contains("main_kernel")),
                None => assert!(emitted.bytes().starts_with(&SPIRV_MAGIC.to_le_bytes())),
            }
            assert!(header.contains(&emitted.meaning_hash()) && header.contains(&emitted.source_hash()));
            // Metal takes the size of a workgroup at launch, so its source does not depend on it.
            assert!(!source_hashes.contains(&emitted.source_hash()) || language == Language::Msl);
            source_hashes.push(emitted.source_hash());
            meaning_hashes.push(emitted.meaning_hash());
        }
    }
    meaning_hashes.dedup();
    assert_eq!(meaning_hashes.len(), 1);
}

#[test]
fn refusals_name_their_cause() {
    use ErrorKind::*;
    let emit = |source: String, platform: Platform| {
        let kernel = Kernel::new("k", "", move |_| source.clone());
        kernel.emit(&kernel.defaults(), &platform)
    };
    let webgpu = Platform::new(Language::Wgsl);
    let cuda = Platform::new(Language::Cuda);
    for (preamble, value, feature) in [
        ("enable f16;", "f32(f16(y[1]))", Feature::F16),
        ("", "f32(i64(y[1]))", Feature::Int64),
        ("", "subgroupAdd(y[1])", Feature::Subgroups),
    ] {
        for platform in LANGUAGES.map(Platform::new) {
            emit(wgsl(preamble, 8, value), platform.clone()).unwrap();
            let without_feature = emit(wgsl(preamble, 8, value), platform.without(feature));
            assert_refused(without_feature, Unsupported, &format!("needs {feature}"));
        }
    }
    assert_refused(emit(wgsl("", 8, "missing"), webgpu.clone()), Invalid, "line 3");
    assert_refused(emit(wgsl("", 8, "1.0").replace("main_kernel", "go"), webgpu.clone()), Invalid, "main_kernel");
    assert_refused(emit(wgsl("", 512, "1.0"), webgpu.clone().limits(256, 0)), Unsupported, "limit of 256");
    let shared = wgsl("var<workgroup> s: array<f32, 8193>;", 8, "s[0]");
    assert_refused(emit(shared, webgpu.clone()), Unsupported, "32772 bytes of shared memory");

    let params = kernel().defaults();
    assert_refused(kernel().emit(&params, &cuda), Unsupported, "no CUDA source");
    let with_cuda = kernel().cuda(|params| format!("// {params}"));
    assert!(with_cuda.emit(&params, &cuda).unwrap().text().unwrap().ends_with("// threads=8"));
    assert_refused(with_cuda.needs(Feature::RayQueries).emit(&params, &cuda), Unsupported, "ray queries");
    assert_refused(kernel().emit(&params.with("thread", 8), &webgpu), Invalid, "thread=8");
    assert_refused(kernel().parameter("a", []).candidates(), Invalid, "no values");
    assert_refused(kernel().parameter("a", 0..).candidates(), Invalid, "over 4096");
}

#[test]
fn a_check_holds_outputs_to_their_tolerance() {
    let check = |trial: Trial, wrong_from| kernel().check(&kernel().defaults(), &trial, &scripted("a", wrong_from));
    let empty = || Trial::new(|_| [1; 3]);
    check(trial(3), 99).unwrap();
    assert_refused(check(trial(3), 0), ErrorKind::Disagrees, "number 0 of output 0 is NaN, not 1.0");
    assert_refused(check(empty().expect_f32(&[1.0005, 1.0], 1e-4), 99), ErrorKind::Disagrees, "number 1 ");
    assert_refused(check(empty().expect_f32(&[f32::INFINITY], 1e-4), 99), ErrorKind::Disagrees, "not inf");
    assert_refused(check(empty().expect_f32(&[f32::NAN], 1e-4), 0), ErrorKind::Disagrees, "not NaN");
    assert_refused(check(empty().expect_u32(&[0]), 0), ErrorKind::Disagrees, "not 0");
    assert_refused(check(empty().input(&[1u32]), 99), ErrorKind::Invalid, "expects nothing");
    assert_refused(check(trial(1).input(&[1u8]), 99), ErrorKind::Invalid, "buffer 1");
}

#[test]
fn tuning_keeps_the_fastest_candidate_that_agrees() {
    let folder = tempfile::tempdir().unwrap();
    let tune = |len, identity, wrong_from| {
        let runner = scripted(identity, wrong_from);
        let tuned = kernel().cache(folder.path()).tune(&trial(len), &runner).unwrap();
        assert_eq!(tuned.cached, runner.timed.get() == 0);
        assert_eq!(tuned.unsaved, None);
        tuned
    };

    let first = tune(4, "a", 32);
    let rejections: Vec<ErrorKind> = first.rejected.iter().map(|(_, error)| error.kind()).collect();
    assert_eq!(first.params["threads"], 16);
    assert!(!first.cached);
    assert_eq!(rejections, [ErrorKind::Disagrees, ErrorKind::Unsupported]);

    let again = tune(4, "a", 32);
    assert_eq!(again.params["threads"], 16);
    assert!(again.cached);
    assert!(again.rejected.is_empty());

    // A cached result holds only for the same runner and trial, and only while it agrees and its file is sound.
    assert!(!tune(4, "another driver", 32).cached);
    assert!(!tune(8, "a", 32).cached);
    assert_eq!(tune(4, "a", 16).params["threads"], 8, "the kept winner no longer agrees");
    for file in std::fs::read_dir(folder.path()).unwrap() {
        std::fs::write(file.unwrap().path(), "damaged").unwrap();
    }
    assert!(!tune(4, "a", 16).cached);

    let all_wrong = kernel().cache(folder.path()).tune(&trial(4), &scripted("a", 0));
    assert_refused(all_wrong, ErrorKind::Disagrees, "no candidate");

    // A cache that cannot be written is reported, and does not fail the tuning.
    let file = tempfile::NamedTempFile::new().unwrap();
    assert!(kernel().cache(file.path()).tune(&trial(4), &scripted("a", 99)).unwrap().unsaved.is_some());
}

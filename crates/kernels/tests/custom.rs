//! Other programs' kernels, on a runner whose answers and times are scripted.

use lowbeam_kernels::*;
use std::{cell::Cell, time::Duration};

const LANGUAGES: [Language; 4] = [Language::Wgsl, Language::Msl, Language::Hlsl, Language::SpirV];

fn wgsl(top: &str, threads: u32, value: &str) -> String {
    format!(
        "{top}\n@group(0) @binding(0) var<storage, read_write> y: array<f32>;\n\
         @compute @workgroup_size({threads}) fn main_kernel() {{ y[0] = {value}; }}"
    )
}

fn kernel() -> Kernel {
    Kernel::new("one", "y = 1", |params| wgsl("", params["threads"], "1.0")).parameter("threads", [8, 16, 32, 2048])
}

fn trial(len: usize) -> Trial {
    Trial::new(|params| [params["threads"], 1, 1]).expect_f32(&vec![1.0; len], 1e-3)
}

/// More threads are faster, and from `wrong` on they write nothing.
struct Scripted {
    identity: &'static str,
    wrong: u32,
    timed: Cell<usize>,
}

fn scripted(identity: &'static str, wrong: u32) -> Scripted {
    Scripted { identity, wrong, timed: Cell::new(0) }
}

impl Runner for Scripted {
    fn platform(&self) -> Platform {
        Platform::new(Language::Wgsl)
    }

    fn identity(&self) -> String {
        self.identity.into()
    }

    fn run(&self, job: &Job) -> Result<Vec<Vec<u8>>> {
        let untouched = job.buffers[0].1.clone();
        Ok(vec![if job.grid[0] < self.wrong { 1.0005f32.to_ne_bytes().repeat(untouched.len() / 4) } else { untouched }])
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
    let (kernel, mut sources, mut meanings) = (kernel(), Vec::new(), Vec::new());
    for (threads, language) in [8, 16].into_iter().flat_map(|threads| LANGUAGES.map(|language| (threads, language))) {
        let emitted = kernel.emit(&kernel.defaults().with("threads", threads), &Platform::new(language)).unwrap();
        match emitted.text() {
            Some(text) => assert!(text.starts_with(&emitted.header()) && text.contains("main_kernel")),
            None => assert!(emitted.bytes().starts_with(&0x0723_0203u32.to_le_bytes())),
        }
        assert!(
            emitted.header().contains(&emitted.meaning_hash()) && emitted.header().contains(&emitted.source_hash())
        );
        // Metal takes the size of a workgroup at launch.
        assert!(!sources.contains(&emitted.source_hash()) || language == Language::Msl);
        sources.push(emitted.source_hash());
        meanings.push(emitted.meaning_hash());
    }
    meanings.dedup();
    assert_eq!(meanings.len(), 1);
}

#[test]
fn refusals_name_their_cause() {
    use ErrorKind::*;
    let emit = |source: String, platform: Platform| {
        let kernel = Kernel::new("k", "", move |_| source.clone());
        kernel.emit(&kernel.defaults(), &platform)
    };
    let (any, cuda) = (Platform::new(Language::Wgsl), Platform::new(Language::Cuda));
    for (top, value, feature) in [
        ("enable f16;", "f32(f16(y[1]))", Feature::F16),
        ("", "f32(i64(y[1]))", Feature::Int64),
        ("", "subgroupAdd(y[1])", Feature::Subgroups),
    ] {
        for platform in LANGUAGES.map(Platform::new) {
            emit(wgsl(top, 8, value), platform.clone()).unwrap();
            assert_refused(
                emit(wgsl(top, 8, value), platform.without(feature)),
                Unsupported,
                &format!("needs {feature}"),
            );
        }
    }
    assert_refused(emit(wgsl("", 8, "missing"), any.clone()), Invalid, "line 3");
    assert_refused(emit(wgsl("", 8, "1.0").replace("main_kernel", "go"), any.clone()), Invalid, "main_kernel");
    assert_refused(emit(wgsl("", 512, "1.0"), any.clone().limits(256, 0)), Unsupported, "limit of 256");
    let shared = wgsl("var<workgroup> s: array<f32, 8193>;", 8, "s[0]");
    assert_refused(emit(shared, any.clone()), Unsupported, "32772 bytes of shared memory");

    let params = kernel().defaults();
    assert_refused(kernel().emit(&params, &cuda), Unsupported, "no CUDA source");
    let both = kernel().cuda(|params| format!("// {params}"));
    assert!(both.emit(&params, &cuda).unwrap().text().unwrap().ends_with("// threads=8"));
    assert_refused(both.needs(Feature::RayQueries).emit(&params, &cuda), Unsupported, "ray queries");
    assert_refused(kernel().emit(&params.with("thread", 8), &any), Invalid, "thread=8");
    assert_refused(kernel().parameter("a", []).candidates(), Invalid, "no values");
    assert_refused(kernel().parameter("a", 0..).candidates(), Invalid, "over 4096");
}

#[test]
fn a_check_holds_outputs_to_their_tolerance() {
    let check = |trial: Trial, wrong| kernel().check(&kernel().defaults(), &trial, &scripted("a", wrong));
    let new = || Trial::new(|_| [1; 3]);
    check(trial(3), 99).unwrap();
    assert_refused(check(trial(3), 0), ErrorKind::Disagrees, "number 0 of output 0 is NaN, not 1.0");
    assert_refused(check(new().expect_f32(&[1.0005, 1.0], 1e-4), 99), ErrorKind::Disagrees, "number 1 ");
    assert_refused(check(new().expect_f32(&[f32::INFINITY], 1e-4), 99), ErrorKind::Disagrees, "not inf");
    assert_refused(check(new().expect_f32(&[f32::NAN], 1e-4), 0), ErrorKind::Disagrees, "not NaN");
    assert_refused(check(new().expect_u32(&[0]), 0), ErrorKind::Disagrees, "not 0");
    assert_refused(check(new().input(&[1u32]), 99), ErrorKind::Invalid, "expects nothing");
    assert_refused(check(trial(1).input(&[1u8]), 99), ErrorKind::Invalid, "buffer 1");
}

#[test]
fn tuning_keeps_the_fastest_candidate_that_agrees() {
    let folder = tempfile::tempdir().unwrap();
    let tune = |len, identity, wrong| {
        let runner = scripted(identity, wrong);
        let tuned = kernel().cache(folder.path()).tune(&trial(len), &runner).unwrap();
        assert_eq!((tuned.cached, &tuned.unsaved), (runner.timed.get() == 0, &None));
        (tuned.params["threads"], tuned.cached, tuned.rejected.iter().map(|(_, why)| why.kind()).collect::<Vec<_>>())
    };
    assert_eq!(tune(4, "a", 32), (16, false, vec![ErrorKind::Disagrees, ErrorKind::Unsupported]));
    assert_eq!(tune(4, "a", 32), (16, true, vec![]));
    assert!(!tune(4, "another driver", 32).1 && !tune(8, "a", 32).1);
    assert_eq!(tune(4, "a", 16).0, 8, "the kept winner no longer agrees");
    std::fs::read_dir(folder.path()).unwrap().for_each(|file| std::fs::write(file.unwrap().path(), "damaged").unwrap());
    assert!(!tune(4, "a", 16).1);

    assert_refused(
        kernel().cache(folder.path()).tune(&trial(4), &scripted("a", 0)),
        ErrorKind::Disagrees,
        "no candidate",
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    assert!(kernel().cache(file.path()).tune(&trial(4), &scripted("a", 99)).unwrap().unsaved.is_some());
}

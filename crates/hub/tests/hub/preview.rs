//! Judging a model by its headers, in a format of the tests' own.

use std::{fs, ops::Range, path::Path};

use lowbeam_hub::{HeaderCheck, Inspected, Result};

use crate::{
    Setup, assert_refused,
    mock::Fault::{self, *},
    name,
};

const FILE: &str = "m-Q4_0.gguf";
const FILE_BYTES: usize = 3 << 20;
/// The header has two parts. The first is longer than what is fetched at first.
const FIRST_PART_BYTES: usize = 300_000;
const SECOND_PART: Range<usize> = 2 << 20..(2 << 20) + 100;
/// All that is fetched for the header.
const HEADER_OFFSETS: [usize; 3] = [0, 256 << 10, SECOND_PART.start];

/// It refuses a model whose header ends in `N`.
const CHECK: HeaderCheck = HeaderCheck { locate, judge };

fn locate(start: &[u8]) -> Option<Vec<Range<u64>>> {
    let ranges = [0..10, SECOND_PART.start as u64..SECOND_PART.end as u64, u64::MAX - 1..u64::MAX];
    (start.len() >= FIRST_PART_BYTES).then(|| ranges.into())
}

fn judge(path: &Path) -> Result<(), String> {
    let preview = fs::read(path).unwrap();
    assert_eq!(preview.len(), FILE_BYTES);
    assert!(preview[..FIRST_PART_BYTES].iter().chain(&preview[SECOND_PART]).all(|&byte| byte != 0));
    assert!(preview[SECOND_PART.end..].iter().all(|&byte| byte == 0));
    if preview[SECOND_PART.end - 1] == b'N' { Err(format!("{}: it cannot run", path.display())) } else { Ok(()) }
}

fn setup(verdict: u8, faults: &[Fault]) -> Setup {
    let setup = Setup::new(&[]);
    let mut content = vec![1; FILE_BYTES];
    content[SECOND_PART.end - 1] = verdict;
    setup.mock.state().files.insert(FILE.into(), content);
    setup.mock.state().faults.extend(faults);
    setup
}

fn pull(setup: &Setup) -> Result<std::path::PathBuf> {
    setup.hub().with_header_check(CHECK).pull(&name(""), &mut |_| {})
}

#[test]
fn a_refused_model_costs_only_its_headers() {
    let setup = setup(b'N', &[]);
    let error = pull(&setup).unwrap_err();
    assert!(error.is_refusal);
    assert_eq!(error.to_string(), format!("owner/name: {FILE}: it cannot run (no weights were downloaded)"));
    assert_eq!(setup.mock.offsets(), HEADER_OFFSETS);
    assert!(!setup.path("blobs").exists());
}

#[test]
fn the_headers_come_through_faults() {
    for faults in [&[CutHalfway, Status(503)][..], &[IgnoreRange; 3], &[RefuseRange]] {
        assert_refused(pull(&setup(b'N', faults)), "it cannot run");
    }
    let error = pull(&setup(b'N', &[Status(500); 5])).unwrap_err();
    assert!(!error.is_refusal && error.to_string().contains("5 attempts"));
}

#[test]
fn an_accepted_model_is_downloaded_whole_and_is_not_judged_again() {
    let setup = setup(b'Y', &[]);
    for _ in 0..2 {
        assert_eq!(fs::read(pull(&setup).unwrap()).unwrap(), setup.mock.state().files[FILE]);
    }
    assert_eq!(setup.mock.offsets(), [&HEADER_OFFSETS[..], &[0]].concat());
}

#[test]
fn inspecting_leaves_the_cache_as_it_is_and_prefers_a_cached_model() {
    let setup = setup(b'Y', &[]);
    let inspect = || setup.hub().inspect(&name(""), locate).unwrap();
    let Inspected::OnHub(preview) = inspect() else { panic!("nothing is cached") };
    let path = preview.path().to_owned();
    judge(&path).unwrap();
    assert_eq!(setup.mock.offsets(), HEADER_OFFSETS);
    drop(preview);
    assert!(!path.exists() && !setup.options.cache.exists());

    let cached = setup.fetch("").unwrap();
    assert!(matches!(inspect(), Inspected::Cached(path) if path == cached));
}

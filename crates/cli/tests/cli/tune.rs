//! `lowbeam tune`.

use crate::support::*;
use serde_json::Value;

#[test]
fn refuses_what_cannot_be_tuned() {
    let tune = |args: &[&str]| lowbeam("tune", fixture("hf/qwen3"), args);
    assert_has(&tune(&["--device", "cpu"]).fails(1), &["needs a GPU"]);
    assert_has(&tune(&["--seconds", "0"]).fails(2), &["seconds", "from 1"]);
    assert_has(&tune(&["-d", "0", "-b", "0", "-p", "0"]).fails(2), &["steps to tune"]);
    assert_has(&tune(&["-b", "5000"]).fails(2), &["batch", "1024"]);
}

/// Which schedules win depends on the clock, so this asserts only what holds whichever do.
#[test]
fn tunes_on_wgpu_and_the_next_run_starts_from_the_winners() {
    if !has_wgpu() {
        return;
    }
    let cache = Scratch::new();
    let tune = |more: &[&str]| {
        // Software adapters compile slowly, so the steps are few and share their kernels.
        let args = ["--device", "wgpu", "--seconds", "3", "-d", "5", "-b", "0", "-p", "8", "--json"];
        lowbeam("tune", fixture("hf/qwen3"), &args).args(more).env("XDG_CACHE_HOME", cache.path()).json()
    };
    let list = |report: &Value, name: &str| report[name].as_array().unwrap().clone();
    let stored = || files_in(&cache.path().join("lowbeam/schedules")).len();

    let report = tune(&["--from-worst"]);
    assert!(list(&report, "shapes").iter().all(|shape| shape["start"].as_f64() > Some(0.0)));
    assert_eq!(stored(), 0);

    let first = tune(&[]);
    assert_eq!((list(&first, "shapes").len(), first["stored"].as_u64()), (2, Some(stored() as u64)));
    for shape in list(&first, "shapes") {
        let number = |key: &str| shape[key].as_f64().unwrap();
        assert!(number("after") >= number("before") * (1.0 - number("noise")), "{shape}");
    }
    for kernel in list(&first, "kernels").into_iter().chain(list(&report, "kernels")) {
        assert!(kernel["failed"] == 0 && kernel["wrong"] == 0, "{kernel}");
    }
    assert!(list(&first, "kernels").iter().any(|kernel| kernel["tried"] != 0));

    let schedules = |report: &Value, when: &str| {
        let mut all: Vec<_> = list(report, "kernels").iter().map(|kernel| kernel[when].to_string()).collect();
        all.sort();
        all
    };
    assert_eq!(schedules(&tune(&[]), "before"), schedules(&first, "after"));
}

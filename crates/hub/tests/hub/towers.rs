//! The files that a model needs for images.

use std::fs;

use crate::{COMMIT, FILE_BYTES, MODEL_FILES, Setup, assert_refused, name};

fn cached<'a>(setup: &Setup, files: &[&'a str]) -> Vec<&'a str> {
    files.iter().copied().filter(|file| setup.path(&format!("snapshots/{COMMIT}/{file}")).exists()).collect()
}

#[test]
fn a_gguf_comes_with_the_one_tower_that_suits_it() {
    // Each case has a tag, its model, its tower, and then the repository's other files.
    let cases: [(&str, &[&str]); 5] = [
        ("", &["m-Q4_K_M.gguf", "mmproj-F16.gguf", "mmproj-BF16.gguf", "mmproj-F32.gguf"]),
        ("", &["m-Q8_0.gguf", "mmproj-m-f16.gguf", "mmproj-m-Q8_0.gguf"]),
        (":4B.Q4_0", &["m-4B.Q4_0.gguf", "m-4B.mmproj-Q8_0.gguf", "m-2B.Q4_0.gguf", "m-2B.mmproj-f16.gguf"]),
        (":Q8_0", &["Q8_0/m-Q8_0.gguf", "mmproj-BF16.gguf", "other/mmproj-F16.gguf"]),
        (":Q8_0", &["big/m-Q8_0.gguf", "big/mmproj-F32.gguf", "mmproj-F16.gguf"]),
    ];
    for (tag, files) in cases {
        let setup = Setup::new(files);
        assert!(setup.fetch(tag).unwrap().ends_with(files[0]));
        assert_eq!(cached(&setup, files), files[..2]);
        let [listed] = &setup.hub().list().unwrap()[..] else { panic!("{files:?} are not one model") };
        assert_eq!(listed.bytes, 2 * FILE_BYTES as u64);
    }
    assert_refused(Setup::new(&["mmproj-F16.gguf", "m-Q4_0.gguf"]).fetch(":F16"), "no GGUF or CMF file has the tag");
}

#[test]
fn a_copy_without_its_tower_still_runs_and_pull_completes_it() {
    let safetensors = [&["preprocessor_config.json", "processor_config.json"], &MODEL_FILES[..]].concat();
    for files in [&["mmproj-F16.gguf", "m-Q4_0.gguf"], &safetensors[..]] {
        let setup = Setup::new(files);
        let path = setup.fetch("").unwrap();
        fs::remove_file(setup.path(&format!("snapshots/{COMMIT}/{}", files[0]))).unwrap();
        assert_eq!(setup.fetch_offline("").unwrap(), path);
        setup.hub().pull(&name(""), &mut |_| {}).unwrap();
        assert_eq!(cached(&setup, files), files);
    }
}

#[test]
fn a_tower_is_removed_with_the_last_model_that_uses_it() {
    let files = ["m-Q4_0.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf"];
    let setup = Setup::new(&files);
    setup.fetch(":Q4_0").unwrap();
    setup.fetch(":Q8_0").unwrap();
    setup.hub().remove(&name(":Q4_0")).unwrap();
    assert_eq!(cached(&setup, &files), files[1..]);
    assert_eq!(setup.hub().remove(&name(":Q8_0")).unwrap().freed_bytes, 2 * FILE_BYTES as u64);
    assert!(!setup.path("").exists());
}

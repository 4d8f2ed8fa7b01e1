//! A model's headers alone get the verdict that the whole model gets.

use crate::common::root;
use lowbeam_format::{Checkpoint, locate_header};
use lowbeam_models::{Result, build, check_headers};
use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};
use tempfile::TempDir;

const WEIGHT_EXTENSIONS: [&str; 3] = ["gguf", "cmf", "safetensors"];

/// The file with zeros for all but its header.
fn without_weights(content: &[u8]) -> Vec<u8> {
    let mut start_len = 16;
    let ranges = loop {
        match locate_header(&content[..start_len]) {
            Some(ranges) => break ranges,
            None => start_len += start_len / 8,
        }
    };
    let mut hollow = vec![0; content.len()];
    hollow[..start_len].copy_from_slice(&content[..start_len]);
    for range in ranges {
        let range = range.start as usize..range.end as usize;
        hollow[range.clone()].copy_from_slice(&content[range]);
    }
    hollow
}

/// Copies a folder of fixtures twice, whole and without weights. Returns the files of weights, relative to each copy.
fn copy_twice(folder: &Path, whole: &Path, hollow: &Path) -> Vec<PathBuf> {
    let mut weight_files = Vec::new();
    for copy in [whole, hollow] {
        fs::create_dir_all(copy.join(folder)).unwrap();
    }
    for entry in fs::read_dir(root().join(folder)).unwrap() {
        let mut path = folder.join(entry.unwrap().file_name());
        if root().join(&path).is_dir() {
            weight_files.extend(copy_twice(&path, whole, hollow));
            continue;
        }
        let mut file: Box<dyn Read> = Box::new(File::open(root().join(&path)).unwrap());
        if path.extension().is_some_and(|extension| extension == "gz") {
            file = Box::new(flate2::read::GzDecoder::new(file));
            path.set_extension("");
        }
        let mut content = Vec::new();
        file.read_to_end(&mut content).unwrap();
        fs::write(whole.join(&path), &content).unwrap();
        if WEIGHT_EXTENSIONS.iter().any(|extension| path.extension() == Some(extension.as_ref())) {
            content = without_weights(&content);
            weight_files.push(path.clone());
        }
        fs::write(hollow.join(&path), &content).unwrap();
    }
    weight_files
}

#[test]
fn every_fixture_gets_the_same_verdict_without_its_weights() {
    let whole = TempDir::new().unwrap();
    let hollow = TempDir::new().unwrap();
    let verdict = |result: Result<()>, copy: &TempDir| {
        result.map_err(|error| error.to_string().replace(copy.path().to_str().unwrap(), ""))
    };
    let mut accepted = 0;
    for file in copy_twice(Path::new(""), whole.path(), hollow.path()) {
        let loaded = Checkpoint::open_skill(&whole.path().join(&file)).and_then(|model| build(&model).map(drop));
        let checked = Checkpoint::open_headers(&hollow.path().join(&file)).and_then(check_headers);
        accepted += usize::from(checked.is_ok());
        assert_eq!(verdict(checked, &hollow), verdict(loaded, &whole), "{}", file.display());
    }
    assert!(accepted > 60, "only {accepted} files were found");
}

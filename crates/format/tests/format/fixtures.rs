//! Every recorded tensor of every fixture, within the tolerances of the fixtures' README.

use crate::{Folder, cmf_bytes, fixture};
use lowbeam_codec::{Codec, Tensor};
use lowbeam_format::Checkpoint;
use serde_json::Value;
use sha2::{Digest, Sha256};
use std::fs;

/// The stem and the records of each JSON file in a folder.
fn records(folder: &str) -> Vec<(String, Vec<Value>)> {
    let names = fs::read_dir(fixture(folder)).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let read = |name: String| {
        let stem = name.strip_suffix(".json")?;
        let json: Value = serde_json::from_slice(&fs::read(fixture(folder).join(&name)).unwrap()).unwrap();
        Some((stem.to_owned(), json["tensors"].as_array()?.clone()))
    };
    names.filter_map(read).collect()
}

/// Compares a tensor with its record: by hash where decoding is exact, and otherwise by sums and samples.
fn check(checkpoint: &Checkpoint, record: &Value) {
    let tensor = &checkpoint.tensors[record["name"].as_str().unwrap()];
    assert_eq!(tensor.codec(), record["dtype"].as_str().unwrap().parse().unwrap());
    assert_eq!(Value::from(tensor.shape()), record["shape"]);
    let values = tensor.to_f32().unwrap();
    if !matches!(tensor.codec(), Codec::Q4tp | Codec::Q2tp | Codec::Blr) {
        // Adding 0 turns −0 into 0.
        let bytes: Vec<u8> = values.iter().flat_map(|value| (value + 0.0).to_le_bytes()).collect();
        return assert_eq!(format!("{:x}", Sha256::digest(bytes)), record["sha256"], "{tensor:?}");
    }
    let sum = |term: fn(f64) -> f64| values.iter().map(|&value| term(value.into())).sum::<f64>();
    let sum_abs = sum(f64::abs);
    let squares = sum(|x| x * x);
    let near = |got: f64, want: &Value, scale: f64| {
        assert!((got - want.as_f64().unwrap()).abs() <= 1e-5 * scale, "{tensor:?}: {got} is not {want}");
    };
    near(sum_abs, &record["sum_abs"], sum_abs);
    near(squares, &record["sum_squares"], squares);
    near(sum(|x| x), &record["sum"], sum_abs);
    for (index, want) in record["index"].as_array().unwrap().iter().zip(record["value"].as_array().unwrap()) {
        let got = f64::from(values[index.as_u64().unwrap() as usize]);
        near(got, want, (squares / values.len() as f64).sqrt() + got.abs());
    }
}

#[test]
fn cmf_tensors_decode_as_cortiq_decodes_them() {
    let files = records("cmf");
    assert!(files.len() >= 28);
    for (stem, records) in files {
        let folder = Folder::new();
        let parts = match stem.as_str() {
            "qwen3-sharded" => (1..=3).map(|number| format!("{stem}-0000{number}-of-00003")).collect(),
            _ => vec![stem.clone()],
        };
        for part in &parts {
            folder.write(&format!("{part}.cmf"), cmf_bytes(part));
        }
        let checkpoint = folder.open();
        assert_eq!(checkpoint.tensors.len(), records.len(), "{stem}");
        assert_eq!(checkpoint.is_skill(), stem == "qwen3-standalone_skill");
        assert_eq!(checkpoint.text.vocabulary.is_none(), checkpoint.is_skill());
        for record in &records {
            check(&checkpoint, record);
        }
    }
}

#[test]
fn gguf_tensors_decode_as_the_gguf_package_decodes_them() {
    let files = records("gguf");
    assert!(files.len() >= 5);
    for (stem, records) in files {
        let checkpoint = Checkpoint::open(&fixture(&format!("gguf/{stem}.gguf"))).unwrap();
        for record in &records {
            check(&checkpoint, record);
        }
    }
}

/// The RMS of the error over that of the weights.
fn encoding_error(source: &Tensor, codec: Codec) -> f64 {
    let open = source.matrix().unwrap().encode(codec).unwrap().open().unwrap();
    let mut row = vec![0.0; open.cols()];
    let mut error = 0.0;
    let mut size = 0.0;
    for (r, want) in source.to_f32().unwrap().chunks(open.cols()).enumerate() {
        open.decode_row(r, &mut row);
        error += row.iter().zip(want).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>();
        size += want.iter().map(|&w| f64::from(w).powi(2)).sum::<f64>();
    }
    (error / size).sqrt()
}

#[test]
fn our_encoders_lose_no_more_than_cortiqs() {
    let mut compared = 0;
    for (stem, records) in records("cmf") {
        let Some((family, "q4tp" | "q8_2f")) = stem.split_once('-') else { continue };
        let source = Checkpoint::open(&fixture("hf").join(family)).unwrap();
        for record in records {
            let codec: Codec = record["dtype"].as_str().unwrap().parse().unwrap();
            let tensor = source.tensors.get(record["name"].as_str().unwrap()).filter(|_| !codec.is_float());
            let Some(tensor) = tensor else { continue };
            let ours = encoding_error(tensor, codec);
            let theirs = record["source_error"].as_f64().unwrap();
            // Theirs is recorded to five places.
            assert!(ours <= theirs + 5e-6, "{stem} {tensor:?}: {ours} against {theirs}");
            compared += 1;
        }
    }
    assert!(compared > 150, "{compared}");
}

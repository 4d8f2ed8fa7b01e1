//! Quantised safetensors: each decodes as the tool that wrote it does, and what would be decoded wrongly is refused.

use crate::{Folder, assert_one_line, fixture};
use lowbeam_codec::{Matrix, Tensor};
use lowbeam_format::Checkpoint;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use std::fs;

/// An f32 scale for each group is rounded to f16.
const ROUNDED_SCALE: f64 = 1.0 / 2048.0;
/// NVFP4's two scales may be multiplied in another order.
const OTHER_ORDER: f64 = 4.0 * f32::EPSILON as f64;

/// Each fixture's codec, and its relative error, which is 0 where decoding is exact.
const CASES: &[(&str, &str, f64)] = &[
    ("awq_g128", "int4_g128_zp", 0.0),
    ("compressed_act_order", "int4_g64", 0.0),
    ("compressed_fp8_block", "fp8_block", 0.0),
    ("compressed_fp8_tensor", "fp8", 0.0),
    ("compressed_int4", "int4_g128", 0.0),
    ("compressed_int5_zero", "int5_g128_zp", 0.0),
    ("compressed_int8_row", "int8_g128", 0.0),
    ("compressed_int8_zero", "int8_g128_zp", 0.0),
    ("compressed_mxfp4", "mxfp4", 0.0),
    ("compressed_mxfp8", "mxfp8", 0.0),
    ("compressed_w4a8", "int4_g128", 0.0),
    ("fp8_f32_scales", "fp8_block", ROUNDED_SCALE),
    ("fp8_stacked", "fp8", 0.0),
    ("fp8_ue8m0", "fp8_block", 0.0),
    ("gpt_oss_mxfp4", "mxfp4", 0.0),
    ("gptq_2bit", "int2_g64_zp", 0.0),
    ("gptq_3bit", "int3_g128_zp", 0.0),
    ("gptq_3bit_act_order", "int3_g64", 0.0),
    ("gptq_8bit_row", "int8_g128", 0.0),
    ("gptq_ragged", "int4_g64", 0.0),
    ("gptq_v2", "int4_g128_zp", 0.0),
    ("mlx_2bit", "int2_g128_min", 0.0),
    ("mlx_5bit", "int5_g32_min", 0.0),
    ("mlx_f32_scales", "int4_g64_min", ROUNDED_SCALE),
    ("mlx_mxfp8", "mxfp8", 0.0),
    ("mlx_nvfp4", "nvfp4", 0.0),
    ("mlx_nvfp4_global", "nvfp4", OTHER_ORDER),
    ("modelopt_fp8_block", "fp8_block", ROUNDED_SCALE),
    ("modelopt_fp8_row", "fp8", 0.0),
    ("modelopt_mxfp4", "mxfp4", 0.0),
    ("modelopt_mxfp8", "mxfp8", 0.0),
    ("modelopt_nvfp4", "nvfp4", OTHER_ORDER),
];

/// A copy of a checkpoint of one matrix, to be edited.
struct Case {
    folder: Folder,
    header: Map<String, Value>,
    data: Vec<u8>,
}

impl Case {
    fn new(name: &str) -> Self {
        let folder = Folder::new();
        for entry in fs::read_dir(fixture("quantized/matrices").join(name)).unwrap().map(Result::unwrap) {
            folder.write(entry.file_name().to_str().unwrap(), fs::read(entry.path()).unwrap());
        }
        let file = fs::read(folder.path().join("model.safetensors")).unwrap();
        let (header_len, rest) = file.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*header_len) as usize);
        Self { header: serde_json::from_slice(header).unwrap(), data: data.to_vec(), folder }
    }

    fn json(&self, file: &str) -> Value {
        serde_json::from_slice(&fs::read(self.folder.path().join(file)).unwrap()).unwrap()
    }

    /// Sets the value at a path of keys, each after a slash.
    fn set_in(self, file: &str, path: &str, value: Value) -> Self {
        let mut config = self.json(file);
        *path.split('/').fold(&mut config, |section, key| &mut section[key]) = value;
        self.folder.write(file, config.to_string());
        self
    }

    fn set(self, path: &str, value: Value) -> Self {
        self.set_in("config.json", &format!("quantization_config/{path}"), value)
    }

    fn name_of(&self, ending: &str) -> String {
        self.header.keys().find(|name| name.ends_with(ending)).unwrap().clone()
    }

    /// Overwrites the start of a tensor.
    fn overwrite(mut self, ending: &str, bytes: &[u8]) -> Self {
        let start = self.header[&self.name_of(ending)]["data_offsets"][0].as_u64().unwrap() as usize;
        self.data[start..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    fn reshape(mut self, ending: &str, shape: Value) -> Self {
        let name = self.name_of(ending);
        self.header[&name]["shape"] = shape;
        self
    }

    /// Gives a tensor a name that means nothing.
    fn lose(mut self, ending: &str) -> Self {
        let entry = self.header.remove(&self.name_of(ending)).unwrap();
        self.header.insert("other".into(), entry);
        self
    }

    /// Fails with what a model would be refused for before any weight is read.
    fn open(&self) -> Result<Tensor, String> {
        let header = serde_json::to_vec(&self.header).unwrap();
        self.folder
            .write("model.safetensors", [&(header.len() as u64).to_le_bytes()[..], &header, &self.data].concat());
        let mut checkpoint = Checkpoint::open(self.folder.path()).map_err(|error| error.to_string())?;
        if let Some((_, refusal)) = checkpoint.refusals.pop_first() {
            return Err(refusal);
        }
        let name = &self.json("expected.json")["tensors"][0]["name"];
        checkpoint.tensors.remove(name.as_str().unwrap()).ok_or_else(|| "there is no such matrix".into())
    }
}

#[track_caller]
fn assert_has(message: &str, words: &str) {
    assert_one_line(message);
    assert!(message.contains(words) && message.contains("; "), "{message}, but expected {words:?} and a remedy");
}

fn numbers(list: &Value) -> impl Iterator<Item = f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap())
}

#[test]
fn every_format_decodes_as_its_own_tool_does() {
    assert_eq!(fs::read_dir(fixture("quantized/matrices")).unwrap().count(), CASES.len());
    for &(name, codec, tolerance) in CASES {
        let checkpoint = Checkpoint::open(&fixture("quantized/matrices").join(name)).unwrap();
        let is_all_used = checkpoint.tensors.len() == 1 && checkpoint.tables.is_empty();
        assert!(is_all_used && checkpoint.refusals.is_empty(), "{name}: {checkpoint:?}");
        let record = &Case::new(name).json("expected.json")["tensors"][0];
        let tensor = &checkpoint.tensors[record["name"].as_str().unwrap()];
        assert_eq!((tensor.codec().name(), &json!(tensor.shape())), (codec, &record["shape"]), "{name}");
        assert_eq!(tensor.input_transform().is_some(), name.ends_with("act_order"), "{name}");

        let values = tensor.to_f32().unwrap();
        if tolerance == 0.0 {
            // Adding 0 turns −0 into 0.
            let bytes: Vec<u8> = values.iter().flat_map(|value| (value + 0.0).to_le_bytes()).collect();
            assert_eq!(format!("{:x}", Sha256::digest(bytes)), record["sha256"], "{name}");
            continue;
        }
        let rows = values.chunks(*tensor.shape().last().unwrap());
        for (row, recorded) in rows.zip(numbers(&record["products"])) {
            let terms = || (1..).zip(row).map(|(position, &weight)| f64::from(weight) * f64::from(position).sin());
            let error = (terms().sum::<f64>() - recorded).abs();
            assert!(error <= tolerance * terms().map(f64::abs).sum::<f64>(), "{name}: {error}");
        }
    }
}

#[test]
fn a_selection_of_rows_has_the_same_weights() {
    let decode = |matrix: &Matrix| {
        let mut values = vec![0.0; matrix.rows() * matrix.cols()];
        matrix.open().unwrap().take_rows(0, &mut values);
        values
    };
    for (name, ..) in CASES {
        let whole = Case::new(name).open().unwrap().matrix().unwrap();
        let all = decode(&whole);
        let rows = [whole.rows() - 1, 3, 17, 3, 0];
        let expected: Vec<f32> =
            rows.iter().flat_map(|row| &all[row * whole.cols()..][..whole.cols()]).copied().collect();
        assert_eq!(decode(&whole.select_rows(rows).unwrap()), expected, "{name}");
        assert_eq!(decode(&whole.slice_rows(9..30).unwrap()), all[9 * whole.cols()..30 * whole.cols()], "{name}");
    }
}

#[test]
fn the_header_alone_decides_and_no_data_panics() {
    let mut random = fastrand::Rng::with_seed(1);
    for &(name, codec, _) in CASES {
        let mut case = Case::new(name);
        for fill in [Some(0), Some(0xff), None] {
            case.data.fill_with(|| fill.unwrap_or_else(|| random.u8(..)));
            let tensor = case.open().unwrap();
            assert_eq!(tensor.codec().name(), codec);
            if let Err(error) = tensor.to_f32() {
                assert_has(&error.to_string(), "down_proj");
            }
        }
    }
}

#[test]
fn what_would_change_the_result_is_refused_by_its_key() {
    let weights = "config_groups/group_0/weights";
    for (name, path, value) in [
        ("gptq_2bit", "quant_method", json!("bitsandbytes")),
        ("gptq_2bit", "checkpoint_format", json!("marlin")),
        ("gptq_2bit", "format", json!("gptq_v2")),
        ("gptq_2bit", "is_marlin_format", json!(true)),
        ("gptq_2bit", "rotation", json!("hadamard")),
        ("gptq_2bit", "adapter", json!({"name": "lora"})),
        ("gptq_2bit", "pack_dtype", json!("int16")),
        ("gptq_2bit", "bits", json!(5)),
        ("gptq_2bit", "dynamic/+:.*/bits", json!(6)),
        ("fp8_ue8m0", "fmt", json!("e5m2")),
        ("fp8_ue8m0", "weight_scale_semantics", json!("inverse")),
        ("modelopt_fp8_row", "quant_algo", json!("NVFP4_AWQ")),
        ("modelopt_fp8_row", "quantized_layers/lm_head/quant_algo", json!("W4A16_AWQ")),
        ("compressed_int4", "format", json!("marlin-24")),
        ("compressed_int4", "transform_config", json!({"config_groups": {"u": {"type": "hadamard"}}})),
        ("compressed_int4", "sparsity_config", json!({"format": "sparse-24-bitmask"})),
        ("compressed_int4", &format!("{weights}/type"), json!("codebook")),
        ("compressed_int4", &format!("{weights}/strategy"), json!("attn_head")),
        ("compressed_mxfp4", &format!("{weights}/num_bits"), json!(6)),
    ] {
        let key = path.rsplit('/').next().unwrap();
        assert_has(&Case::new(name).set(path, value).open().unwrap_err(), &format!("{key} = "));
    }
    for (name, file, path, value) in [
        ("awq_g128", "quant_config.json", "version", json!("GEMV")),
        ("gptq_8bit_row", "quantize_config.json", "rotation", json!("random")),
        ("modelopt_nvfp4", "hf_quant_config.json", "quantization/quant_algo", json!("NVFP4_SVD")),
        ("mlx_2bit", "config.json", "quantization/mode", json!("nf4")),
    ] {
        assert_has(&Case::new(name).set_in(file, path, value).open().unwrap_err(), file);
    }
}

#[test]
fn parts_that_do_not_fit_are_refused_from_the_header() {
    let mlx = |key, value| Case::new("mlx_2bit").set_in("config.json", key, value);
    for (case, words) in [
        (Case::new("gptq_2bit").set("group_size", json!(32)), "scales is F16 [4, 32]"),
        (Case::new("gptq_2bit").set("bits", json!(4)), "qweight is I32 [16, 32]"),
        (Case::new("gptq_2bit").lose("qzeros"), "qzeros is missing"),
        (Case::new("gptq_2bit").set_in("config.json", "quantization_config", json!(null)), "config are missing"),
        (Case::new("compressed_fp8_tensor").lose("weight_scale"), "scales or its config are missing"),
        (Case::new("compressed_int8_row").reshape("weight_scale", json!([1, 32])), "weight_scale is BF16 [1, 32]"),
        (Case::new("fp8_ue8m0").set("weight_block_size", json!([128, 128])), "is F8_E8M0 [2, 2]"),
        (Case::new("fp8_f32_scales").set("weight_block_size", json!([16, 160])), "F32 scales for each 160"),
        (Case::new("modelopt_nvfp4").lose("weight_scale_2"), "weight is U8"),
        (Case::new("mlx_2bit").lose("biases"), "biases is missing"),
        (mlx("quantization/bits", json!(4)), "scales is F16 [32, 2]"),
        (mlx("quantization", json!({"bits": 1, "group_size": 256})), "1 bits"),
    ] {
        assert_has(&case.open().unwrap_err(), words);
    }
}

#[test]
fn damaged_contents_are_refused_when_the_matrix_is_opened() {
    let nan = [0xff; 4];
    for (case, words) in [
        (Case::new("awq_g128").overwrite("scales", &nan), "a scale is NaN"),
        (Case::new("mlx_5bit").overwrite("biases", &nan), "a scale is NaN"),
        (Case::new("mlx_mxfp8").overwrite("scales", &nan), "a scale is NaN"),
        (Case::new("gpt_oss_mxfp4").overwrite("scales", &nan), "a scale is NaN"),
        (Case::new("fp8_ue8m0").overwrite("scale_inv", &nan), "a scale is NaN"),
        (Case::new("fp8_ue8m0").overwrite("weight", &nan), "a weight is NaN"),
        (Case::new("modelopt_fp8_row").overwrite("scale", &f32::INFINITY.to_le_bytes()), "infinite"),
        (Case::new("modelopt_nvfp4").overwrite("weight_scale", &[0x7f]), "a scale is NaN"),
        (Case::new("modelopt_nvfp4").overwrite("weight_scale", &[0xb8]), "negative"),
        (Case::new("modelopt_nvfp4").overwrite("scale_2", &nan), "a scale is NaN"),
        (Case::new("compressed_w4a8").overwrite("weight", &[8]), "4 bits"),
        (Case::new("gptq_2bit").set("sym", json!(true)), "not symmetric"),
        (Case::new("gptq_3bit_act_order").set("desc_act", json!(false)), "g_idx"),
        (Case::new("compressed_act_order").overwrite("g_idx", &nan), "g_idx"),
    ] {
        assert_has(&case.open().unwrap().to_f32().unwrap_err().to_string(), words);
    }
}

#[test]
fn other_spellings_of_a_config_give_the_same_weights() {
    let moved = |name: &str, path: &str| {
        let case = Case::new(name);
        let section = case.json("config.json")["quantization_config"].take();
        case.set_in("config.json", "quantization_config", json!(null)).set_in("config.json", path, section)
    };
    let only_method = json!({"quant_method": "gptq", "bits": 8});
    for (name, case) in [
        ("fp8_ue8m0", moved("fp8_ue8m0", "text_config/quantization_config")),
        ("compressed_int4", moved("compressed_int4", "compression_config")),
        ("compressed_int4", Case::new("compressed_int4").set("sparsity_config", json!({"format": "dense"}))),
        ("mlx_2bit", Case::new("mlx_2bit").set_in("config.json", "quantization", json!(null))),
        ("awq_g128", Case::new("awq_g128").set_in("quant_config.json", "version", json!("GEMM"))),
        ("gptq_8bit_row", Case::new("gptq_8bit_row").set_in("config.json", "quantization_config", only_method)),
        ("gptq_ragged", Case::new("gptq_ragged").set("sym", json!(null)).set("desc_act", json!(true))),
        ("gptq_ragged", Case::new("gptq_ragged").lose("g_idx")),
    ] {
        assert_eq!(case.open().unwrap().to_f32().unwrap(), Case::new(name).open().unwrap().to_f32().unwrap(), "{name}");
    }
}

#[test]
fn the_fp8_shards_of_a_table_share_its_scale() {
    let expected = Case::new("compressed_fp8_tensor").open().unwrap().to_f32().unwrap();
    let fp8 = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    let mut case = Case::new("compressed_fp8_tensor").set_in("config.json", "quantization_config", fp8);
    let weight = case.name_of(".weight");
    let shard = weight.replace(".weight", ".shard_0.weight");
    let entry = case.header.remove(&weight).unwrap();
    case.header.insert(shard.clone(), entry);
    let tensor = case.set_in("expected.json", "tensors", json!([{"name": shard}])).open().unwrap();
    assert_eq!(tensor.to_f32().unwrap(), expected);
}

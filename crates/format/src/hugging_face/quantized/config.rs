//! Finds a checkpoint's quantisation config, and tells its method.

use super::{
    OTHER_CHECKPOINT,
    awq_gptq::{self, Awq, Gptq},
    mlx::Mlx,
    scaled::Scaled,
};
use crate::{
    Fault, InFile, Result, ensure,
    hugging_face::{CONFIG, safetensors::Entries},
    json,
};
use lowbeam_codec::printable;
use serde_json::Value;
use std::path::Path;

/// The keys of `config.json` that may hold it: MLX's, the usual one, and that of early compressed-tensors.
const KEYS: [&str; 3] = ["quantization", "quantization_config", "compression_config"];
/// The files that may hold it instead. Each has the method that it implies, and the ending of a name that the method's
/// checkpoints have. Without such a tensor the file is a leftover, or another program's.
const FILES: [(&str, &str, &str); 3] = [
    ("quantize_config.json", "gptq", awq_gptq::CODES),
    ("quant_config.json", "awq", awq_gptq::CODES),
    ("hf_quant_config.json", "modelopt", ".weight_scale"),
];

pub(super) enum Method {
    Awq(Awq),
    Gptq(Gptq),
    Mlx(Mlx),
    /// FP8, ModelOpt and compressed-tensors, which name their tensors alike.
    Scaled(Scaled),
    /// The MXFP4 blocks of gpt-oss.
    GptOss,
}

impl Method {
    /// Gives `None` for a checkpoint that is not quantised.
    pub fn read(folder: &Path, config: &Value, entries: &Entries) -> Result<Option<Self>> {
        let mut places = [config, &config["text_config"]].into_iter().flat_map(|config| KEYS.map(|key| &config[key]));
        let inline = places.find(|section| is_set(section));
        // A config with no method is MLX's, unless it is one of those that also have a file.
        let inline_method = inline.and_then(|section| section["quant_method"].as_str());
        for (file, method, ending) in FILES {
            let is_relevant = inline_method.is_none_or(|named| named.eq_ignore_ascii_case(method));
            if !is_relevant || !entries.keys().any(|name| name.ends_with(ending)) {
                continue;
            }
            let path = folder.join(file);
            if let Value::Object(mut keys) = json::read_object(&path)? {
                // Where both exist, the file may have keys that transformers left out of `config.json`.
                keys.extend(inline.and_then(Value::as_object).cloned().unwrap_or_default());
                return Self::parse(Section(&Value::Object(keys)), method).in_file(&path).map(Some);
            }
        }
        inline.map(|section| Self::parse(Section(section), "mlx").in_file(&folder.join(CONFIG))).transpose()
    }

    fn parse(config: Section, implied_method: &str) -> Result<Self, Fault> {
        match config.text("quant_method")?.as_deref().unwrap_or(implied_method) {
            "awq" => Awq::read(config).map(Self::Awq),
            "gptq" => Gptq::read(config).map(Self::Gptq),
            "mlx" => Mlx::read(config).map(Self::Mlx),
            "fp8" | "fbgemm_fp8" => Scaled::read_fp8(config).map(Self::Scaled),
            "modelopt" | "modelopt_mixed" => Scaled::read_modelopt(config).map(Self::Scaled),
            "compressed-tensors" | "compressed_tensors" => Scaled::read_compressed(config).map(Self::Scaled),
            "mxfp4" => Ok(Self::GptOss),
            _ => Err(config.unsupported("quant_method")),
        }
    }
}

/// Whether a value says more than that something is off.
fn is_set(value: &Value) -> bool {
    !matches!(value, Value::Null | Value::Bool(false)) && value.as_object().is_none_or(|keys| !keys.is_empty())
}

/// An object in a quantisation config. Anything else has no keys.
#[derive(Clone, Copy)]
pub(super) struct Section<'a>(pub &'a Value);

impl<'a> Section<'a> {
    pub fn get(self, key: &str) -> Section<'a> {
        Section(&self.0[key])
    }

    pub fn is_set(self) -> bool {
        is_set(self.0)
    }

    pub fn children(self) -> impl Iterator<Item = (&'a str, Section<'a>)> {
        self.0.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), Section(value)))
    }

    /// The text in lower case, since the tools differ in that.
    pub fn text(self, key: &str) -> Result<Option<String>, Fault> {
        json::field(self.0, key, "text", |value| value.as_str().map(str::to_lowercase))
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>, Fault> {
        json::field(self.0, key, "true or false", Value::as_bool)
    }

    pub fn size(self, key: &str) -> Result<Option<usize>, Fault> {
        json::field(self.0, key, "a positive whole number", as_size)
    }

    /// A group size, where −1 means the whole row.
    pub fn group_size(self, key: &str) -> Result<Option<usize>, Fault> {
        if self.0[key] == -1 { Ok(Some(usize::MAX)) } else { self.size(key) }
    }

    /// The rows and the columns of a block, as a list or as text like `128x128`.
    pub fn block(self, key: &str) -> Result<Option<[usize; 2]>, Fault> {
        json::field(self.0, key, "two positive whole numbers", |value| match value {
            Value::String(text) => {
                let (rows, cols) = text.split_once('x')?;
                Some([as_size(&rows.parse().ok()?)?, as_size(&cols.parse().ok()?)?])
            }
            Value::Array(sides) if sides.len() == 2 => Some([as_size(&sides[0])?, as_size(&sides[1])?]),
            _ => None,
        })
    }

    pub fn required<T>(self, key: &str, value: Option<T>) -> Result<T, Fault> {
        value.ok_or_else(|| Fault(format!("the quantisation config has no {key}; {OTHER_CHECKPOINT}")))
    }

    /// Refuses a key that is set to anything but one of these texts.
    pub fn expect_one_of(self, key: &str, known: &[&str]) -> Result<(), Fault> {
        ensure!(self.text(key)?.is_none_or(|text| known.contains(&text.as_str())), self.unsupported(key));
        Ok(())
    }

    /// Refuses any of these keys that is set.
    pub fn refuse(self, keys: &[&str]) -> Result<(), Fault> {
        keys.iter().find(|key| self.get(key).is_set()).map_or(Ok(()), |key| Err(self.unsupported(key)))
    }

    pub fn unsupported(self, key: &str) -> Fault {
        let value = printable(&self.0[key].to_string());
        Fault(format!(
            "the model is quantised with {key} = {value}, which lowbeam does not support; {OTHER_CHECKPOINT}"
        ))
    }
}

fn as_size(value: &Value) -> Option<usize> {
    let size = u32::try_from(value.as_u64()?).ok()?;
    (size > 0).then_some(size as usize)
}

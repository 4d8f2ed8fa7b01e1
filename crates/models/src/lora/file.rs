//! A LoRA adapter as PEFT or llama.cpp stores it: pairs of tensors, named after the matrices that they adapt.

use super::pair::Pair;
use crate::blocks::ends::TOKEN_EMBEDDING;
use crate::config::{Config, shown};
use crate::family::Family;
use crate::limits::{MAX_PATTERNS, MAX_RANK};
use crate::load::{hf, ollama};
use crate::weights::{Layout, Stored, TensorKey};
use crate::{Error, Result, families};
use fancy_regex::Regex;
use lowbeam_codec::Tensor;
use lowbeam_error::ensure;
use lowbeam_format::{Checkpoint, Format};
use serde_json::Value;
use std::collections::HashMap;
use std::ops::RangeInclusive;

/// PEFT's settings that make an adapter more than the product of two matrices.
const REFUSED_KEYS: &[&str] = &[
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
    "arrow_config",
    "kasa_config",
];
/// The initialisations that also change the base's weights.
const INITS_THAT_CHANGE_THE_BASE: &[&str] = &["pissa", "olora", "loftq", "corda", "lora_ga", "astra"];
const ALPHA: RangeInclusive<f64> = 0.0..=1e6;

pub struct AdapterFile<'a> {
    stored: Stored<'a>,
    pub is_gguf: bool,
    /// The layout of the base model that the adapter was saved for, whatever the base that it is applied to.
    pub layout: Layout,
    scaling: Scaling,
    /// The pairs that have been taken, by their matrix's name. Several matrices may be parts of one.
    taken: HashMap<String, Pair>,
}

/// What gives a pair its scale, which is `alpha / rank`.
#[derive(Default)]
struct Scaling {
    /// Without it, alpha is the rank.
    alpha: Option<f64>,
    /// Other alphas, for the modules whose names match.
    alpha_patterns: Vec<(Regex, f64)>,
    /// rsLoRA divides by the square root of the rank.
    is_rank_stabilized: bool,
}

impl<'a> AdapterFile<'a> {
    pub fn new(checkpoint: &'a Checkpoint, family: &Family) -> Result<Self> {
        let config = Config::new(&checkpoint.config)?;
        let mut stored = Stored::new(checkpoint);
        let taken = HashMap::new();
        if checkpoint.format == Format::Gguf {
            let scaling = read_gguf_metadata(&config, family)?;
            ollama::check_adapter(&config, &stored)?;
            return Ok(Self { stored, is_gguf: true, layout: family.gguf_layout, scaling, taken });
        }
        let scaling = read_peft_config(&config)?;
        stored.rename("base_model.model.", "")?;
        hf::skip_towers(&mut stored);
        hf::unwrap_names(&mut stored)?;
        stored.respell(family.hf_layout.synonyms)?;
        Ok(Self { stored, is_gguf: false, layout: family.hf_layout, scaling, taken })
    }

    /// The pair for a tensor of the base, if there is one.
    pub fn pair(&mut self, key: TensorKey) -> Result<Option<Pair>> {
        let Some(name) = self.layout.name(key) else { return Ok(None) };
        if let Some(pair) = self.taken.get(&name) {
            return Ok(Some(pair.clone()));
        }
        let module = name.trim_end_matches(".weight");
        let [down_name, up_name] = if self.is_gguf {
            [format!("{name}.lora_a"), format!("{name}.lora_b")]
        } else if key.name == TOKEN_EMBEDDING {
            [format!("{module}.lora_embedding_A"), format!("{module}.lora_embedding_B")]
        } else {
            [format!("{module}.lora_A.weight"), format!("{module}.lora_B.weight")]
        };
        let lacks = |name: &str| Error::new(format!("it lacks tensor {name}: save it again"));
        let (down, up) = match (self.stored.remove(&down_name), self.stored.remove(&up_name)) {
            (Some(down), Some(up)) => (down, up),
            (None, None) => return Ok(None),
            (None, Some(_)) => return Err(lacks(&down_name)),
            (Some(_), None) => return Err(lacks(&up_name)),
        };
        let pair = Pair { scale: self.scaling.scale_of(up)?, down: down.owned()?, up: up.owned()? };
        self.taken.insert(name, pair.clone());
        Ok(Some(pair))
    }

    /// An embedding or an LM head that PEFT saved whole, if there is one.
    pub fn whole_table(&mut self, key: TensorKey) -> Result<Option<Tensor>> {
        let Some(name) = self.layout.name(key) else { return Ok(None) };
        let names = [name.replace(".weight", ".base_layer.weight"), name];
        names.iter().find_map(|name| self.stored.remove(name)).map(Tensor::owned).transpose()
    }

    /// Refuses the adapter if any of its tensors has not been taken, and otherwise says what was skipped.
    pub fn finish(self) -> Result<Vec<String>> {
        self.stored.finish(|tensors| {
            format!(
                "{tensors} fits no matrix of the base: it is for another base, or is more than a LoRA; merge it with \
                 PEFT, and use `lowbeam skill create`"
            )
        })
    }
}

impl Scaling {
    /// The scale of the pair whose second tensor is `up`.
    fn scale_of(&self, up: &Tensor) -> Result<f32> {
        let rank = up.shape().last().copied().unwrap_or(0);
        ensure!((1..=MAX_RANK).contains(&rank), "tensor {} has rank {rank}, and the limit is {MAX_RANK}", up.name());
        let rank = rank as f64;
        // Patterns see the module's name as PEFT did.
        let (module, _) = up.name().trim_start_matches("base_model.model.").rsplit_once(".lora_").unwrap_or_default();
        let mut alpha = self.alpha.unwrap_or(rank);
        for (pattern, pattern_alpha) in &self.alpha_patterns {
            if pattern.is_match(module).map_err(|_| Error::new("alpha_pattern is too intricate: simplify it"))? {
                alpha = *pattern_alpha;
                break;
            }
        }
        let divisor = if self.is_rank_stabilized { rank.sqrt() } else { rank };
        Ok((alpha / divisor) as f32)
    }
}

fn read_gguf_metadata(metadata: &Config, family: &Family) -> Result<Scaling> {
    let made_for = metadata.text("general.architecture")?;
    let base = family.gguf_name;
    // One class of transformers may have several architectures in GGUF, as Nemotron-H has.
    let fits = families::ALL.iter().any(|other| other.class == family.class && other.gguf_name == made_for);
    ensure!(fits, "it is for another base: a {} model, and this is {base}", shown(made_for));
    metadata.expect("adapter.type", "lora")?;
    metadata.under("adapter.alora.").refuse_unread(&[])?;
    // To llama.cpp, an alpha of 0 is none.
    let alpha = metadata.optional_number("adapter.lora.alpha", ALPHA)?.filter(|&alpha| alpha != 0.0);
    Ok(Scaling { alpha, ..Scaling::default() })
}

fn read_peft_config(config: &Config) -> Result<Scaling> {
    const DEFAULT_ALPHA: f64 = 8.0;
    config.require_text("peft_type", "LORA")?;
    config.expect("bias", "none")?;
    config.refuse(REFUSED_KEYS)?;
    let is_rank_stabilized = config.flag("use_rslora")?;
    // This refuses DoRA and the other variants.
    config.under("use_").refuse_unread(&["rslora"])?;
    let init = config.get("init_lora_weights").and_then(Value::as_str).unwrap_or_default();
    ensure!(
        !INITS_THAT_CHANGE_THE_BASE.iter().any(|prefix| init.to_ascii_lowercase().starts_with(prefix)),
        "it was started by {}, which changes the base: have PEFT save it as a plain LoRA",
        shown(init)
    );

    let alpha = config.optional_number("lora_alpha", ALPHA)?.unwrap_or(DEFAULT_ALPHA);
    let mut alpha_patterns = Vec::new();
    if let Some(patterns) = config.section("alpha_pattern")? {
        ensure!(patterns.keys().count() <= MAX_PATTERNS, "alpha_pattern has more than {MAX_PATTERNS} entries");
        for key in patterns.keys() {
            let pattern = Regex::new(&format!(r"^(.*\.)?({key})$"))
                .map_err(|_| Error::new(format!("alpha_pattern's {} is no regular expression", shown(key))))?;
            alpha_patterns.push((pattern, patterns.number(key, ALPHA)?));
        }
    }
    Ok(Scaling { alpha: Some(alpha), alpha_patterns, is_rank_stabilized })
}

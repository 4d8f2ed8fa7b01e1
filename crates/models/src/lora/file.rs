//! An adapter as PEFT or llama.cpp stores it: pairs of tensors by the name of the matrix that they adapt.

use crate::{
    Error, Result,
    config::Config,
    families::{Family, gpt2},
    formats::{VISION, gguf, hf},
    limits::*,
    shown,
    stored::Stored,
    weights::Part,
};
use fancy_regex::Regex;
use lowbeam_codec::Tensor;
use lowbeam_format::{Checkpoint, Format};
use lowbeam_plan::ensure;
use serde_json::Value;

/// PEFT's settings that make an adapter more than a sum of two products.
const REFUSED: &[&str] = &[
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
    "arrow_config",
    "kasa_config",
];
/// Ways to start the training that also change the base's weights.
const CHANGES_BASE: &[&str] = &["pissa", "olora", "loftq", "corda", "lora_ga", "astra"];
const ALPHA: std::ops::RangeInclusive<f64> = 0.0..=1e6;

/// `scale · up · down`, as it is stored.
#[derive(Clone)]
pub struct Pair {
    pub down: Tensor,
    pub up: Tensor,
    pub scale: f32,
}

pub struct File<'a> {
    pub stored: Stored<'a>,
    pub is_gguf: bool,
    name: fn(Part, usize) -> Option<String>,
    /// In GGUF, 0 stands for the rank.
    alpha: f64,
    alpha_patterns: Vec<(Regex, f64)>,
    /// rsLoRA divides by the root of the rank.
    stabilised: bool,
}

impl<'a> File<'a> {
    pub fn new(checkpoint: &'a Checkpoint, family: &Family) -> Result<Self> {
        let (config, stored) = (Config::new(&checkpoint.config)?, Stored::new(checkpoint));
        let is_gguf = checkpoint.format == Format::Gguf;
        let mut file =
            Self { stored, is_gguf, name: gguf::name, alpha: 0.0, alpha_patterns: vec![], stabilised: false };
        if is_gguf { file.read_gguf(&config, family) } else { file.read_peft(&config, family) }?;
        Ok(file)
    }

    fn read_gguf(&mut self, config: &Config, family: &Family) -> Result<()> {
        let (made_for, base) = (config.text("general.architecture")?, family.gguf_name);
        ensure!(made_for == base, "it is for another base: a {} model, and this is {base}", shown(made_for));
        config.expect("adapter.type", "lora")?;
        config.under("adapter.alora.").refuse_unread(&[])?;
        self.alpha = config.optional_number("adapter.lora.alpha", ALPHA)?.unwrap_or(0.0);
        Ok(())
    }

    fn read_peft(&mut self, config: &Config, family: &Family) -> Result<()> {
        config.text("peft_type").and(config.expect("peft_type", "LORA"))?;
        config.expect("bias", "none")?;
        config.refuse(REFUSED)?;
        self.stabilised = config.flag("use_rslora")?;
        // DoRA and the other variants.
        config.under("use_").refuse_unread(&["rslora"])?;
        let start = config.get("init_lora_weights").and_then(Value::as_str).unwrap_or_default();
        let changed = CHANGES_BASE.iter().any(|way| start.to_ascii_lowercase().starts_with(way));
        ensure!(
            !changed,
            "it was started by {}, which changes the base: have PEFT save it as a plain LoRA",
            shown(start)
        );

        self.alpha = config.optional_number("lora_alpha", ALPHA)?.unwrap_or(8.0);
        if let Some(patterns) = config.section("alpha_pattern")? {
            ensure!(patterns.keys().count() <= MAX_PATTERNS, "alpha_pattern has more than {MAX_PATTERNS} entries");
            for key in patterns.keys() {
                let pattern = Regex::new(&format!(r"^(.*\.)?({key})$"));
                let pattern = pattern
                    .map_err(|_| Error::new(format!("alpha_pattern's {} is no regular expression", shown(key))))?;
                self.alpha_patterns.push((pattern, patterns.number(key, ALPHA)?));
            }
        }
        self.name = if family.name == gpt2::GPT2.name { gpt2::name } else { hf::LAYOUT.name };
        self.stored.rename("base_model.model.", "")?;
        self.stored.skip(VISION, hf::is_in_tower);
        hf::unwrap_names(&mut self.stored)
    }

    /// Takes the pair for a matrix, if there is one.
    pub fn pair(&mut self, part: Part, layer: usize) -> Result<Option<Pair>> {
        let Some(name) = (self.name)(part, layer) else { return Ok(None) };
        let module = name.trim_end_matches(".weight");
        let names = [["a", "A"], ["b", "B"]].map(|[small, capital]| match part {
            _ if self.is_gguf => format!("{name}.lora_{small}"),
            Part::Embedding => format!("{module}.lora_embedding_{capital}"),
            _ => format!("{module}.lora_{capital}.weight"),
        });
        let (down, up) = match names.each_ref().map(|name| self.stored.remove(name)) {
            [Some(down), Some(up)] => (down, up),
            [None, None] => return Ok(None),
            [down, _] => {
                return Err(Error::new(format!(
                    "it lacks tensor {}: save it again",
                    names[usize::from(down.is_some())]
                )));
            }
        };
        let rank = up.shape().last().copied().unwrap_or(0);
        ensure!((1..=MAX_RANK).contains(&rank), "tensor {} has rank {rank}, and the limit is {MAX_RANK}", up.name());
        // Patterns see the module's name as PEFT did.
        let module = up.name().trim_start_matches("base_model.model.").rsplit_once(".lora_").unwrap_or_default().0;
        let mut alpha = if self.is_gguf && self.alpha == 0.0 { rank as f64 } else { self.alpha };
        for (pattern, own) in &self.alpha_patterns {
            if pattern.is_match(module).map_err(|_| Error::new("alpha_pattern is too intricate: simplify it"))? {
                alpha = *own;
                break;
            }
        }
        let scale = (alpha / if self.stabilised { (rank as f64).sqrt() } else { rank as f64 }) as f32;
        Ok(Some(Pair { down: down.owned()?, up: up.owned()?, scale }))
    }

    /// Takes an embedding or a head that PEFT saved whole.
    pub fn table(&mut self, part: Part) -> Result<Option<Tensor>> {
        let Some(name) = (self.name)(part, 0) else { return Ok(None) };
        let names = [name.replace(".weight", ".base_layer.weight"), name];
        Ok(names.iter().find_map(|name| self.stored.remove(name)).map(|tensor| tensor.owned()).transpose()?)
    }
}

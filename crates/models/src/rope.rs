//! Rotary frequencies and their scalings, in f32 where transformers uses f32.

use crate::{Result, config::Config, limits::*};
use lowbeam_plan::{Rope, ensure};
use std::f64::consts::TAU;

pub struct RopeSpec {
    /// How many of a head's numbers rotate.
    pub dims: usize,
    pub base: f64,
    pub scaling: Scaling,
    /// Divides each frequency last: how GGUF and CMF spell llama3 scaling.
    pub divisors: Option<Vec<f32>>,
    pub magnitude: f64,
}

pub enum Scaling {
    None,
    Linear(f64),
    /// Slows the pairs that turn less than `low` times in `original` positions, and keeps those above `high`.
    Llama3 {
        factor: f64,
        original: usize,
        low: f64,
        high: f64,
    },
    Yarn(Yarn),
}

/// Keeps the pairs that turn more than `fast` times in `original` positions, and slows those below `slow`.
pub struct Yarn {
    pub factor: f64,
    pub original: usize,
    pub fast: f64,
    pub slow: f64,
    /// Rounds the ends of the ramp between them outwards, to whole pairs.
    pub truncate: bool,
}

impl Yarn {
    /// Reads the keys that Hugging Face and CMF spell alike.
    pub fn read(config: &Config, factor: f64, original: usize) -> Result<Self> {
        Ok(Self {
            factor,
            original,
            fast: config.optional_number("beta_fast", FACTOR)?.unwrap_or(32.0),
            slow: config.optional_number("beta_slow", FACTOR)?.unwrap_or(1.0),
            truncate: config.optional_flag("truncate")?.unwrap_or(true),
        })
    }

    /// The factor on the cosine and the sine that the paper recommends, for a `strength` of 1.
    pub fn magnitude(&self, strength: f64) -> f64 {
        1.0 + 0.1 * strength * self.factor.max(1.0).ln()
    }
}

impl RopeSpec {
    pub fn new(dims: usize, base: f64) -> Self {
        Self { dims, base, scaling: Scaling::None, divisors: None, magnitude: 1.0 }
    }

    /// The positions that YaRN stretches the context to, which configs often leave unsaid; otherwise 0.
    pub fn stretched_context(&self) -> usize {
        let Scaling::Yarn(yarn) = &self.scaling else { return 0 };
        ((yarn.original as f64 * yarn.factor) as usize).min(MAX_CONTEXT)
    }

    pub fn build(&self, head_dim: usize) -> Result<Rope> {
        let (dims, pairs) = (self.dims, self.dims / 2);
        let fits = dims.is_multiple_of(2) && (2..=head_dim).contains(&dims);
        ensure!(fits, "the config rotates {dims} values of a head of {head_dim}, which must be an even number of them");
        let usable =
            |divisors: &Vec<f32>| divisors.len() == pairs && divisors.iter().all(|&d| d >= *FACTOR.start() as f32);
        ensure!(
            self.divisors.as_ref().is_none_or(usable),
            "the rope's frequency factors must be {pairs} positive numbers"
        );
        let frequency = |pair| self.frequency(pair) / self.divisors.as_ref().map_or(1.0, |divisors| divisors[pair]);
        Ok(Rope { head_dim, frequencies: (0..pairs).map(frequency).collect(), magnitude: self.magnitude as f32 })
    }

    fn frequency(&self, pair: usize) -> f32 {
        // The power is taken in f64 and rounded once, so that every platform gets the same bits.
        let plain = 1.0 / self.base.powf(f64::from((2 * pair) as f32 / self.dims as f32)) as f32;
        let blend = |factor: f64, kept: f64| {
            let kept = kept.clamp(0.0, 1.0) as f32;
            plain / factor as f32 * (1.0 - kept) + plain * kept
        };
        match self.scaling {
            Scaling::None => plain,
            Scaling::Linear(factor) => plain / factor as f32,
            Scaling::Llama3 { factor, original, low, high } => {
                let turns = original as f64 * f64::from(plain) / TAU;
                blend(factor, (turns - low) / (high - low).max(f64::MIN_POSITIVE))
            }
            Scaling::Yarn(Yarn { factor, original, fast, slow, truncate }) => {
                let dims = self.dims as f64;
                let pair_with = |turns: f64| dims * (original as f64 / (turns * TAU)).ln() / (2.0 * self.base.ln());
                let (first, last) = (pair_with(fast), pair_with(slow));
                let (first, last) = if truncate { (first.floor(), last.ceil()) } else { (first, last) };
                let (first, last) = (first.max(0.0), last.min(dims - 1.0));
                blend(factor, 1.0 - (pair as f64 - first) / if first == last { 0.001 } else { last - first })
            }
        }
    }
}

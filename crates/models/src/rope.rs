//! RoPE's inverse frequencies and their scalings, in f32 where transformers uses f32.

use crate::Result;
use crate::config::Config;
use crate::limits::{FACTOR, MAX_CONTEXT};
use lowbeam_error::ensure;
use lowbeam_plan::{Rope, Temperature};
use std::f64::consts::TAU;

#[derive(Clone, PartialEq)]
pub struct RopeArgs {
    /// How many of a head's numbers rotate.
    pub rotary_dim: usize,
    /// This is `rope_theta`.
    pub base: f64,
    pub scaling: Scaling,
    /// These divide the frequencies last. GGUF and CMF store Llama 3's scaling so.
    pub divisors: Option<Vec<f32>>,
    /// Multiplies the cosine and the sine. This is YaRN's attention factor.
    pub magnitude: f64,
    pub long: Option<LongRope>,
    /// This scales the queries, and not the keys.
    pub temperature: Option<Temperature>,
    pub axes: Axes,
}

/// Which of a token's coordinates turns each pair.
#[derive(Clone, Copy, PartialEq)]
pub enum Axes {
    /// There is only the position in the sequence.
    One,
    /// Qwen3-VL's M-RoPE. The time, the row and the column take turns, until the last two have so many pairs.
    Interleaved([usize; 3]),
    /// A vision tower's 2-D RoPE. The row has the first half of the pairs, and the column the same frequencies again.
    Axial,
}

/// LongRoPE has a second set of divisors, for contexts that are longer than the original one.
#[derive(Clone, PartialEq)]
pub struct LongRope {
    pub original_context: usize,
    pub divisors: Vec<f32>,
}

/// The ways to stretch RoPE over a longer context.
#[derive(Clone, PartialEq)]
pub enum Scaling {
    None,
    /// Divides every frequency by a factor.
    Linear(f64),
    /// Slows the pairs that turn fewer than `low_freq_factor` times within the original context, and keeps those that
    /// turn more than `high_freq_factor` times.
    Llama3 {
        factor: f64,
        original_context: usize,
        low_freq_factor: f64,
        high_freq_factor: f64,
    },
    Yarn(Yarn),
}

/// YaRN keeps the pairs that turn more than `beta_fast` times within the original context, and slows those that turn
/// fewer than `beta_slow` times.
#[derive(Clone, PartialEq)]
pub struct Yarn {
    pub factor: f64,
    pub original_context: usize,
    pub beta_fast: f64,
    pub beta_slow: f64,
    /// Whether the ends of the ramp between them are rounded outwards, to whole pairs.
    pub truncate: bool,
}

impl Yarn {
    /// The paper's defaults.
    pub const BETA_FAST: f64 = 32.0;
    pub const BETA_SLOW: f64 = 1.0;

    /// Reads the keys that Hugging Face and CMF spell alike.
    pub fn read(config: &Config, factor: f64, original_context: usize) -> Result<Self> {
        Ok(Self {
            factor,
            original_context,
            beta_fast: config.optional_number("beta_fast", FACTOR)?.unwrap_or(Self::BETA_FAST),
            beta_slow: config.optional_number("beta_slow", FACTOR)?.unwrap_or(Self::BETA_SLOW),
            truncate: config.optional_flag("truncate")?.unwrap_or(true),
        })
    }

    /// The factor on the cosine and the sine. The paper recommends an `mscale` of 1.
    pub fn magnitude(&self, mscale: f64) -> f64 {
        1.0 + 0.1 * mscale * self.factor.max(1.0).ln()
    }

    /// The share of its unscaled frequency that a pair keeps, before that is clamped to lie from 0 to 1.
    fn kept_share(&self, pair: usize, rotary_dim: usize, base: f64) -> f64 {
        let rotary_dim = rotary_dim as f64;
        let pair_that_turns =
            |turns: f64| rotary_dim * (self.original_context as f64 / (turns * TAU)).ln() / (2.0 * base.ln());
        let mut ramp_start = pair_that_turns(self.beta_fast);
        let mut ramp_end = pair_that_turns(self.beta_slow);
        if self.truncate {
            ramp_start = ramp_start.floor();
            ramp_end = ramp_end.ceil();
        }
        ramp_start = ramp_start.max(0.0);
        ramp_end = ramp_end.min(rotary_dim - 1.0);
        // transformers widens an empty ramp by this much.
        let ramp_len = if ramp_start == ramp_end { 0.001 } else { ramp_end - ramp_start };
        1.0 - (pair as f64 - ramp_start) / ramp_len
    }
}

impl RopeArgs {
    /// RoPE with no scaling.
    pub fn new(rotary_dim: usize, base: f64) -> Self {
        Self {
            rotary_dim,
            base,
            scaling: Scaling::None,
            divisors: None,
            magnitude: 1.0,
            long: None,
            temperature: None,
            axes: Axes::One,
        }
    }

    /// 2-D RoPE over a whole head.
    pub fn axial(head_dim: usize, base: f64) -> Self {
        Self { axes: Axes::Axial, ..Self::new(head_dim, base) }
    }

    pub fn for_keys(&self) -> Self {
        Self { temperature: None, ..self.clone() }
    }

    /// The positions that YaRN stretches the context to, which configs often leave unsaid. It is 0 without YaRN.
    pub fn stretched_context(&self) -> usize {
        let Scaling::Yarn(yarn) = &self.scaling else { return 0 };
        ((yarn.original_context as f64 * yarn.factor) as usize).min(MAX_CONTEXT)
    }

    /// The parameters of the plan's op, for heads of this size.
    pub fn build(&self, head_dim: usize) -> Result<Rope> {
        let rotary_dim = self.rotary_dim;
        let pairs = rotary_dim / 2;
        ensure!(
            rotary_dim.is_multiple_of(2) && (2..=head_dim).contains(&rotary_dim),
            "the config rotates {rotary_dim} values of a head of {head_dim}, which must be an even number of them"
        );
        let mut frequencies: Vec<f32> = (0..pairs).map(|pair| self.frequency(pair)).collect();
        let axes = match self.axes {
            Axes::One => None,
            Axes::Interleaved(sections) => {
                Some((0..pairs).map(|pair| if pair / 3 < sections[pair % 3] { (pair % 3) as u8 } else { 0 }).collect())
            }
            Axes::Axial => {
                ensure!(pairs.is_multiple_of(2), "2-D RoPE cannot rotate a head of {head_dim} numbers");
                frequencies = (0..pairs).map(|pair| frequencies[2 * pair % pairs]).collect();
                Some((0..pairs).map(|pair| u8::from(2 * pair >= pairs)).collect())
            }
        };
        if let Some(divisors) = &self.divisors {
            let usable = divisors.len() == pairs && divisors.iter().all(|&divisor| divisor >= *FACTOR.start() as f32);
            ensure!(usable, "the rope's frequency factors must be {pairs} positive numbers");
            for (frequency, divisor) in frequencies.iter_mut().zip(divisors) {
                *frequency /= divisor;
            }
        }
        Ok(Rope {
            head_dim,
            frequencies: frequencies.into(),
            magnitude: self.magnitude as f32,
            temperature: self.temperature,
            axes,
        })
    }

    fn frequency(&self, pair: usize) -> f32 {
        // The power is taken in f64 and rounded once, so that every platform gets the same bits.
        let exponent = (2 * pair) as f32 / self.rotary_dim as f32;
        let unscaled = 1.0 / self.base.powf(f64::from(exponent)) as f32;
        let blend = |factor: f64, kept_share: f64| {
            let kept_share = kept_share.clamp(0.0, 1.0) as f32;
            unscaled / factor as f32 * (1.0 - kept_share) + unscaled * kept_share
        };
        match &self.scaling {
            Scaling::None => unscaled,
            Scaling::Linear(factor) => unscaled / *factor as f32,
            &Scaling::Llama3 { factor, original_context, low_freq_factor, high_freq_factor } => {
                let turns = original_context as f64 * f64::from(unscaled) / TAU;
                blend(factor, (turns - low_freq_factor) / (high_freq_factor - low_freq_factor).max(f64::MIN_POSITIVE))
            }
            Scaling::Yarn(yarn) => blend(yarn.factor, yarn.kept_share(pair, self.rotary_dim, self.base)),
        }
    }
}

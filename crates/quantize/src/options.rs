//! What the user asks for, and the checks that need no model.

use crate::Result;
use crate::sample::WINDOW;
use lowbeam_codec::Codec::{self, *};
use lowbeam_error::ensure;
use lowbeam_plan::Plan;
use std::ops::RangeInclusive;

const WRITTEN: &[Codec] = &[F32, F16, Bf16, Q8Row, Q8TwoField, Q4Tiled, Q4tp, VbitRo, Q2tp, Q1, Q1g, Q1t, Mxfp4, Blr];
const LEAST_DEFAULT_TOKENS: usize = 16_384;
const TOKENS_PER_COLUMN: usize = 3;
const CALIBRATION_TOKENS: RangeInclusive<usize> = 512..=1 << 20;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// q4tp by default.
    pub codec: Option<Codec>,
    /// The mean bits of a weight, scales included, in the codecs that have a choice.
    pub bits: Option<f64>,
    /// Patterns of names, each with the codec of the matrices that it matches. The last match counts.
    pub keep: Vec<(String, Codec)>,
    /// Of blr. By default one, if its rank can be high enough.
    pub paths: Option<usize>,
    pub calibration: Option<Calibration>,
    /// 16,384 by default.
    pub calibration_tokens: Option<usize>,
    /// The most bytes in the file, in place of a codec.
    pub size: Option<u64>,
}

#[derive(Clone, Debug)]
pub enum Calibration {
    Text(String),
    /// On what the model writes.
    Own,
}

/// What one matrix becomes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub codec: Codec,
    /// For a codec that has a choice, and otherwise 0.
    pub bits: f64,
    pub paths: Option<usize>,
}

impl Target {
    pub fn of(codec: Codec) -> Self {
        Self { codec, bits: 0.0, paths: None }
    }
}

/// The bits that a codec allows, and its default, if it has a choice.
fn choice_of_bits(codec: Codec) -> Option<(RangeInclusive<f64>, f64)> {
    match codec {
        VbitRo => Some((3.5..=8.5, 5.0)),
        Blr => Some((0.1..=2.5, 0.55)),
        _ => None,
    }
}

impl Options {
    pub fn check(&self) -> Result<()> {
        let names = |codecs: Vec<&Codec>| codecs.iter().map(|codec| codec.name()).collect::<Vec<_>>().join(", ");
        for codec in self.codecs() {
            let written = names(WRITTEN.iter().collect());
            ensure!(
                WRITTEN.contains(&codec),
                crate::Error::Option(format!("{codec} can be read but not written; use one of {written}"))
            );
            if let (Some(bits), Some((range, _))) = (self.bits, choice_of_bits(codec)) {
                let (low, high) = (range.start(), range.end());
                ensure!(
                    range.contains(&bits),
                    crate::Error::Option(format!("{codec} takes from {low} to {high} bits a weight, not {bits}"))
                );
            }
        }
        let free = names(WRITTEN.iter().filter(|&&codec| choice_of_bits(codec).is_some()).collect());
        let used = self.bits.is_none() || self.codecs().any(|codec| choice_of_bits(codec).is_some());
        ensure!(
            used,
            crate::Error::Option(format!("the bits of {} are fixed; they can be chosen only in {free}", self.main()))
        );
        let paths = self.paths.is_none_or(|paths| (1..=2).contains(&paths) && self.codecs().any(|codec| codec == Blr));
        ensure!(paths, crate::Error::Option(format!("only blr has paths, and it has 1 or 2")));
        ensure!(
            self.size.is_none() || self.codec.is_none(),
            crate::Error::Option(format!("a size chooses the codecs; give it or a codec"))
        );
        if let Some(tokens) = self.calibration_tokens {
            let (low, high) = CALIBRATION_TOKENS.into_inner();
            ensure!(
                CALIBRATION_TOKENS.contains(&tokens),
                crate::Error::Option(format!("calibrate on {low} to {high} tokens, not {tokens}"))
            );
            let used = self.calibration.is_some() || self.size.is_some();
            ensure!(
                used,
                crate::Error::Option(format!("a number of tokens to calibrate on needs a calibration or a size"))
            );
        }
        Ok(())
    }

    /// By default, several for each input of the widest matrix, or its statistics would be mostly chance.
    pub(crate) fn tokens(&self, plan: &Plan) -> usize {
        let widest = plan.weights().iter().map(|matrix| matrix.cols()).max().unwrap_or(0);
        let scaled = (TOKENS_PER_COLUMN * widest).next_multiple_of(WINDOW);
        self.calibration_tokens.unwrap_or(scaled.clamp(LEAST_DEFAULT_TOKENS, *CALIBRATION_TOKENS.end()))
    }

    pub(crate) fn main(&self) -> Codec {
        self.codec.unwrap_or(Q4tp)
    }

    pub(crate) fn target(&self, codec: Codec) -> Target {
        let bits = choice_of_bits(codec).map_or(0.0, |(_, default)| self.bits.unwrap_or(default));
        Target { codec, bits, paths: self.paths }
    }

    /// The codec that a pattern gives a matrix.
    pub(crate) fn kept(&self, name: &str) -> Option<Codec> {
        self.keep.iter().rfind(|(pattern, _)| matches(pattern, name)).map(|&(_, codec)| codec)
    }

    fn codecs(&self) -> impl Iterator<Item = Codec> {
        [self.main()].into_iter().chain(self.keep.iter().map(|&(_, codec)| codec))
    }
}

/// Whether the pattern occurs in the name, with `*` standing for any text.
pub fn matches(pattern: &str, name: &str) -> bool {
    pattern.split('*').try_fold(name, |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
}

//! What the user asks for, and the checks that need no model.

use crate::{Error, Result, WINDOW_TOKENS, gguf::Mix, target::Target};
use lowbeam_codec::{
    Codec::{self, *},
    Trellis,
};
use lowbeam_error::ensure;
use lowbeam_plan::Plan;
use std::ops::RangeInclusive;

const WRITABLE_CODECS: &[Codec] =
    &[F32, F16, Bf16, Q8Row, Q8TwoField, Q4Tiled, Q4tp, Codec::TRELLIS, VbitRo, Q2tp, Q1, Q1g, Q1t, Mxfp4, Blr];
const DEFAULT_CODEC: Codec = Q4tp;
const DEFAULT_MIX: &str = "Q4_K_M";
const DEFAULT_VBIT_BITS: f64 = 5.0;
const DEFAULT_BLR_BITS: f64 = 0.55;

const ALLOWED_CALIBRATION_TOKENS: RangeInclusive<usize> = 512..=1 << 20;
const MIN_DEFAULT_CALIBRATION_TOKENS: usize = 16_384;
/// With fewer tokens for each column of a matrix, its Hessian would be mostly chance.
const DEFAULT_TOKENS_PER_COLUMN: usize = 3;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub format: OutputFormat,
    /// The codec of the matrices, which is q4tp by default. In a GGUF it stands for llama.cpp's mix of that name.
    pub codec: Option<Codec>,
    /// The name of one of llama.cpp's mixes, in place of a codec. A GGUF's default is Q4_K_M.
    pub mix: Option<String>,
    /// The mean bits of a weight, scales included, in the codecs that have a choice.
    pub bits: Option<f64>,
    /// Patterns of names, each with the codec of the matrices that it matches. The last match counts.
    pub keep: Vec<(String, Codec)>,
    /// The paths of each blr matrix. By default it has one, if that one's rank can be high enough.
    pub paths: Option<usize>,
    pub calibration: Option<Calibration>,
    /// The most tokens to calibrate on. The default grows with the model's width, from 16,384.
    pub calibration_tokens: Option<usize>,
    /// The most bytes in the file. The codecs are then chosen to fit.
    pub size: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum OutputFormat {
    #[default]
    Cmf,
    /// `name` is the model's, for a source that is no GGUF.
    Gguf { name: String },
}

/// What to calibrate on.
#[derive(Clone, Debug)]
pub enum Calibration {
    Text(String),
    /// A text that the model itself generates.
    Own,
}

impl Options {
    /// Refuses values that are out of range, and options that contradict each other or would have no effect.
    pub fn check(&self) -> Result<()> {
        if let Some(mix) = &self.mix {
            let mix = Mix::named(mix)?.name;
            ensure!(self.is_gguf(), Error::Option(format!("{mix} is for GGUF; give the output a name in .gguf")));
        }
        if self.is_gguf() {
            self.gguf_mix()?;
            ensure!(self.bits.is_none(), Error::Option("the bits of GGUF's types are fixed; give a size".into()));
        }
        for codec in self.named_codecs() {
            self.check_codec(codec)?;
        }
        if let Some(bits) = self.bits {
            self.check_bits(bits)?;
        }
        if let Some(paths) = self.paths {
            ensure!(
                (1..=2).contains(&paths) && self.named_codecs().any(|codec| codec == Blr),
                Error::Option("only blr has paths, and it has 1 or 2".into())
            );
        }
        ensure!(
            self.size.is_none() || (self.codec.is_none() && self.mix.is_none()),
            Error::Option("a size chooses the codecs; give it or a codec".into())
        );
        self.check_calibration_tokens()
    }

    fn check_codec(&self, codec: Codec) -> Result<()> {
        if self.is_gguf() {
            return Mix::named(codec.name()).map(drop);
        }
        if !WRITABLE_CODECS.contains(&codec) && !matches!(codec, Codec::Trellis(_)) {
            ensure!(
                Mix::named(codec.name()).is_err(),
                Error::Option(format!("{codec} is not written to CMF; give the output a name in .gguf"))
            );
            let writable = list_names(WRITABLE_CODECS);
            return Err(Error::Option(format!("{codec} can be read but not written; use one of {writable}")));
        }
        if let Some(bits) = self.bits
            && let Some(allowed) = allowed_bits(codec)
            && !allowed.contains(&bits)
        {
            let (low, high) = allowed.into_inner();
            return Err(Error::Option(format!("{codec} takes from {low} to {high} bits a weight, not {bits}")));
        }
        Ok(())
    }

    /// The bits are those of a main codec that is plain `trellis`, and of every vbit_ro and blr.
    fn check_bits(&self, bits: f64) -> Result<()> {
        if self.codec == Some(Codec::TRELLIS) {
            ensure!(
                Trellis::with_bits(bits).is_some(),
                Error::Option(format!(
                    "trellis takes from 1.5 to 5 bits a weight in steps of 0.5, not {bits}; a size mixes those widths"
                ))
            );
            return Ok(());
        }
        let codec = self.main_codec();
        ensure!(
            self.named_codecs().any(|codec| allowed_bits(codec).is_some()),
            Error::Option(format!("the bits of {codec} are fixed; they can be chosen only in trellis, vbit_ro, blr"))
        );
        Ok(())
    }

    fn check_calibration_tokens(&self) -> Result<()> {
        let Some(tokens) = self.calibration_tokens else { return Ok(()) };
        let (low, high) = ALLOWED_CALIBRATION_TOKENS.into_inner();
        ensure!(
            ALLOWED_CALIBRATION_TOKENS.contains(&tokens),
            Error::Option(format!("calibrate on {low} to {high} tokens, not {tokens}"))
        );
        ensure!(
            self.calibration.is_some() || self.size.is_some(),
            Error::Option("a number of tokens to calibrate on needs a calibration or a size".into())
        );
        Ok(())
    }

    /// The most tokens to calibrate this model on.
    pub(crate) fn max_calibration_tokens(&self, plan: &Plan) -> usize {
        self.calibration_tokens.unwrap_or_else(|| {
            let widest = plan.weights().iter().map(|matrix| matrix.cols()).max().unwrap_or(0);
            let enough = (DEFAULT_TOKENS_PER_COLUMN * widest).next_multiple_of(WINDOW_TOKENS);
            enough.clamp(MIN_DEFAULT_CALIBRATION_TOKENS, *ALLOWED_CALIBRATION_TOKENS.end())
        })
    }

    /// The codec of the matrices that no pattern matches.
    pub(crate) fn main_codec(&self) -> Codec {
        match self.gguf_mix() {
            Ok(mix) if self.is_gguf() => mix.main,
            _ if self.codec == Some(Codec::TRELLIS) => {
                self.bits.and_then(Trellis::with_bits).map_or(Codec::TRELLIS, Codec::Trellis)
            }
            _ => self.codec.unwrap_or(DEFAULT_CODEC),
        }
    }

    pub(crate) fn is_gguf(&self) -> bool {
        self.format != OutputFormat::Cmf
    }

    /// The mix of a GGUF. For a size it is the one in which sensitivities are measured.
    pub(crate) fn gguf_mix(&self) -> Result<Mix> {
        let default = if self.size.is_some() { Q4_0.name() } else { DEFAULT_MIX };
        Mix::named(self.mix.as_deref().or(self.codec.map(Codec::name)).unwrap_or(default))
    }

    /// A codec with the settings that these options give it.
    pub(crate) fn target(&self, codec: Codec) -> Target {
        match codec {
            VbitRo => Target::Vbit { bits: self.bits.unwrap_or(DEFAULT_VBIT_BITS) },
            Blr => Target::Blr { bits: self.bits.unwrap_or(DEFAULT_BLR_BITS), paths: self.paths },
            _ => Target::Fixed(codec),
        }
    }

    /// The codec that a pattern in `keep` gives the matrix of this name.
    pub(crate) fn kept_codec(&self, name: &str) -> Option<Codec> {
        self.keep.iter().rfind(|(pattern, _)| pattern_matches(pattern, name)).map(|&(_, codec)| codec)
    }

    /// The main codec, and those of the patterns.
    fn named_codecs(&self) -> impl Iterator<Item = Codec> {
        std::iter::once(self.main_codec()).chain(self.keep.iter().map(|&(_, codec)| codec))
    }
}

/// The mean bits of a weight that a codec allows, if it has a choice.
fn allowed_bits(codec: Codec) -> Option<RangeInclusive<f64>> {
    match codec {
        VbitRo => Some(3.5..=8.5),
        Blr => Some(0.1..=2.5),
        _ => None,
    }
}

fn list_names(codecs: &[Codec]) -> String {
    codecs
        .iter()
        .map(|&codec| if codec == Codec::TRELLIS { "trellis" } else { codec.name() })
        .collect::<Vec<_>>()
        .join(", ")
}

/// Whether the pattern occurs anywhere in the name, with `*` standing for any text.
pub fn pattern_matches(pattern: &str, name: &str) -> bool {
    let mut rest = name;
    for piece in pattern.split('*') {
        let Some((_, after)) = rest.split_once(piece) else { return false };
        rest = after;
    }
    true
}

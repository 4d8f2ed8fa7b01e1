//! Chooses each matrix's codec from the options, and words what the user should know about the choice.

use crate::{Error, Options, Result, options::pattern_matches, target::Target};
use lowbeam_codec::{
    Codec::{self, *},
    Tensor, Trellis,
};
use lowbeam_error::ensure;
use lowbeam_models::{Role, vision::Tower};
use std::collections::BTreeMap;

/// The codecs of models that were trained binary or ternary, from the smallest. Each holds without loss all that those
/// before it hold.
const NATIVE_CODECS: [Codec; 3] = [Q1g, Q1, Q1t];
/// A blr matrix has a rank of at least 8, and so needs as many rows.
const MIN_BLR_ROWS: usize = 8;
/// A trellis of fewer bits is not for the embedding and the LM head.
const MIN_SAFE_TRELLIS_BITS: f64 = 3.0;

pub struct CodecChoice {
    /// The target of each matrix, by name. A tensor that is not listed keeps its values exactly.
    pub targets: BTreeMap<String, Target>,
    /// Whether the layers lose nothing that calibration could win back.
    pub is_lossless: bool,
    /// What the user should know about the choice.
    pub notes: Vec<String>,
}

pub fn choose(tensors: &[(Tensor, Role)], options: &Options) -> Result<CodecChoice> {
    check_patterns(tensors, options)?;
    let main = options.main_codec();
    let projections = tensors.iter().filter(|(_, role)| *role == Role::Projection).map(|(tensor, _)| tensor);
    let native = native_codec(projections)?;
    let layers_are_exact = native.is_some_and(|native| holds_native(main, native));

    let mut chooser = Chooser { options, layers_are_exact, exceptions: Exceptions::default() };
    let mut targets = BTreeMap::new();
    for (tensor, role) in tensors {
        if let Some(wanted) = chooser.wanted_codec(tensor, *role)? {
            let codec = chooser.fit_to_shape(tensor, wanted);
            if is_extreme(codec) && codec != tensor.codec() && !holds_exactly(codec, tensor)? {
                *chooser.exceptions.ruined_counts.entry(codec).or_default() += 1;
            }
            targets.insert(tensor.name().into(), options.target(codec));
        }
    }

    let mut notes = chooser.exceptions.into_notes(main);
    if let Some(native) = native
        && !layers_are_exact
        && !main.is_float()
    {
        let kind = if native == Q1t { "ternary" } else { "binary" };
        notes.push(format!("the model is {kind}: {native} would hold its layers without loss"));
    }
    if matches!(main, Codec::Trellis(_)) && options.calibration.is_none() {
        notes.push("trellis loses much less with calibration, on a text or on one that the model writes".into());
    }
    let is_lossless = layers_are_exact || (main.is_float() && options.keep.is_empty());
    Ok(CodecChoice { targets, is_lossless, notes })
}

/// Refuses a pattern that matches no matrix.
pub fn check_patterns(tensors: &[(Tensor, Role)], options: &Options) -> Result<()> {
    let matrices = tensors.iter().filter(|(_, role)| *role != Role::Vector);
    let names: Vec<&str> = matrices.map(|(tensor, _)| tensor.name()).collect();
    let projection = tensors.iter().find(|(_, role)| *role == Role::Projection);
    let example = projection.map_or("", |(tensor, _)| tensor.name());
    for (pattern, _) in &options.keep {
        ensure!(
            names.iter().any(|name| pattern_matches(pattern, name)),
            Error::Option(format!("no matrix matches {pattern:?}; their names are like {example}, and * is any text"))
        );
    }
    Ok(())
}

struct Chooser<'a> {
    options: &'a Options,
    /// Whether the main codec holds the layers' matrices without loss, since they are binary or ternary.
    layers_are_exact: bool,
    exceptions: Exceptions<'a>,
}

impl<'a> Chooser<'a> {
    /// The codec that a tensor should have if its shape allows, or `None` if it is to keep its values exactly.
    fn wanted_codec(&mut self, tensor: &'a Tensor, role: Role) -> Result<Option<Codec>> {
        let main = self.options.main_codec();
        Ok(match (role, self.options.kept_codec(tensor.name())) {
            (Role::Vector, _) | (Role::Sensitive, None) => None,
            (_, Some(kept)) => Some(kept),
            (Role::Table, None) if is_extreme(main) && !holds_exactly(main, tensor)? => {
                let codec = self.fallback(tensor, if main == Q2tp { Q4tp } else { Q8TwoField });
                self.exceptions.spared_tables.entry(codec).or_default().push(tensor.name());
                Some(codec)
            }
            (Role::Table, None) if is_narrow_trellis(main) => {
                let codec = Codec::Trellis(Trellis::with_bits(4.0).expect("that is one of its widths"));
                self.exceptions.spared_tables.entry(codec).or_default().push(tensor.name());
                Some(codec)
            }
            (Role::Tower, None) => Some(Tower::codec_beside(main)),
            (Role::Table | Role::Projection, None) => Some(main),
        })
    }

    /// The wanted codec if it can hold the tensor's shape, and otherwise another.
    fn fit_to_shape(&mut self, tensor: &'a Tensor, wanted: Codec) -> Codec {
        let fits = |codec: Codec| {
            codec.payload_len(tensor.shape()).is_ok() && (codec != Blr || tensor.shape()[0] >= MIN_BLR_ROWS)
        };
        if fits(wanted) {
            return wanted;
        }
        let codec = match wanted {
            Q1g if fits(Q1) => Q1,
            Codec::Trellis(trellis) if trellis.bits() <= 4.0 && fits(Q4tp) => Q4tp,
            _ => self.fallback(tensor, Q8TwoField),
        };
        if codec != wanted {
            self.exceptions.misfits.entry((wanted, codec)).or_default().push(tensor.name());
        }
        codec
    }

    /// Where the layers lose nothing, no other matrix should: it keeps its floats. Otherwise it gets `usual`.
    fn fallback(&self, tensor: &Tensor, usual: Codec) -> Codec {
        if self.layers_are_exact && tensor.codec().is_float() { tensor.codec() } else { usual }
    }
}

/// The matrices that the user should be told about.
#[derive(Default)]
struct Exceptions<'a> {
    /// The matrices whose shape a codec cannot hold, by that codec and the one that they get instead.
    misfits: BTreeMap<(Codec, Codec), Vec<&'a str>>,
    /// The embedding and the LM head where the main codec would ruin them, by the codec that they get instead.
    spared_tables: BTreeMap<Codec, Vec<&'a str>>,
    /// For each extreme codec, the number of matrices that it will ruin.
    ruined_counts: BTreeMap<Codec, usize>,
}

impl Exceptions<'_> {
    fn into_notes(self, main: Codec) -> Vec<String> {
        let mut notes = note_misfits(self.misfits);
        for (codec, names) in self.spared_tables {
            notes.push(format!("{main} would ruin the token tables, so {codec} holds {}", names.join(" and ")));
        }
        for (codec, count) in self.ruined_counts {
            notes.push(format!(
                "the model will be useless or nearly so: {codec} loses much of each weight in {count} of its matrices, \
                 which were not trained for so few bits; trellis, with calibration, keeps far more"
            ));
        }
        notes
    }
}

/// Words which matrices a codec cannot hold. The keys are that codec and the one that they get instead.
pub fn note_misfits(misfits: BTreeMap<(Codec, Codec), Vec<&str>>) -> Vec<String> {
    let mut notes = Vec::new();
    for ((wanted, codec), names) in misfits {
        let multiple = wanted.col_multiple();
        let which = match names[..] {
            [name] => name.to_owned(),
            _ => format!("{} matrices, such as {}", names.len(), names[0]),
        };
        notes.push(format!("{wanted} needs a multiple of {multiple} columns, so {codec} holds {which}"));
    }
    notes
}

/// Whether a codec rounds each weight by itself to under three bits, which ruins a matrix that was not trained for it.
fn is_extreme(codec: Codec) -> bool {
    matches!(codec, Q2tp | Q1 | Q1g | Q1t | Blr)
}

fn is_narrow_trellis(codec: Codec) -> bool {
    matches!(codec, Codec::Trellis(trellis) if trellis.bits() < MIN_SAFE_TRELLIS_BITS)
}

/// Whether the matrix is binary or ternary in a way that the codec holds without loss.
fn holds_exactly(codec: Codec, tensor: &Tensor) -> Result<bool> {
    Ok(native_codec([tensor])?.is_some_and(|native| holds_native(codec, native)))
}

/// Whether `codec` holds all that `native`, one of [`NATIVE_CODECS`], does.
fn holds_native(codec: Codec, native: Codec) -> bool {
    NATIVE_CODECS.iter().skip_while(|&&smaller| smaller != native).any(|&sufficient| sufficient == codec)
}

/// The smallest codec that holds all these matrices exactly, if they are binary or ternary. A few rows of each decide.
fn native_codec<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Option<Codec>> {
    const SAMPLED_ROWS: usize = 16;
    let mut largest_index = 0;
    for tensor in tensors {
        let matrix = tensor.matrix()?;
        let stride = matrix.rows().div_ceil(SAMPLED_ROWS);
        let sample = matrix.select_rows((0..matrix.rows()).step_by(stride))?.open()?;
        let mut weights = vec![0.0; matrix.cols()];
        for row in 0..sample.rows() {
            sample.decode_row(row, &mut weights);
            match NATIVE_CODECS.iter().position(|&codec| row_is_native(&weights, codec)) {
                Some(index) => largest_index = largest_index.max(index),
                None => return Ok(None),
            }
        }
    }
    Ok(Some(NATIVE_CODECS[largest_index]))
}

/// Whether the weights of each block have one magnitude or, in the ternary q1t, are zero.
fn row_is_native(weights: &[f32], codec: Codec) -> bool {
    // A row that q1g's blocks do not divide falls back to q1.
    let stored_as = if weights.len().is_multiple_of(codec.col_multiple()) { codec } else { Q1 };
    weights.chunks(stored_as.col_multiple()).all(|block| {
        let scale = block.iter().fold(0.0, |largest: f32, weight| largest.max(weight.abs()));
        block.iter().all(|&weight| weight.abs() == scale || (weight == 0.0 && codec == Q1t))
    })
}

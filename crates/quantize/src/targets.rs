//! Chooses each matrix's codec from the options, and words what the user should know about the choice.

use crate::{
    Options, Result,
    options::{Target, matches},
};
use lowbeam_codec::{
    Codec::{self, *},
    Tensor,
};
use lowbeam_error::ensure;
use lowbeam_models::Role;
use std::collections::BTreeMap;

/// By name. The tensors that are not listed keep their values exactly.
pub type Targets = BTreeMap<String, Target>;

/// Also says whether the layers lose nothing.
pub fn choose(tensors: &[(Tensor, Role)], options: &Options, notes: &mut Vec<String>) -> Result<(Targets, bool)> {
    let matrices = || tensors.iter().filter(|(_, role)| *role != Role::Vector);
    for (pattern, _) in &options.keep {
        let used = matrices().any(|(tensor, _)| matches(pattern, tensor.name()));
        let example = matrices().nth(1).map_or("", |(tensor, _)| tensor.name());
        ensure!(
            used,
            crate::Error::Option(format!(
                "no matrix matches {pattern:?}; their names are like {example}, and * is any text"
            ))
        );
    }
    let main = options.main();
    let native = native_codec(tensors.iter().filter(|(_, role)| *role == Role::Projection).map(|(tensor, _)| tensor))?;
    let lossless = native.is_some_and(|native| holds(main, native));
    // Without loss in the layers, there is to be none elsewhere.
    let exact = |tensor: &Tensor| Some(tensor.codec()).filter(|codec| lossless && codec.is_float());

    let mut targets = Targets::new();
    let (mut misfits, mut spared) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    let mut starved = BTreeMap::<_, usize>::new();
    for (tensor, role) in matrices() {
        let own = || native_codec([tensor].into_iter());
        let wanted = match (options.kept(tensor.name()), role) {
            (Some(codec), _) => codec,
            (None, Role::Sensitive) => continue,
            (None, Role::Table) if is_tiny(main) && !own()?.is_some_and(|own| holds(main, own)) => {
                let codec = exact(tensor).unwrap_or(if main == Q2tp { Q4tp } else { Q8TwoField });
                spared.entry(codec).or_default().push(tensor.name());
                codec
            }
            (None, _) => main,
        };
        let fits =
            |codec: &Codec| codec.payload_len(tensor.shape()).is_ok() && (*codec != Blr || tensor.shape()[0] >= 8);
        let near = [wanted, if wanted == Q1g { Q1 } else { wanted }];
        let codec = near.into_iter().find(fits).or(exact(tensor)).unwrap_or(Q8TwoField);
        if codec != wanted {
            misfits.entry((wanted, codec)).or_default().push(tensor.name());
        }
        if is_tiny(codec) && codec != tensor.codec() && !own()?.is_some_and(|own| holds(codec, own)) {
            *starved.entry(codec).or_default() += 1;
        }
        targets.insert(tensor.name().into(), options.target(codec));
    }

    for ((wanted, codec), names) in misfits {
        let (multiple, which) = (wanted.col_multiple(), listed(&names));
        notes.push(format!("{wanted} needs a multiple of {multiple} columns, so {codec} holds {which}"));
    }
    for (codec, names) in spared {
        notes.push(format!("{main} would ruin the token tables, so {codec} holds {}", names.join(" and ")));
    }
    for (codec, count) in starved {
        notes.push(format!(
            "the model will be useless or nearly so: {codec} loses much of each weight in {count} of its matrices, \
             which were not trained for so few bits; q4tp is the smallest codec that is safe"
        ));
    }
    if let Some(native) = native.filter(|_| !lossless && !main.is_float()) {
        let kind = if native == Q1t { "ternary" } else { "binary" };
        notes.push(format!("the model is {kind}: {native} would hold its layers without loss"));
    }
    Ok((targets, lossless || main.is_float() && options.keep.is_empty()))
}

/// Under three bits a weight.
fn is_tiny(codec: Codec) -> bool {
    matches!(codec, Q2tp | Q1 | Q1g | Q1t | Blr)
}

/// From the smallest. Each holds all that those before it hold.
const EXACT: [Codec; 3] = [Q1g, Q1, Q1t];

fn holds(codec: Codec, native: Codec) -> bool {
    EXACT.iter().skip_while(|&&each| each != native).any(|&each| each == codec)
}

/// The smallest codec that holds these matrices exactly, if they are ternary or binary. A few rows of each decide.
fn native_codec<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Result<Option<Codec>> {
    const SAMPLES: usize = 16;
    let mut needed = 0;
    for tensor in tensors {
        let matrix = tensor.matrix()?;
        let sample = matrix.select_rows((0..matrix.rows()).step_by(matrix.rows().div_ceil(SAMPLES)))?.open()?;
        let mut values = vec![0.0; matrix.cols()];
        for row in 0..sample.rows() {
            sample.decode_row(row, &mut values);
            let fits = |&codec: &Codec| {
                let size = if values.len().is_multiple_of(codec.col_multiple()) { codec.col_multiple() } else { 32 };
                values.chunks(size).all(|group| {
                    let scale = group.iter().fold(0.0, |most: f32, w| most.max(w.abs()));
                    group.iter().all(|w| w.abs() == scale || (*w == 0.0 && codec == Q1t))
                })
            };
            let Some(place) = EXACT.iter().position(fits) else { return Ok(None) };
            needed = needed.max(place);
        }
    }
    Ok(Some(EXACT[needed]))
}

fn listed(names: &[&str]) -> String {
    match names {
        [name] => (*name).into(),
        _ => format!("{} matrices, such as {}", names.len(), names[0]),
    }
}

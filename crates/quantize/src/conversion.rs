//! A conversion from its start to its end.

use crate::{
    Calibration, Options, Report, Result, Watch,
    blocks::Blocks,
    calibrate::calibrate,
    guess,
    matrix::{self, Encoded, Inputs, Pending},
    output::Output,
    sample::{Sample, WINDOW},
    size,
    survey::survey,
    targets::{self, Targets},
};
use lowbeam_codec::{Tensor, printable};
use lowbeam_format::{Checkpoint, CmfHeader, CmfWriter, TextAssets};
use lowbeam_models::{Export, Role};
use lowbeam_plan::Backend;
use lowbeam_text::Tokenizer;
use serde_json::json;
use std::{collections::HashMap, path::Path};

/// A conversion that has been checked, and has not begun.
pub struct Conversion {
    export: Export,
    text: TextAssets,
    options: Options,
    targets: Targets,
    data: Data,
    /// Whether the layers lose nothing, whatever their inputs.
    lossless: bool,
    notes: Vec<String>,
}

enum Data {
    None,
    Text(Sample),
    Own { bos: Option<u32> },
}

impl Conversion {
    pub fn new(checkpoint: &Checkpoint, options: Options) -> Result<Self> {
        options.check()?;
        let export = lowbeam_models::export(checkpoint)?;
        let text = lowbeam_text::portable(&checkpoint.text)?;
        let mut notes: Vec<_> = export.model.skipped.iter().map(|part| format!("left out {part}")).collect();
        let skills = Some(checkpoint.skills().join(", ")).filter(|names| !names.is_empty());
        notes.extend(
            skills.map(|names| format!("left out skills ({}), which fit only the old file", printable(&names))),
        );
        notes.extend(text.vocabulary.is_none().then(|| "the model has no tokenizer, so neither has the file".into()));
        let (targets, lossless) = targets::choose(&export.tensors, &options, &mut notes)?;
        let data = Data::new(&export, &text, &options, lossless, &mut notes)?;
        let main = options.main();
        let lossy = checkpoint.tensors.values().filter(|tensor| !tensor.codec().is_float() && tensor.codec() != main);
        let bits = |tensor: &&Tensor| 8 * tensor.payload_len() / tensor.shape().iter().product::<usize>().max(1);
        if let Some(codec) = lossy.min_by_key(bits).map(Tensor::codec) {
            notes.push(format!(
                "the source is already quantised ({codec}): the file keeps that error, and any codec but a float adds \
                 its own; convert the original for a better model"
            ));
        }
        Ok(Self { export, text, options, targets, data, lossless, notes })
    }

    /// What the user should know before the work starts.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The file gets its name only when it is whole. The back end is for calibration, and should be deterministic.
    pub fn run(self, path: &Path, backend: &dyn Backend, watch: Watch) -> Result<Report> {
        let Self { export: Export { arch, tensors, model }, text, options, targets, data, lossless, .. } = self;
        let (codec, plan) = (options.main(), &model.plan);
        let label = if options.size.is_some() { "mixed" } else { codec.name() };
        let provenance = json!({"tool": "lowbeam convert", "weight_quant": label});
        let header = CmfHeader { arch: &arch, codec, provenance, text: &text };
        let writer = CmfWriter::create(path, header, tensors.iter().map(|(tensor, _)| tensor.name()))
            .map_err(crate::Error::Output)?;
        let mut output = Output::new(writer, weights(&tensors), watch);

        let mut pending = Pending::default();
        for (tensor, role) in &tensors {
            pending.tables.extend((*role == Role::Table).then(|| tensor.name().into()));
            match targets.get(tensor.name()) {
                Some(&target) => drop(pending.matrices.insert(tensor.name().into(), (tensor.clone(), target))),
                None => output.add(&Encoded { tensor: matrix::exact(tensor)?, error: 0.0 })?,
            }
        }
        let runs = |name: &str| plan.weights().iter().any(|matrix| matrix.name() == name);
        let budget = options.size.map(|size| size::budget(size, output.writer.size(), &pending, runs, &options));
        let budget = budget.transpose()?;
        let sample = match data {
            Data::None => None,
            Data::Text(sample) => Some(sample),
            Data::Own { bos } => {
                Some(Sample::of_model(plan, backend, bos, [window(model.context), options.tokens(plan)], &mut output)?)
            }
        };
        let mut sizes = HashMap::new();
        if let Some(Sample { tokens, window }) = sample {
            let blocks = Blocks { plan, backend, window };
            let mut survey = survey(&blocks, &tokens, &pending, budget.is_some(), &mut output)?;
            pending.usage = std::mem::take(&mut survey.usage);
            budget.map_or(Ok(()), |budget| size::choose(budget, &survey, &mut pending, &options))?;
            calibrate(&blocks, &tokens, &survey, &mut pending, &mut output)?;
        } else if !lossless {
            let window = window(model.context).min(guess::TOKENS);
            sizes = guess::input_sizes(&Blocks { plan, backend, window }, &mut output)?;
        }

        for name in tensors.iter().map(|(tensor, _)| tensor.name()) {
            let inputs = sizes.get(name).map_or(Inputs::Unknown, |sizes| Inputs::Sizes(sizes));
            pending.encode(name, inputs)?.map_or(Ok(()), |encoded| output.add(&encoded))?;
        }
        output.finish(plan)
    }
}

impl Data {
    fn new(
        export: &Export,
        text: &TextAssets,
        options: &Options,
        lossless: bool,
        notes: &mut Vec<String>,
    ) -> Result<Self> {
        if let Some(bits) = options.size.map(|size| 8.0 * size as f64 / weights(&export.tensors) as f64) {
            let starved = format!("that size leaves {bits:.1} bits a weight; under 4, a model loses much");
            notes.extend((bits < 4.0).then_some(starved));
        }
        let model = &export.model;
        Ok(match &options.calibration {
            Some(_) if lossless => {
                notes.push("the codec leaves calibration nothing to gain, so it is left out".into());
                Self::None
            }
            Some(Calibration::Text(content)) => {
                let (tokenizer, most) = (Tokenizer::new(text)?, options.tokens(&model.plan));
                let sample = Sample::of_text(content, &tokenizer, &model.plan, window(model.context), most)?;
                let found = sample.tokens.len();
                notes.extend(
                    (2 * found < most)
                        .then(|| format!("the text fills only {found} of {most} tokens; more calibrate better")),
                );
                Self::Text(sample)
            }
            None if options.size.is_none() => Self::None,
            asked => {
                notes.extend(asked.is_none().then(|| "a size needs a text, so the model writes its own".into()));
                let tokenizer = text.vocabulary.is_some().then(|| Tokenizer::new(text)).transpose()?;
                Self::Own { bos: tokenizer.and_then(|tokenizer| tokenizer.bos()) }
            }
        })
    }
}

fn window(context: usize) -> usize {
    context.clamp(4, WINDOW)
}

fn weights(tensors: &[(Tensor, Role)]) -> u64 {
    tensors.iter().map(|(tensor, _)| tensor.shape().iter().product::<usize>() as u64).sum()
}

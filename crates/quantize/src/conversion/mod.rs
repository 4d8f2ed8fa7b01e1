//! A conversion from its start to its end.

mod identity;

use crate::{
    Calibration, Error, Hardware, Options, OutputFormat, Report, Result, WINDOW_TOKENS, Watch,
    budget::Budget,
    calibration::{BlockRunner, Dataset, Generation, Imatrix, Position, Prepass, Wanted, encode_in_running_order},
    codec_choice::{self, CodecChoice},
    encode::{self, Encoded, InputInfo},
    gguf::{self, GgufFile, Mix},
    output::{Output, Writer},
    pending::{Pending, PendingMatrix},
    quality::TestText,
    saved_work::{Item, SavedWork},
    weight_count,
};
use identity::identity_of;
use lowbeam_codec::{Codec, Tensor, printable};
use lowbeam_format::{Checkpoint, CmfHeader, CmfWriter, GgufEntry, GgufMetadata, GgufWriter, TextAssets};
use lowbeam_models::{Export, Model, Role, vision::Tower};
use lowbeam_plan::Backend;
use lowbeam_text::Tokenizer;
use serde_json::json;
use std::{path::Path, sync::Arc};

/// A window has room for BOS, a first token and some more, whatever context the model claims.
const MIN_WINDOW_TOKENS: usize = 4;

/// A conversion that has been checked, and has not begun.
pub struct Conversion {
    /// Its matrices are views of the tensors of the same names.
    model: Model,
    tensors: Vec<(Tensor, Role)>,
    header: Header,
    text: TextAssets,
    options: Options,
    codecs: CodecChoice,
    /// This is `None` for a conversion without calibration.
    data_source: Option<DataSource>,
    /// The device on which the weights must be within the size.
    device_to_fit: Option<Arc<dyn Backend + Send + Sync>>,
    /// It changes whenever the source does.
    source_identity: String,
    /// This is there for a conversion with calibration, once it has been looked for.
    saved_work: Option<SavedWork>,
    notes: Vec<String>,
}

/// What the new file says about its tensors.
enum Header {
    Cmf { arch: serde_json::Value },
    Gguf { metadata: GgufMetadata, entries: Vec<GgufEntry> },
}

/// Where the calibration tokens come from.
enum DataSource {
    Text(Dataset),
    /// The model will generate them.
    Model(Generation),
}

impl Conversion {
    /// Does all the checks that take no time, and writes nothing.
    pub fn new(checkpoint: &Checkpoint, options: Options) -> Result<Self> {
        Self::with_tower(checkpoint, None, options)
    }

    /// The same for a CMF file that also holds the model's vision tower, if there is one.
    pub fn with_tower(checkpoint: &Checkpoint, tower: Option<&Tower>, options: Options) -> Result<Self> {
        options.check()?;
        let (model, tensors, header, text, codecs) = if let OutputFormat::Gguf { name } = &options.format {
            let GgufFile { model, metadata, entries, tensors, codecs } = gguf::plan(checkpoint, name, &options)?;
            (model, tensors, Header::Gguf { metadata, entries }, checkpoint.text.clone(), codecs)
        } else {
            let mut export = lowbeam_models::export(checkpoint)?;
            if let Some(tower) = tower {
                export.add_tower(tower);
            }
            let Export { arch, tensors, model } = export;
            let text = lowbeam_text::portable(&checkpoint.text)?;
            let codecs = codec_choice::choose(&tensors, &options)?;
            (model, tensors, Header::Cmf { arch }, text, codecs)
        };
        let mut conversion = Self {
            model,
            tensors,
            header,
            text,
            options,
            codecs,
            data_source: None,
            device_to_fit: None,
            source_identity: identity_of(checkpoint),
            saved_work: None,
            notes: Vec::new(),
        };

        conversion.note_what_is_left_out(checkpoint);
        conversion.notes.append(&mut conversion.codecs.notes);
        conversion.note_if_size_is_small();
        conversion.data_source = conversion.choose_data_source()?;
        conversion.note_if_already_quantised(checkpoint);
        Ok(conversion)
    }

    /// What the user should know before the work starts.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Whether the model embeds or reranks.
    pub fn is_encoder(&self) -> bool {
        self.model.encoder.is_some()
    }

    /// Makes the size in the options hold for the weights on a device too.
    pub fn fit_to(&mut self, device: Arc<dyn Backend + Send + Sync>) {
        self.device_to_fit = Some(device);
    }

    /// Writes the file, which gets its name only when it is whole and rebuilds the same model, and then scores it.
    pub fn run(mut self, path: &Path, hardware: Hardware, watch: Watch) -> Result<Report> {
        let data_source = self.data_source.take();
        let test_text = self.test_text(data_source.as_ref());
        let mut work = self.saved_work.take();
        let calibration = data_source.map(|source| (source, work.as_mut().expect("saved work has been looked for")));
        let mut written = self.write(path, calibration, hardware, watch);
        if let Some(work) = &mut work {
            match &mut written {
                Ok(report) => {
                    if work.was_damaged {
                        report.notes.push("some of the saved work was damaged, and was done again".into());
                    }
                    work.remove();
                }
                // Another try would fail in the same way.
                Err(Error::NotFinite | Error::Ruined) if work.is_ours() => work.remove(),
                Err(_) => {}
            }
        }
        let mut report = written?;
        if let Some(text) = test_text {
            report.score(path, &self.model.plan, &text, hardware, watch);
        }
        Ok(report)
    }

    fn write(
        &self,
        path: &Path,
        calibration: Option<(DataSource, &mut SavedWork)>,
        hardware: Hardware,
        watch: Watch,
    ) -> Result<Report> {
        let plan = &self.model.plan;
        let mut output = Output::new(self.create_file(path)?, self.weight_count(), watch);
        let mut pending = self.write_exact_tensors(&mut output)?;
        let mut imatrix = Imatrix::default();
        if let Some((data_source, work)) = calibration {
            work.set_partial_file(output.temporary_path())?;
            self.calibrate(data_source, hardware, work, &mut pending, &mut output)?;
        } else if !self.codecs.is_lossless && self.model.encoder.is_none() {
            imatrix = Imatrix::estimate(plan, hardware, self.window(), &mut output)?;
        }

        // After calibration, only the matrices that no token reached are left.
        for (tensor, _) in &self.tensors {
            let inputs = imatrix.get(tensor.name()).map_or(InputInfo::Unknown, InputInfo::Importance);
            if let Some(encoded) = pending.encode(tensor.name(), inputs)? {
                output.add(&encoded)?;
            }
        }
        output.finish(plan)
    }

    /// Encodes and writes the matrices that the text reaches. Each stage takes its result from the saved work, if it is
    /// there.
    fn calibrate(
        &self,
        data_source: DataSource,
        hardware: Hardware,
        work: &mut SavedWork,
        pending: &mut Pending,
        output: &mut Output,
    ) -> Result<()> {
        let plan = &self.model.plan;
        let budget = self.budget(output.size_so_far());
        // A size that cannot be met is refused here, before any slow work.
        if let Some(budget) = &budget {
            budget.check(pending)?;
        }
        let dataset = match (data_source, work.load(Item::Text)) {
            (DataSource::Text(dataset), _) | (DataSource::Model(_), Some(dataset)) => dataset,
            (DataSource::Model(generation), None) => {
                let dataset = generation.run(plan, hardware, output)?;
                work.save(Item::Text, &dataset)?;
                dataset
            }
        };
        let runner = BlockRunner::new(plan, hardware, dataset.tokens, dataset.window);

        let resumed = Position::load(&runner, work, output)?;
        let saved_sensitivities = work.load(Item::Sensitivities);
        let wanted =
            Wanted { tied_head: resumed.is_none(), sensitivities: budget.is_some() && saved_sensitivities.is_none() };
        let prepass = Prepass::run(&runner, pending, wanted, output)?;
        if let Some(sensitivities) = &prepass.sensitivities {
            work.save(Item::Sensitivities, sensitivities)?;
        }
        if let Some((budget, sensitivities)) = budget.zip(prepass.sensitivities.or(saved_sensitivities)) {
            budget.choose_targets(sensitivities, pending)?;
            if let Some(codec) = gguf::commonest_codec(pending).filter(|_| self.options.is_gguf()) {
                output.set_mix(Mix::named(codec.name())?);
            }
        }
        encode_in_running_order(&runner, resumed, prepass.tied_head, work, pending, output)
    }

    fn create_file(&self, path: &Path) -> Result<Writer> {
        let created = match &self.header {
            Header::Cmf { arch } => {
                let codec = self.options.main_codec();
                let label = if self.options.size.is_some() { "mixed" } else { codec.name() };
                let provenance = json!({"tool": "lowbeam convert", "weight_quant": label});
                let header = CmfHeader { arch, codec, provenance, text: &self.text };
                let names = self.tensors.iter().map(|(tensor, _)| tensor.name());
                CmfWriter::create(path, header, names).map(Writer::Cmf)
            }
            Header::Gguf { metadata, entries } => {
                let file_type = self.options.gguf_mix()?.file_type;
                GgufWriter::create(path, metadata.clone(), file_type, entries).map(Writer::Gguf)
            }
        };
        created.map_err(Error::Output)
    }

    /// Gives `None` if the options have no size.
    fn budget(&self, size_so_far: u64) -> Option<Budget<'_>> {
        let gguf_entries = match &self.header {
            Header::Cmf { .. } => None,
            Header::Gguf { entries, .. } => Some(&entries[..]),
        };
        let device = self.device_to_fit.as_deref().map(|device| device as &dyn Backend);
        let budget = Budget { options: &self.options, plan: &self.model.plan, size_so_far, gguf_entries, device };
        self.options.size.map(|_| budget)
    }

    /// The text on which the new model is compared with its source, unless it cannot predict text.
    fn test_text(&self, data_source: Option<&DataSource>) -> Option<TestText> {
        if let Some(DataSource::Text(dataset)) = data_source
            && let Some(left_over) = TestText::left_over(dataset)
        {
            return Some(left_over);
        }
        if self.model.encoder.is_some() {
            return None;
        }
        TestText::sample(&Tokenizer::new(&self.text).ok()?, &self.model.plan, self.window())
    }

    /// Writes the tensors that keep their values, and returns the others.
    fn write_exact_tensors(&self, output: &mut Output) -> Result<Pending> {
        let mut pending = Pending::default();
        for (tensor, role) in &self.tensors {
            if let Some(&target) = self.codecs.targets.get(tensor.name()) {
                let has_token_rows = *role == Role::Table && tensor.shape()[0] == self.model.plan.output_width();
                let matrix = PendingMatrix { source: tensor.clone(), target, has_token_rows };
                pending.matrices.insert(tensor.name().into(), matrix);
            } else {
                // llama.cpp reads most small tensors in only one type, so a GGUF's stay in theirs.
                let tensor = if self.options.is_gguf() { tensor.clone() } else { encode::exactly(tensor)? };
                output.add(&Encoded { tensor, relative_error: 0.0 })?;
            }
        }
        Ok(pending)
    }

    fn choose_data_source(&mut self) -> Result<Option<DataSource>> {
        let plan = &self.model.plan;
        let window = self.window();
        let max_tokens = self.options.max_calibration_tokens(plan);
        match &self.options.calibration {
            None if self.options.size.is_none() => return Ok(None),
            _ if self.model.encoder.is_some() => {
                return Err(Error::Option(
                    "a model that embeds or reranks cannot be calibrated: convert it to a codec, with no size".into(),
                ));
            }
            Some(_) if self.codecs.is_lossless => {
                self.notes.push("the codec leaves calibration nothing to gain, so it is left out".into());
                return Ok(None);
            }
            _ if self.options.size.is_some() && plan.has_side_inputs() => {
                return Err(Error::Option(
                    "a size is met by following each matrix's error along the residual stream, but this model's \
                     layers also read its embeddings or each other's KV caches: convert it to a codec, with no size"
                        .into(),
                ));
            }
            Some(Calibration::Text(content)) => {
                let dataset = Dataset::from_text(content, &Tokenizer::new(&self.text)?, plan, window, max_tokens)?;
                let found = dataset.tokens.len();
                if 2 * found < max_tokens {
                    self.notes
                        .push(format!("the text fills only {found} of {max_tokens} tokens; more calibrate better"));
                }
                return Ok(Some(DataSource::Text(dataset)));
            }
            Some(Calibration::Own) => {}
            None => self.notes.push("a size needs a text, so the model writes its own".into()),
        }
        let bos = if self.text.vocabulary.is_some() { Tokenizer::new(&self.text)?.bos() } else { None };
        Ok(Some(DataSource::Model(Generation { bos, window, max_tokens })))
    }

    fn note_what_is_left_out(&mut self, checkpoint: &Checkpoint) {
        for part in &self.model.skipped {
            self.notes.push(format!("left out {part}"));
        }
        let skills = checkpoint.skills().join(", ");
        if !skills.is_empty() {
            self.notes.push(format!("left out skills ({}), which fit only the old file", printable(&skills)));
        }
        if self.text.vocabulary.is_none() {
            self.notes.push("the model has no tokenizer, so neither has the file".into());
        }
    }

    fn note_if_size_is_small(&mut self) {
        let Some(size) = self.options.size else { return };
        let bits = 8.0 * size as f64 / self.weight_count() as f64;
        let enough = if self.options.is_gguf() { 4.0 } else { 3.0 };
        if bits < enough {
            self.notes.push(format!("that size leaves {bits:.1} bits a weight; under {enough}, a model loses much"));
        }
    }

    /// Names the source's coarsest codec, unless that is the one asked for and its tensors are only copied.
    fn note_if_already_quantised(&mut self, checkpoint: &Checkpoint) {
        let is_requantised = |codec: Codec| !codec.is_float() && codec != self.options.main_codec();
        let bits_per_weight = |tensor: &&Tensor| 8 * tensor.payload_len() / weight_count(tensor).max(1);
        let requantised = checkpoint.tensors.values().filter(|tensor| is_requantised(tensor.codec()));
        if let Some(codec) = requantised.min_by_key(bits_per_weight).map(Tensor::codec) {
            self.notes.push(format!(
                "the source is already quantised ({codec}): the file keeps that error, and any codec but a float adds \
                 its own; convert the original for a better model"
            ));
        }
    }

    /// The tokens that calibration runs as one sequence.
    fn window(&self) -> usize {
        self.model.context.clamp(MIN_WINDOW_TOKENS, WINDOW_TOKENS)
    }

    /// The weights in all tensors of the new file.
    fn weight_count(&self) -> u64 {
        self.tensors.iter().map(|(tensor, _)| weight_count(tensor) as u64).sum()
    }
}

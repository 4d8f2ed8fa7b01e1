//! Converting a model to a quantised CMF or GGUF file.

use super::convert_devices::{DeviceChoice, open_cpu};
use crate::{
    cancel::Cancel,
    codec::Codec,
    device::{Device, SharedBackend},
    error::{Error, ErrorKind, OrKind, Result},
    files::{Contents, ModelFiles, Progress, ProgressFn, check_apart, check_name},
    loading::WeightRoom,
};
use lowbeam_error::ensure;
use lowbeam_format::CmfWriter;
use lowbeam_plan::Backend;
use lowbeam_quantize::{Calibration, Hardware, OutputFormat, Written};
use serde::Serialize;
use std::{
    fmt,
    ops::ControlFlow,
    path::{Path, PathBuf},
};

/// Chooses how a model is converted to one self-contained file: a GGUF if its name ends in `.gguf`, and
/// otherwise CMF.
///
/// ```no_run
/// # use lowbeam::{Codec, Converter};
/// let converter = Converter::new().codec(Codec::Q4TP).keep("embed_tokens", Codec::Q8_2F);
/// let conversion = converter.prepare("HuggingFaceTB/SmolLM2-135M-Instruct", "smol.cmf")?;
/// for note in conversion.notes() {
///     eprintln!("{note}");
/// }
/// let converted = conversion.run(|stage, done, total| eprintln!("{stage}: {done} of {total}"))?;
/// println!("{:.2} bits a weight", converted.bits_per_weight);
/// # Ok::<(), lowbeam::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Converter {
    options: lowbeam_quantize::Options,
    devices: DeviceChoice,
    mmproj: Option<PathBuf>,
    omits_tower: bool,
    cancel: Cancel,
    progress: Option<ProgressFn>,
}

/// A conversion that has been checked, and has not begun.
#[must_use]
pub struct Conversion {
    inner: lowbeam_quantize::Conversion,
    gpu: Option<SharedBackend>,
    /// The room on the device that the model is to fit.
    room: Option<WeightRoom>,
    notes: Vec<String>,
    source_bytes: u64,
    output: PathBuf,
    cancel: Cancel,
}

/// What a conversion wrote.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Converted {
    /// The size of the file.
    pub bytes: u64,
    /// The size of the source's files of weights.
    pub source_bytes: u64,
    /// How near the new model is to its source. It is `None` if no weight has changed, if the model has no tokenizer,
    /// if it embeds or reranks, or if a note says why it could not be scored.
    pub quality: Option<Quality>,
    /// What the user should know about the result.
    pub notes: Vec<String>,
    /// The bytes of all tensors, scales included, in bits for each weight.
    pub bits_per_weight: f64,
    /// Whether the model embeds or reranks, and does not generate.
    pub is_encoder: bool,
    /// The tensors, in the file's order.
    pub tensors: Vec<ConvertedTensor>,
}

/// How a [`Converted`] model's predictions compare with its source's, on a text that calibration did not see.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Quality {
    /// The mean KL(source ‖ new) in nats.
    pub kl: f64,
    /// The share of positions at which both have the same top token.
    pub top1_agreement: f64,
    /// The number of positions that were scored.
    pub tokens: usize,
    /// Which text that was, in words.
    pub text: &'static str,
    /// What the divergence means for the model's use, in words.
    pub verdict: &'static str,
}

impl Quality {
    fn new(measured: lowbeam_quantize::Quality) -> Self {
        let lowbeam_quantize::Quality { kl, top1_agreement, tokens, is_from_calibration_text } = measured;
        let text = if is_from_calibration_text { "the text, which calibration left out" } else { "a built-in sample" };
        let verdict = match kl {
            ..0.01 => "excellent: it is hard to tell from its source",
            ..0.05 => "good: it loses little",
            ..0.15 => "usable: it makes somewhat more mistakes than its source",
            ..0.5 => "poor: it is clearly worse than its source; calibrate it, or give it more bits",
            _ => "ruined: its answers will be of little use; give it more bits",
        };
        Self { kl, top1_agreement, tokens, text, verdict }
    }
}

/// One tensor of a [`Converted`] model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ConvertedTensor {
    /// Its name in the file. Each matrix of a GGUF's packed experts is listed, with its index in brackets.
    pub name: String,
    /// The codec's name.
    pub codec: String,
    /// How many numbers it holds.
    pub weights: u64,
    /// The bytes that they take.
    pub bytes: u64,
    /// The RMS of its error over that of the original.
    pub error: f64,
}

impl Converter {
    /// The defaults: q4tp, or Q4_K_M for a GGUF, without calibration.
    pub fn new() -> Self {
        Self::default()
    }

    /// The quantisation type of the matrices. Norms, biases, routers and gates keep their values exactly.
    pub fn codec(mut self, codec: Codec) -> Self {
        self.options.codec = Some(codec.0);
        self.options.mix = None;
        self
    }

    /// In place of a codec, for a GGUF: one of llama.cpp's mixes of types, such as `Q4_K_M` or `Q3_K_S`.
    pub fn mix(mut self, name: &str) -> Self {
        self.options.codec = None;
        self.options.mix = Some(name.into());
        self
    }

    /// The mean bits of a weight, scales included, in a codec that has a choice.
    pub fn bits(mut self, bits: f64) -> Self {
        self.options.bits = Some(bits);
        self
    }

    /// The paths of blr, 1 or 2; by default one, if its rank can be high enough for the bits.
    pub fn paths(mut self, paths: usize) -> Self {
        self.options.paths = Some(paths);
        self
    }

    /// Rounds each matrix so that the model's results on this text change least. It takes minutes, not seconds.
    pub fn calibrate(mut self, text: impl Into<String>) -> Self {
        self.options.calibration = Some(Calibration::Text(text.into()));
        self
    }

    /// Calibrates on a text that the model writes itself.
    pub fn calibrate_on_self(mut self) -> Self {
        self.options.calibration = Some(Calibration::Own);
        self
    }

    /// The most tokens to calibrate on: from 512 to 1,048,576. By default, 3 for each column of the widest matrix, and
    /// at least 16,384.
    pub fn calibration_tokens(mut self, tokens: usize) -> Self {
        self.options.calibration_tokens = Some(tokens);
        self
    }

    /// In place of a codec: the most bytes in the file. Each matrix gets bits by its measured effect on the model's
    /// predictions. With no text to calibrate on, the model writes its own.
    pub fn size(mut self, bytes: u64) -> Self {
        self.options.size = Some(bytes);
        self
    }

    /// In place of a size: the most that loads whole on the [`device`](Self::device), beside the KV cache of a context
    /// of so many tokens, which by default are 4,096. With no device, that is the one which loading would take first.
    pub fn fit(mut self, context: Option<usize>) -> Self {
        self.devices.fits = true;
        self.devices.context = context;
        self
    }

    /// Caps what a model that is to [`fit`](Self::fit) takes of its device, with its activations and its KV cache.
    pub fn max_memory(mut self, bytes: usize) -> Self {
        self.devices.max_memory = Some(bytes);
        self
    }

    /// Where calibration runs the model and its largest matmuls, a block at a time; by default, on the CPU. Each kind
    /// of device gives other bytes.
    pub fn device(mut self, device: Device) -> Self {
        self.devices.device = Some(device);
        self
    }

    /// Another codec for the matrices whose names contain `pattern`, in which `*` is any text. The last match counts.
    pub fn keep(mut self, pattern: &str, codec: Codec) -> Self {
        self.options.keep.push((pattern.into(), codec.0));
        self
    }

    /// The mmproj file whose vision tower the new file is to hold. By default it holds the tower that loading finds.
    pub fn mmproj(self, path: impl Into<PathBuf>) -> Self {
        Self { mmproj: Some(path.into()), ..self }
    }

    /// Whether the new file holds the model's vision tower, as it does by default.
    pub fn images(self, wanted: bool) -> Self {
        Self { omits_tower: !wanted, ..self }
    }

    /// Lets another thread end the conversion, which then fails with [`ErrorKind::Cancelled`]. Once the file is whole,
    /// only its scoring is ended.
    pub fn cancel(self, cancel: Cancel) -> Self {
        Self { cancel, ..self }
    }

    /// Is told how any download is going.
    pub fn on_progress(self, progress: impl FnMut(Progress) + Send + 'static) -> Self {
        Self { progress: Some(Box::new(progress)), ..self }
    }

    /// Opens a model as [`ModelFiles::open`] does, and checks the options against it. Nothing is written yet.
    pub fn prepare(mut self, source: impl AsRef<Path>, output: impl AsRef<Path>) -> Result<Conversion> {
        let output = output.as_ref().to_owned();
        let is_gguf = output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
        if is_gguf {
            let name = source.as_ref().file_name().unwrap_or("model".as_ref()).to_string_lossy().into();
            self.options.format = OutputFormat::Gguf { name };
        }
        // Whatever can be refused without the model is refused before any download.
        if self.devices.fits {
            let has_size = self.options.size.is_some() || self.options.codec.is_some() || self.options.mix.is_some();
            let message = "fitting a device chooses the size and the codecs; give neither";
            ensure!(!has_size, Error::invalid_option(message));
            // The size is known only with the model.
            self.options.size = Some(u64::MAX);
        }
        self.options.check().map_err(Error::from_quantize)?;
        check_name(&output, Contents::Model)?;
        ensure!(
            !is_gguf || self.mmproj.is_none(),
            Error::invalid_option(
                "a GGUF holds no vision tower; leave the mmproj file out, and keep it beside the new one"
            )
        );
        CmfWriter::check(&output).or_kind(ErrorKind::Output)?;
        let calibrator = self.devices.open_calibrator()?;
        let loader = self.devices.loader()?;

        let mut files = ModelFiles::open_with_progress(source, self.progress.unwrap_or(Box::new(|_| {})))?;
        if let Some(mmproj) = &self.mmproj {
            files = files.with_mmproj(mmproj)?;
        }
        check_apart(&files.checkpoint, &output)?;
        let modelfile_note = files.modelfile.check_convertible()?;
        let found = if self.omits_tower || is_gguf { None } else { files.find_tower(None).ok() };
        let tower = found.as_ref().map(|found| &found.tower);
        let room = loader.map(|loader| loader.images(tower.is_some()).weight_room(&files)).transpose()?;
        self.options.size = room.as_ref().map(WeightRoom::size).or(self.options.size);
        let mut inner = lowbeam_quantize::Conversion::with_tower(&files.checkpoint, tower, self.options)
            .map_err(Error::from_quantize)?;
        let mut notes = calibrator.notes;
        if let Some(room) = &room {
            inner.fit_to(room.backend.clone());
            notes.extend(room.notes.iter().filter(|_| self.devices.device.is_none()).cloned());
            notes.push(room.in_words());
        }
        inner.find_saved_work(&output, &calibrator.identity).map_err(Error::from_quantize)?;
        let text = &files.checkpoint.text;
        notes.extend([inner.notes(), &text.notes].concat());
        notes.extend(text.template_note.clone());
        notes.extend(modelfile_note);
        notes.extend(found.and_then(|found| found.note));
        let sizes = files.checkpoint.files.iter().filter_map(|file| file.metadata().ok());
        let source_bytes = sizes.map(|metadata| metadata.len()).sum();
        Ok(Conversion { inner, gpu: calibrator.gpu, room, notes, source_bytes, output, cancel: self.cancel })
    }
}

impl Conversion {
    /// What the user should know before the work starts: fallbacks, parts left out, options that ruin the model.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Does the work on rayon's pool. The file gets its name, replacing any other, only when it is whole.
    /// `progress` gets the name of a stage, the work done in it and all its work.
    ///
    /// Calibration keeps its work in a folder beside the file. If it is interrupted, the same conversion resumes there.
    pub fn run(self, mut progress: impl FnMut(&str, u64, u64)) -> Result<Converted> {
        let mut watch = |stage, done, total| {
            progress(stage, done, total);
            if self.cancel.is_cancelled() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let cpu = open_cpu(rayon::current_num_threads())?;
        let hardware = Hardware { cpu: &cpu, gpu: self.gpu.as_deref().map(|gpu| gpu as &dyn Backend) };
        let is_encoder = self.inner.is_encoder();
        let report = self.inner.run(&self.output, hardware, &mut watch).map_err(|error| match (error, &self.room) {
            // No option but the size is refused so late.
            (lowbeam_quantize::Error::Option(_), Some(room)) => Error::invalid_option(format!(
                "{}, which is too little for this model; give a shorter context, or choose a smaller model",
                room.in_words()
            )),
            (error, _) => Error::from_quantize(error),
        })?;

        let mut tensors = Vec::new();
        for Written { name, codec, weights, bytes, error } in report.tensors {
            tensors.push(ConvertedTensor { name, codec: codec.to_string(), weights, bytes, error });
        }
        let tensor_bytes: u64 = tensors.iter().map(|tensor| tensor.bytes).sum();
        let weights: u64 = tensors.iter().map(|tensor| tensor.weights).sum();
        let bits_per_weight = 8.0 * tensor_bytes as f64 / weights as f64;
        let quality = report.quality.map(Quality::new);
        Ok(Converted {
            bytes: report.bytes,
            source_bytes: self.source_bytes,
            quality,
            notes: report.notes,
            is_encoder,
            bits_per_weight,
            tensors,
        })
    }
}

impl fmt::Debug for Converter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Converter").field("codec", &self.options.codec.map(Codec)).finish_non_exhaustive()
    }
}

impl fmt::Debug for Conversion {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Conversion").field("output", &self.output).finish_non_exhaustive()
    }
}

//! The files of `lowbeam distill`: it checks them, hands out the student's tensors, and writes the trained ones. The
//! training itself is the Python package's.

use crate::{
    error::{Error, ErrorKind, OrKind, Result},
    files::{Contents, ModelFiles, Progress, check_apart, check_name},
    text::Tokenizer,
};
use lowbeam_codec::{PlaneValues, Tensor, TrainablePlane};
use lowbeam_error::{ensure, printable};
use lowbeam_format::{CmfHeader, CmfWriter, Format, hash64};
use lowbeam_models::{Export, Role};
use serde_json::json;
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

/// The key in a file's `provenance` that has the [`fingerprint`] of the teacher that it was trained against.
const TEACHER_KEY: &str = "distilled_from";
/// Another converter may have rounded a vector to f16, which changes it by less than this share.
const VECTOR_TOLERANCE: f32 = 1e-3;

/// A quantised CMF model, the *student*, with the original that is to teach it.
pub struct Distillation {
    student: ModelFiles,
    /// The tensors of the new file.
    tensors: BTreeMap<String, Tensor>,
    /// Those of the language model's matrices and norm weights.
    names: Vec<String>,
    teacher_folder: PathBuf,
    teacher_fingerprint: String,
    context: usize,
    output: PathBuf,
}

impl Distillation {
    /// Opens both models as [`ModelFiles::open`] does, and refuses what cannot be trained. Nothing is written yet.
    pub fn open(student: &Path, teacher: &Path, output: &Path, mut progress: impl FnMut(Progress)) -> Result<Self> {
        check_name(output, Contents::DistilledModel)?;
        CmfWriter::check(output).or_kind(ErrorKind::Output)?;
        let student = ModelFiles::open_with_progress(student, &mut progress)?;
        check_apart(&student.checkpoint, output)?;
        check_student(&student)?;
        let teacher = ModelFiles::open_with_progress(teacher, &mut progress)?.checkpoint;
        check_apart(&teacher, output)?;
        ensure!(
            teacher.format == Format::HuggingFace && teacher.tensors.values().all(|tensor| tensor.codec().is_float()),
            refusal("the teacher must be the original, unquantised, as a Hugging Face folder or a hub name")
        );

        let ours = lowbeam_models::export(&student.checkpoint).or_kind(ErrorKind::Model)?;
        let theirs = lowbeam_models::export(&teacher).or_kind(ErrorKind::Model)?;
        let teacher_fingerprint = fingerprint(&theirs)?;
        // Training has changed the norms of a file that records its teacher.
        let recorded = student.checkpoint.config["provenance"][TEACHER_KEY].as_str();
        let difference = match recorded {
            Some(recorded) if recorded != teacher_fingerprint => Some("it was distilled from another".into()),
            _ => first_difference(&ours, &theirs, recorded.is_none())?,
        };
        if let Some(difference) = difference {
            return Err(refusal(format!(
                "the teacher is not this model's source, since {difference}; give the one that it was converted from"
            )));
        }

        let mut tensors = student.checkpoint.tensors.clone();
        tensors.retain(|name, _| !name.starts_with("skill."));
        let is_trained =
            |(tensor, role): &&(Tensor, Role)| *role != Role::Vector || tensor.name().ends_with("norm.weight");
        let names = model_tensors(&ours).filter(is_trained).map(|(tensor, _)| tensor.name().to_owned());
        let names = names.filter(|name| tensors.contains_key(name)).collect();
        let weights = std::path::absolute(&teacher.files[0]).map_err(refusal)?;
        Ok(Self {
            student,
            tensors,
            names,
            teacher_folder: weights.with_file_name(""),
            teacher_fingerprint,
            context: ours.model.context,
            output: output.to_owned(),
        })
    }

    /// What the user should know before the work starts.
    pub fn notes(&self) -> Vec<String> {
        let skills = printable(&self.student.checkpoint.skills().join(", "));
        Vec::from_iter((!skills.is_empty()).then(|| format!("left out skills ({skills}), which fit only the old file")))
    }

    /// The student's first file.
    pub fn student_file(&self) -> &Path {
        &self.student.checkpoint.files[0]
    }

    /// The folder that transformers is to load, which for a hub name is in the cache.
    pub fn teacher_folder(&self) -> &Path {
        &self.teacher_folder
    }

    /// The tokens that the model was trained for.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Builds the student's tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::new(&self.student.checkpoint.text)
    }

    /// The names of the matrices and the norm weights, each with whether it is quantised.
    pub fn tensors(&self) -> Vec<(&str, bool)> {
        self.names.iter().map(|name| (name.as_str(), !self.tensors[name].codec().is_float())).collect()
    }

    /// See [`Tensor::to_trainable`].
    pub fn terms(&self, name: &str) -> Result<Vec<Vec<TrainablePlane>>> {
        self.tensor(name)?.to_trainable().or_kind(ErrorKind::Model)
    }

    /// See [`Tensor::with_trained`].
    pub fn set_planes(&mut self, name: &str, planes: &[PlaneValues]) -> Result<()> {
        let trained = self.tensor(name)?.with_trained(planes).or_kind(ErrorKind::InvalidInput)?;
        self.tensors.insert(name.into(), trained);
        Ok(())
    }

    /// Writes the new file, which gets its name only when it is whole, and returns its size.
    pub fn write(&self) -> Result<u64> {
        let checkpoint = &self.student.checkpoint;
        let mut provenance = checkpoint.config["provenance"].as_object().cloned().unwrap_or_default();
        provenance.insert(TEACHER_KEY.into(), json!(self.teacher_fingerprint));
        // The header's label is the codec of most tensors.
        let mut counts = BTreeMap::new();
        for tensor in self.tensors.values().filter(|tensor| !tensor.codec().is_float()) {
            *counts.entry(tensor.codec()).or_insert(0) += 1;
        }
        let (codec, _) = counts.into_iter().max_by_key(|&(_, count)| count).expect("the student is quantised");
        let header = CmfHeader {
            arch: &checkpoint.config["arch"],
            codec,
            provenance: provenance.into(),
            text: &checkpoint.text,
        };
        let names = self.tensors.keys().map(String::as_str);
        let mut writer = CmfWriter::create(&self.output, header, names).or_kind(ErrorKind::Output)?;
        for tensor in self.tensors.values() {
            writer.add(tensor).or_kind(ErrorKind::Output)?;
        }
        writer.finish_checked(|written| lowbeam_models::build(written).map(drop)).or_kind(ErrorKind::Output)
    }

    fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| refusal(format!("the model has no tensor {name}")))
    }
}

fn refusal(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Model, message)
}

fn check_student(student: &ModelFiles) -> Result<()> {
    let checkpoint = &student.checkpoint;
    let remedy = "make one from the original with `lowbeam convert`";
    ensure!(
        checkpoint.format == Format::Cmf,
        refusal(format!("only CMF files can be distilled, and this is {}; {remedy}", checkpoint.format))
    );
    ensure!(
        checkpoint.tables.is_empty() && checkpoint.config["arch"]["prism_hadamard"].is_null(),
        refusal(format!("a file with a Hadamard basis or tables of integers cannot be distilled; {remedy}"))
    );
    ensure!(
        checkpoint.tensors.values().any(|tensor| !tensor.codec().is_float()),
        refusal(format!("only a quantised model has anything to recover; {remedy}"))
    );
    Ok(())
}

/// The tensors without those of an MTP head, which transformers does not run.
fn model_tensors(export: &Export) -> impl Iterator<Item = &(Tensor, Role)> {
    export.tensors.iter().filter(|(tensor, _)| !tensor.name().starts_with("model.mtp."))
}

/// A hash of the norms and biases. Any fine-tune of all weights changes those.
fn fingerprint(export: &Export) -> Result<String> {
    let mut bytes = Vec::new();
    for (tensor, _) in model_tensors(export).filter(|(_, role)| *role == Role::Vector) {
        bytes.extend(tensor.to_bytes().or_kind(ErrorKind::Model)?);
    }
    Ok(format!("{:016x}", hash64(&bytes)))
}

/// Compares the shapes, and perhaps the norms and biases, which a conversion keeps.
fn first_difference(student: &Export, teacher: &Export, compares_vectors: bool) -> Result<Option<String>> {
    if model_tensors(student).count() != model_tensors(teacher).count() {
        return Ok(Some("it has other tensors".into()));
    }
    for ((ours, role), (theirs, _)) in model_tensors(student).zip(model_tensors(teacher)) {
        if ours.name() != theirs.name() || ours.shape() != theirs.shape() {
            return Ok(Some(format!("it has no {} of the shape {:?}", ours.name(), ours.shape())));
        }
        if compares_vectors && *role == Role::Vector {
            let values = |tensor: &Tensor| tensor.to_f32().or_kind(ErrorKind::Model);
            let is_near = |(a, b): (f32, f32)| (a - b).abs() <= VECTOR_TOLERANCE * b.abs().max(VECTOR_TOLERANCE);
            if !values(ours)?.into_iter().zip(values(theirs)?).all(is_near) {
                return Ok(Some(format!("its {} differs", ours.name())));
            }
        }
    }
    Ok(None)
}

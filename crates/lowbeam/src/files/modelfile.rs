//! Applies what the Modelfile of one of Ollama's models says: its template, system prompt, parameters and adapter.

use crate::{
    error::{Error, ErrorKind, OrKind, Result},
    generation::{AnswerDefaults, GenerateOptions},
    text::Message,
};
use lowbeam_error::printable;
use lowbeam_format::{Checkpoint, SamplingDefaults, TextAssets};
use lowbeam_hub::OllamaModel;
use lowbeam_text::{FamilyTemplate, Opening};
use serde_json::{Map, Value};
use std::path::PathBuf;

// What Ollama samples with where the Modelfile does not say.
const OLLAMA_TEMPERATURE: f32 = 0.8;
const OLLAMA_TOP_K: usize = 40;
const OLLAMA_TOP_P: f32 = 0.9;

/// The settings that a Modelfile has and a model's own files do not. Any other model has the default, which is none.
#[derive(Default)]
pub(crate) struct Modelfile {
    /// `SYSTEM` and `MESSAGE`.
    pub opening: Opening,
    /// The parameters `stop`, `num_predict` and `seed`.
    pub answer: AnswerDefaults,
    /// The parameter `num_ctx`.
    pub context: Option<usize>,
    /// `ADAPTER`: a LoRA adapter in GGUF.
    pub adapter: Option<PathBuf>,
}

impl Modelfile {
    /// Gives the GGUF the Modelfile's sampling settings, a chat template if it has none, and notes on what is not
    /// applied. Returns the rest.
    pub fn apply(model: OllamaModel, checkpoint: &mut Checkpoint) -> Result<Self> {
        let text = &mut checkpoint.text;
        if model.adapters.len() > 1 {
            return Err(invalid("has several adapters, and lowbeam applies one at a time"));
        }
        let mut unapplied = Vec::new();
        if text.chat_template.is_none() {
            use_family_template(&model, &checkpoint.config, text);
        } else if model.go_template.is_some() || model.renderer.is_some() {
            unapplied.push("Ollama's template, as the GGUF has its own".to_owned());
        }
        for message in &model.messages {
            Message::from_json(message.clone()).map_err(invalid_part)?;
        }

        let mut parameters = Parameters(model.parameters);
        text.sampling = parameters.take_sampling(&text.sampling)?;
        let modelfile = Self {
            opening: Opening { system: model.system, messages: model.messages },
            answer: AnswerDefaults {
                stops: parameters.take("stop", "a list of texts", as_stops)?.unwrap_or_default(),
                max_tokens: parameters.take_count("num_predict")?.filter(|&tokens| tokens > 0),
                seed: parameters.take_count("seed")?.map(|seed| seed as u64),
            },
            context: parameters.take_count("num_ctx")?.filter(|&tokens| tokens > 0),
            adapter: model.adapters.into_iter().next(),
        };
        // A setting that is out of range is refused now, and not at each request.
        GenerateOptions::new().check_with(&modelfile.answer, &text.sampling).map_err(invalid_part)?;

        unapplied.extend(parameters.0.keys().map(|name| format!("the parameter {name}")));
        unapplied.extend(model.other_layers.iter().map(|kind| format!("the {kind} layer")));
        if !unapplied.is_empty() {
            text.notes.push(format!("not applied from the Modelfile: {}", printable(&unapplied.join("; "))));
        }
        Ok(modelfile)
    }

    /// Opens the LoRA adapter, if there is one.
    pub fn open_adapter(&self) -> Result<Option<Checkpoint>> {
        self.adapter.as_deref().map(Checkpoint::open).transpose().or_kind(ErrorKind::Model)
    }

    /// Refuses to convert a model that is more than its GGUF's weights, and otherwise returns a note on any settings
    /// that a CMF file has no place for.
    pub fn check_convertible(&self) -> Result<Option<String>> {
        if let Some(adapter) = &self.adapter {
            let adapter = adapter.display();
            return Err(invalid(format!("has an adapter; convert its base, and run that with --skill {adapter}")));
        }
        let settings = [
            ("system prompt", self.opening.system.is_some()),
            ("messages", !self.opening.messages.is_empty()),
            ("stop", !self.answer.stops.is_empty()),
            ("num_predict", self.answer.max_tokens.is_some()),
            ("seed", self.answer.seed.is_some()),
            ("num_ctx", self.context.is_some()),
        ];
        let lost: Vec<&str> = settings.iter().filter(|(_, is_set)| *is_set).map(|&(name, _)| name).collect();
        Ok((!lost.is_empty()).then(|| format!("the new file will not hold the Modelfile's {}", lost.join(", "))))
    }
}

/// As in Ollama, a renderer comes before a Go template. A base model has neither, or one that is just the prompt.
fn use_family_template(model: &OllamaModel, metadata: &Value, text: &mut TextAssets) {
    let template = match (&model.renderer, model.go_template.as_deref().map(str::trim)) {
        (Some(renderer), _) => FamilyTemplate::of_ollama_renderer(renderer, metadata),
        (None, None | Some("" | "{{ .Prompt }}")) => return,
        (None, Some(go_template)) => FamilyTemplate::of_go_template(go_template),
    };
    text.chat_template = template.map(|template| template.source.into());
    text.template_note = Some(match template {
        Some(FamilyTemplate { family, .. }) => {
            format!("the GGUF has no chat template, so lowbeam's own for {family} takes the place of Ollama's")
        }
        None => "the GGUF has no chat template, and Ollama's is of no family that lowbeam knows; give one in Jinja \
                 with --chat-template"
            .into(),
    });
}

/// The `PARAMETER`s that have not been taken yet.
struct Parameters(Map<String, Value>);

impl Parameters {
    /// Each setting is the Modelfile's, or else the GGUF's, or else Ollama's default.
    fn take_sampling(&mut self, of_gguf: &SamplingDefaults) -> Result<SamplingDefaults> {
        let top_k = self.take("top_k", "a number", |value| Some(value.as_f64()? as usize))?;
        let mut number = |name| self.take(name, "a number", |value| Some(value.as_f64()? as f32));
        Ok(SamplingDefaults {
            temperature: number("temperature")?.or(of_gguf.temperature).or(Some(OLLAMA_TEMPERATURE)),
            top_k: top_k.or(of_gguf.top_k).or(Some(OLLAMA_TOP_K)),
            top_p: number("top_p")?.or(of_gguf.top_p).or(Some(OLLAMA_TOP_P)),
            min_p: number("min_p")?.or(of_gguf.min_p),
            repetition_penalty: number("repeat_penalty")?.or(of_gguf.repetition_penalty),
            presence_penalty: number("presence_penalty")?.or(of_gguf.presence_penalty),
            frequency_penalty: number("frequency_penalty")?.or(of_gguf.frequency_penalty),
            suppress_tokens: of_gguf.suppress_tokens.clone(),
        })
    }

    /// A whole number. A negative one means that there is none.
    fn take_count(&mut self, name: &str) -> Result<Option<usize>> {
        let as_whole = |value: &Value| value.as_f64().filter(|number| number.fract() == 0.0);
        Ok(self.take(name, "a whole number", as_whole)?.filter(|&count| count >= 0.0).map(|count| count as usize))
    }

    /// `convert` gives nothing for a value that is not what `expected` says in words.
    fn take<T>(&mut self, name: &str, expected: &str, convert: impl Fn(&Value) -> Option<T>) -> Result<Option<T>> {
        let Some(value) = self.0.shift_remove(name).filter(|value| !value.is_null()) else { return Ok(None) };
        match convert(&value) {
            Some(converted) => Ok(Some(converted)),
            None => Err(invalid(format!("sets {name} to {}, which must be {expected}", printable(&value.to_string())))),
        }
    }
}

fn as_stops(value: &Value) -> Option<Vec<String>> {
    let mut stops: Vec<String> = serde_json::from_value(value.clone()).ok()?;
    stops.retain(|stop| !stop.is_empty());
    Some(stops)
}

/// `problem` is the rest of a sentence about the Modelfile.
fn invalid(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Model, format!("the Ollama model's Modelfile {problem}"))
}

fn invalid_part(error: Error) -> Error {
    invalid(format!("cannot be applied: {error}"))
}

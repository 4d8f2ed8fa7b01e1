//! The options that several subcommands share. Their doc comments are the text of `--help`.

mod api_keys;
mod load;
mod placement;
mod sampling;
mod size;
mod think;

pub use api_keys::{KEY_VARIABLE, api_keys};
pub use load::LoadArgs;
pub use placement::DeviceArgs;
pub use sampling::{AnswerSettings, ConstraintArgs, SamplingArgs};
pub use size::{parse_size, parse_tokens};
pub use think::Think;

pub const MODEL_HELP: &str = "A .cmf or .gguf file, a Hugging Face folder, a hub name (owner/name, owner/name:Q4_K_M) \
    or address, or a model that Ollama has (ollama:NAME:TAG)";

pub const SKILL_HELP: &str = "A LoRA adapter (a PEFT folder, a hub name or a GGUF), or a fine-tune's changed tensors \
                              (a CMF skill, standalone or in the model's file)";

/// Passes optional flags on to a builder.
pub trait SetIfGiven: Sized {
    /// Calls the builder's `method` with the flag's value, if the flag was given.
    fn set_if_given<T>(self, value: Option<T>, method: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => method(self, value),
            None => self,
        }
    }
}

impl<Builder> SetIfGiven for Builder {}

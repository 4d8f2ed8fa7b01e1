//! What a user can change to get past an error.

use std::fmt;

/// A remedy, apart from how it is spelled. The code that meets a failure knows which setting would help, but only the
/// edge of the program knows what that setting is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// Words that name no setting, such as "update the driver".
    Advice(&'static str),
    UseCpu,
    UseGpu,
    /// Split the model between the GPU and the CPU.
    AddCpu,
    UseAsPrefillDevice,
    ChangeLayerSplit,
    SmallerModel,
    SmallerPrefillBatch,
    SmallerContext,
    FewerSequences,
    RaiseMemoryCap,
    AllowNondeterminism,
    /// The file is a LoRA adapter or a skill, and was given as a model.
    LoadAsSkill,
}

/// The wording for a caller that has no names of its own for the settings.
impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Advice(words) => words,
            Self::UseCpu => "run on the CPU",
            Self::UseGpu => "run on a GPU",
            Self::AddCpu => "add the CPU to the devices",
            Self::UseAsPrefillDevice => "use it as the prefill device",
            Self::ChangeLayerSplit => "change the layers of each device",
            Self::SmallerModel => "choose a smaller model or quantisation type",
            Self::SmallerPrefillBatch => "lower the prefill batch size",
            Self::SmallerContext => "lower the context length",
            Self::FewerSequences => "lower the number of parallel sequences",
            Self::RaiseMemoryCap => "raise the cap on memory",
            Self::AllowNondeterminism => "do without determinism",
            Self::LoadAsSkill => "load it as a skill of its base model",
        })
    }
}

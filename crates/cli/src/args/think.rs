//! Whether, and for how long, a model reasons before it answers.

use lowbeam::Conversation;

/// The value of `--think` and of the chat's `/think`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Think {
    #[value(alias = "true")]
    On,
    #[value(alias = "false", alias = "none")]
    Off,
    Low,
    Medium,
    High,
}

impl Think {
    pub fn name(self) -> &'static str {
        match self {
            Self::On => "on",
            Self::Off => "off",
            Self::Low => "low",
            Self::Medium => "medium",
            Self::High => "high",
        }
    }

    /// Sets the variables that chat templates read for this.
    pub fn apply(self, conversation: Conversation) -> Conversation {
        let conversation = conversation.variable("enable_thinking", (self != Self::Off).into());
        match self {
            Self::On | Self::Off => conversation,
            Self::Low | Self::Medium | Self::High => conversation.variable("reasoning_effort", self.name().into()),
        }
    }

    /// A setting for which a template that heeds this one gives another prompt.
    pub fn opposite(self) -> Self {
        match self {
            Self::On => Self::Off,
            Self::Off => Self::On,
            Self::Low | Self::Medium => Self::High,
            Self::High => Self::Low,
        }
    }
}

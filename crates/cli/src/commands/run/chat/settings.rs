//! The chat's settings, and the commands that change them: `/set`, `/system` and `/think`.

use super::{
    Chat,
    input::{split_word, unquoted},
};
use crate::{
    args::{SamplingArgs, SetIfGiven, Think, parse_tokens},
    commands::run::responder::{AnswerOptions, PromptStyle},
    spellings::own_name,
    suggest::nearest,
    terminal::output::tell,
};
use anyhow::{Error, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use lowbeam::{Cancel, Constraint, GenerateOptions};

/// The value that takes a setting back.
const DEFAULT: &str = "default";

/// What shapes the answers. It begins as the options of `run` say.
pub struct Settings {
    pub sampling: SamplingArgs,
    pub constraint: Option<Constraint>,
    pub think: Option<Think>,
    pub show_stats: bool,
}

impl Settings {
    pub fn answer_options(&self, cancel: &Cancel) -> Result<AnswerOptions> {
        let generate = self.sampling.settings()?.options;
        let generate = generate.set_if_given(self.constraint.clone(), GenerateOptions::constraint).cancel(cancel);
        Ok(AnswerOptions { generate, think: self.think, show_stats: self.show_stats })
    }
}

impl Chat {
    /// Takes `NAME VALUE`, also with llama.cpp's names and in Ollama's forms. Alone, it lists the settings.
    pub(super) fn set(&mut self, argument: &str) -> Result<()> {
        let (typed_name, value) = split_word(argument);
        let (typed_name, value) =
            typed_name.split_once('=').filter(|_| value.is_empty()).unwrap_or((typed_name, value));
        let option = format!("--{}", typed_name.trim_start_matches('-').to_lowercase().replace('_', "-"));
        let name = own_name(&option).trim_start_matches('-');
        match name {
            "" => {
                for (name, value) in self.setting_values() {
                    tell(format!("{name:20}{value}"));
                }
                return Ok(());
            }
            "parameter" => return self.set(value),
            "system" => return self.set_system(value),
            "think" => return self.set_think(value),
            "nothink" => return self.set_think("off"),
            "nohistory" => return self.set("history off"),
            "quiet" => return self.set("stats off"),
            "history" => self.editor.keeps_history = parse_switch(value)?,
            "stats" => self.settings.show_stats = parse_switch(value)?,
            _ if value.is_empty() => {}
            "context" if value == DEFAULT => return self.set_context(None),
            "context" => return self.set_context(Some(parse_tokens(value).map_err(Error::msg)?)),
            _ => {
                self.value_of(name)?;
                let value = (value != DEFAULT).then(|| unquoted(value));
                self.settings.sampling = self.settings.sampling.with(name, value)?;
            }
        }
        tell(format!("{name}: {}", self.value_of(name)?));
        Ok(())
    }

    /// Each setting's name, and its value in words.
    fn setting_values(&self) -> Vec<(String, String)> {
        let on_or_off = |is_on| if is_on { "on" } else { "off" };
        let mut values = Vec::new();
        for (name, value) in self.settings.sampling.values() {
            values.push((name, value.unwrap_or_else(|| DEFAULT.into())));
        }
        let context = self.responder.as_ref().map(|responder| responder.model().context().to_string());
        let others = [
            ("context", context.as_deref().unwrap_or(DEFAULT)),
            ("think", self.settings.think.map_or(DEFAULT, Think::name)),
            ("stats", on_or_off(self.settings.show_stats)),
            ("history", on_or_off(self.editor.keeps_history)),
            ("system", self.transcript.system.as_deref().unwrap_or(DEFAULT)),
        ];
        values.extend(others.map(|(name, value)| (name.to_owned(), value.to_owned())));
        values
    }

    /// Fails if there is no such setting.
    fn value_of(&self, name: &str) -> Result<String> {
        let values = self.setting_values();
        if let Some((_, value)) = values.iter().find(|(known, _)| known == name) {
            return Ok(value.clone());
        }
        match nearest(name, values.iter().map(|(known, _)| known.as_str())) {
            Some(known) => bail!("there is no setting {name}; did you mean {known}?"),
            None => bail!("there is no setting {name}; /set lists them"),
        }
    }

    /// Without an argument, it shows the system prompt.
    pub(super) fn set_system(&mut self, argument: &str) -> Result<()> {
        match argument {
            "" => {}
            "off" | DEFAULT => self.transcript.system = None,
            text => {
                ensure!(self.responder()?.style() == PromptStyle::Chat, "raw prompts have no system prompt");
                self.transcript.system = Some(unquoted(text).to_owned());
            }
        }
        tell(format!("system: {}", self.transcript.system.as_deref().unwrap_or("the model's own, if it has one")));
        Ok(())
    }

    /// Without an argument, it turns reasoning on.
    pub(super) fn set_think(&mut self, argument: &str) -> Result<()> {
        self.settings.think = match argument {
            "" => Some(Think::On),
            DEFAULT => None,
            mode => {
                let parsed = Think::from_str(mode, true);
                Some(parsed.map_err(|_| anyhow!("/think takes on, off, low, medium, high or {DEFAULT}"))?)
            }
        };
        if let (Some(think), Some(responder)) = (self.settings.think, &self.responder) {
            responder.note_if_unheeded(think);
        }
        tell(format!("think: {}", self.value_of("think")?));
        Ok(())
    }
}

/// As in Ollama, a switch with no value is turned on.
fn parse_switch(value: &str) -> Result<bool> {
    match value {
        "" | "on" | "true" => Ok(true),
        "off" | "false" => Ok(false),
        _ => bail!("{value} is neither on nor off"),
    }
}

//! The chat's commands that change the model: `/load`, `/skill`, and a new context length.

use super::{Chat, input::typed_path, tell_error};
use crate::{
    commands::run::responder::{ModelChoice, Responder},
    model::{check_runnable, open_files},
    suggest::with_similar_models,
    terminal::output::tell,
};
use anyhow::{Context, Result};
use std::path::PathBuf;

impl Chat {
    /// Goes on with another model, under the same options but for the skill and the vision tower.
    pub(super) fn load_model(&mut self, source: PathBuf) -> Result<()> {
        // Most failures show in the headers, while the present model is still loaded.
        let typed = [source.to_string_lossy().into_owned()];
        check_runnable(&open_files(&source).map_err(|error| with_similar_models(error, &typed))?)?;
        let mut choice = ModelChoice { source, skill: None, ..self.choice.clone() };
        choice.load.mmproj = None;
        self.switch_to(choice)
    }

    /// Loads the model again with this context length, or with its default one.
    pub(super) fn set_context(&mut self, tokens: Option<usize>) -> Result<()> {
        let mut choice = self.choice.clone();
        choice.load.context = tokens;
        self.switch_to(choice)
    }

    /// The present model goes first, since the new one may need its memory. If the new one fails, it comes back.
    fn switch_to(&mut self, choice: ModelChoice) -> Result<()> {
        self.responder = None;
        match Responder::load(&choice) {
            Ok(responder) => {
                self.choice = choice;
                self.transcript.restore_left_out();
                if let Some(think) = self.settings.think {
                    responder.note_if_unheeded(think);
                }
                self.responder = Some(responder);
            }
            Err(error) => {
                tell_error(&error);
                let restored = Responder::load(&self.choice);
                self.responder = Some(restored.context("the conversation is kept, but its model did not load again")?);
            }
        }
        let context = self.responder()?.model().context();
        tell(format!("the chat goes on with {}, in a context of {context} tokens", self.choice.source.display()));
        Ok(())
    }

    pub(super) fn switch_skill(&mut self, argument: &str) -> Result<()> {
        let skills = self.responder()?.model().skills();
        if argument.is_empty() {
            let names = if skills.is_empty() { "none".to_owned() } else { skills.join(", ") };
            tell(format!("/skill takes a name, a path or off; the model's own skills: {names}"));
            return Ok(());
        }
        let skill = (argument != "off").then(|| typed_path(argument));
        if let Some(responder) = &mut self.responder {
            responder.switch_skill(skill.as_deref())?;
        }
        self.choice.skill = skill;
        tell(format!("skill: {argument}"));
        Ok(())
    }
}

//! The chat's commands for files: `/read`, `/image`, `/save`, and `/load` of a saved conversation.

use super::{Chat, input::typed_path, transcript::Transcript};
use crate::{
    commands::run::responder::PromptStyle,
    terminal::{input::read_file, output::tell},
};
use anyhow::{Context, Result, ensure};
use lowbeam::Image;
use std::path::{Path, PathBuf};

/// A text file that goes with the next message.
pub struct Attachment {
    /// Its name without its folders, which the model need not learn.
    name: String,
    text: String,
}

impl Attachment {
    pub fn as_paragraph(&self, style: PromptStyle) -> String {
        match style {
            PromptStyle::Chat => format!("{}:\n\n{}", self.name, self.text),
            PromptStyle::Raw => self.text.clone(),
        }
    }
}

/// The file of the conversation that `path` names: it ends in `.json`, which need not be typed.
fn conversation_file(path: &Path) -> PathBuf {
    if is_json(path) { path.to_owned() } else { path.with_added_extension("json") }
}

fn is_json(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"))
}

fn is_image(path: &Path) -> bool {
    let ending = path.extension().unwrap_or_default();
    ["png", "jpg", "jpeg", "webp"].iter().any(|known| ending.eq_ignore_ascii_case(known))
}

impl Chat {
    /// Drops the text files and the images that were to go with the next message.
    pub(super) fn drop_files(&mut self) {
        self.attachments.clear();
        self.images.clear();
    }

    pub(super) fn read_image(&mut self, argument: &str) -> Result<()> {
        if argument == "off" {
            self.images.clear();
            tell("no image goes with the next message");
            return Ok(());
        }
        ensure!(!argument.is_empty(), "/image takes a PNG, JPEG or WebP file, or off");
        self.responder()?.check_takes_images()?;
        let path = typed_path(argument);
        let image = Image::open(&path)?;
        tell(format!("{} goes with the next message: {} × {} pixels", path.display(), image.width(), image.height()));
        self.images.push(image);
        Ok(())
    }

    pub(super) fn read(&mut self, argument: &str) -> Result<()> {
        if argument == "off" {
            self.drop_files();
            tell("no file goes with the next message");
            return Ok(());
        }
        ensure!(!["", "-"].contains(&argument), "/read takes a text file, or off");
        let path = typed_path(argument);
        if is_image(&path) {
            return self.read_image(argument);
        }
        let text = read_file(&path)?.trim_matches('\n').to_owned();
        ensure!(!text.is_empty(), "{} is empty", path.display());
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();

        let model = self.responder()?.model();
        let tokens = model.tokenizer()?.encode_plain(&text)?.len();
        let context = model.context();
        ensure!(tokens < context, "{name} has {tokens} tokens, but the context holds {context}; read a part of it");
        tell(format!("{name} goes with the next message: {tokens} tokens"));
        self.attachments.push(Attachment { name, text });
        Ok(())
    }

    /// Without an argument, it saves to the same file as before. It asks before it replaces any other.
    pub(super) fn save(&mut self, argument: &str) -> Result<()> {
        let path = match argument {
            "" => self.saved_as.clone().context("/save takes the name of a file")?,
            _ => conversation_file(&typed_path(argument)),
        };
        let is_another_file = path.is_file() && self.saved_as.as_ref() != Some(&path);
        if is_another_file && !self.editor.confirm(&format!("{} exists. Replace it?", path.display()))? {
            tell("nothing was saved");
            return Ok(());
        }
        self.transcript.save(&path)?;
        tell(format!("saved {} messages to {}", self.transcript.message_count(), path.display()));
        self.saved_as = Some(path);
        Ok(())
    }

    /// Loads a saved conversation in place of this one, or else a model.
    pub(super) fn load(&mut self, argument: &str) -> Result<()> {
        ensure!(!argument.is_empty(), "/load takes a model, or the file of a saved conversation");
        let path = typed_path(argument);
        let file = conversation_file(&path);
        let is_conversation = is_json(&path) || (file.exists() && !path.exists());
        if !is_conversation {
            return self.load_model(path);
        }
        let transcript = Transcript::load(&file)?;
        tell(format!("loaded {} messages from {}", transcript.message_count(), file.display()));
        self.begin_conversation(transcript, Some(file));
        Ok(())
    }
}

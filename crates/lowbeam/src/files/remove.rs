//! Removes downloads. Nothing but the Hugging Face cache is ever changed.

use super::download::{from_hub, hub};
use crate::error::{Error, ErrorKind, Result};
use lowbeam_hub::{HubName, OllamaName, OllamaStore, Removal};
use std::path::Path;

/// Removes the one model that a hub name or address means. Files that another model shares stay.
pub fn remove_download(name: &str) -> Result<Removal> {
    hub()?.remove(&parse_name(name)?).map_err(from_hub)
}

/// Removes all that the cache holds of `owner/name`: every tag and revision, and unfinished downloads.
pub fn remove_repository(name: &str) -> Result<Removal> {
    hub()?.remove_repository(&parse_name(name)?).map_err(from_hub)
}

/// Refuses what other commands would take for a path or for one of Ollama's models.
fn parse_name(text: &str) -> Result<HubName> {
    let text = text.trim();
    let hub_name = HubName::parse(text);
    if Path::new(text).symlink_metadata().is_ok() {
        let mut message = format!("{text} is a path, and lowbeam removes only downloads; delete it yourself");
        if let Some(name) = hub_name {
            message += &format!(", or for the download of that name write hf.co/{name}");
        }
        return Err(Error::invalid_option(message));
    }
    if let Some(name) = hub_name {
        return Ok(name);
    }
    let is_in_ollama = || OllamaName::parse(text).is_some_and(|name| OllamaStore::from_env().has(&name));
    if text.starts_with(OllamaName::PREFIX) || is_in_ollama() {
        let name = text.trim_start_matches(OllamaName::PREFIX);
        return Err(Error::invalid_option(format!("lowbeam only reads Ollama's store; use `ollama rm {name}`")));
    }
    Err(Error::new(ErrorKind::NotFound, format!("{text} is not the name of a download, as `lowbeam list` shows them")))
}

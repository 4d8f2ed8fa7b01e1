//! Parses the names of models, and checks the names that become paths in the cache.

use std::fmt;

use crate::address;

pub(crate) const DEFAULT_REVISION: &str = "main";
/// The hub's own limit on an owner or a name.
const MAX_NAME_BYTES: usize = 96;
const MAX_PATH_BYTES: usize = 1024;
const MODEL_FILE_ENDINGS: [&str; 3] = [".gguf", ".cmf", ".safetensors"];

/// `owner/name`, then optionally `:tag` and `@revision` in either order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubName {
    /// The `owner/name` part.
    pub(crate) repo: String,
    /// Selects one of the repository's GGUF or CMF models, usually by its quantisation type.
    pub(crate) tag: Option<String>,
    /// A branch, a git tag or a commit.
    pub(crate) revision: Option<String>,
}

impl HubName {
    /// Takes a name, or the address of a model's page, folder or file on the hub. Returns `None` for anything else,
    /// which includes `folder/model.gguf`: that is a path, even if it is mistyped.
    pub fn parse(text: &str) -> Option<Self> {
        if !Self::is_address(text) {
            return Self::parse_name(text);
        }
        Self::parse_name(&address::to_name(text).filter(|name| !Self::is_address(name))?)
    }

    /// Whether the text begins with one of the hub's hosts, such as `hf.co/` or `https://huggingface.co/`.
    pub fn is_address(text: &str) -> bool {
        address::is_address(text)
    }

    fn parse_name(text: &str) -> Option<Self> {
        if text.matches(':').count() > 1 || text.matches('@').count() > 1 {
            return None;
        }
        let repo = up_to_separator(text);
        let tag = text.split_once(':').map(|(_, rest)| up_to_separator(rest));
        let revision = text.split_once('@').map(|(_, rest)| up_to_separator(rest));
        let (owner, name) = repo.split_once('/')?;
        let is_file = tag.is_none() && MODEL_FILE_ENDINGS.iter().any(|ending| name.ends_with(ending));
        let is_valid = !is_file
            && is_valid_identifier(owner)
            && is_valid_identifier(name)
            && tag.is_none_or(is_plain_path)
            && revision.is_none_or(is_plain_path);
        is_valid.then(|| Self { repo: repo.into(), tag: tag.map(Into::into), revision: revision.map(Into::into) })
    }

    pub(crate) fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or(DEFAULT_REVISION)
    }
}

impl fmt::Display for HubName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.repo)?;
        if let Some(tag) = &self.tag {
            write!(f, ":{tag}")?;
        }
        if let Some(revision) = &self.revision {
            write!(f, "@{revision}")?;
        }
        Ok(())
    }
}

fn up_to_separator(text: &str) -> &str {
    text.split([':', '@']).next().unwrap_or(text)
}

/// Whether the hub allows this as an owner, or as a repository's name.
fn is_valid_identifier(text: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !text.starts_with(['-', '.'])
        && !text.ends_with(['-', '.'])
        && !text.contains("--")
        && !text.contains("..")
}

/// Whether `path`, joined to a folder, stays inside it on every system. Windows drops trailing dots and spaces.
pub(crate) fn is_plain_path(path: &str) -> bool {
    path.len() <= MAX_PATH_BYTES
        && !path.contains(|c: char| c.is_control() || c == '\\' || c == ':')
        && path.split('/').all(|part| !part.is_empty() && !part.ends_with(['.', ' ']))
}

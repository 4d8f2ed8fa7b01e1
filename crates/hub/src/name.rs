//! The names of models, and the names that may become paths.

use std::fmt;

/// The hub's own limit on an owner or a name.
const MAX_NAME_BYTES: usize = 96;
const MAX_PATH_BYTES: usize = 1024;

/// `owner/name`, then optionally `:tag` and `@revision` in either order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubName {
    pub(crate) repo: String,
    pub(crate) tag: Option<String>,
    pub(crate) revision: Option<String>,
}

impl HubName {
    /// `None` for anything else, which includes `folder/model.gguf`: that is a path, even if it is mistyped.
    pub fn parse(text: &str) -> Option<Self> {
        let field = |sign: char, other: char| Some(text.split_once(sign)?.1.split(other).next()?.to_owned());
        let repo = text.split([':', '@']).next()?;
        let (tag, revision) = (field(':', '@'), field('@', ':'));
        let (owner, name) = repo.split_once('/')?;
        let is_file = tag.is_none() && [".gguf", ".cmf", ".safetensors"].iter().any(|end| name.ends_with(end));
        let valid = is_word(owner)
            && is_word(name)
            && !is_file
            && [':', '@'].iter().all(|&sign| text.matches(sign).count() <= 1)
            && tag.iter().chain(&revision).all(|part| is_plain_path(part));
        valid.then(|| Self { repo: repo.to_owned(), tag, revision })
    }

    pub(crate) fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }
}

impl fmt::Display for HubName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.repo)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.revision.iter().try_for_each(|revision| write!(f, "@{revision}"))
    }
}

fn is_word(word: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&word.len())
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !word.starts_with(['-', '.'])
        && !word.ends_with(['-', '.'])
        && !word.contains("--")
        && !word.contains("..")
}

/// Whether `path`, joined to a folder, stays inside it on every system. Windows drops trailing dots and spaces.
pub(crate) fn is_plain_path(path: &str) -> bool {
    path.len() <= MAX_PATH_BYTES
        && !path.contains(|c: char| c.is_control() || c == '\\' || c == ':')
        && path.split('/').all(|part| !part.is_empty() && !part.ends_with(['.', ' ']))
}

/// Whether `text` is a hash of that many lower-case hexadecimal digits.
pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub(crate) fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

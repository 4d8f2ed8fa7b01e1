//! The names of Ollama's models: `[[HOST/]NAMESPACE/]MODEL[:TAG]`, which we write after `ollama:`.

use std::fmt;

const DEFAULT_HOST: &str = "registry.ollama.ai";
const DEFAULT_NAMESPACE: &str = "library";
const DEFAULT_TAG: &str = "latest";
/// Ollama's limit on a host, which is the longest part.
const MAX_PART_BYTES: usize = 350;

/// A model's name with all its parts filled in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OllamaName {
    host: String,
    namespace: String,
    model: String,
    tag: String,
}

impl OllamaName {
    /// What tells such a name from a path or a hub name.
    pub const PREFIX: &str = "ollama:";

    /// Parses a name as Ollama's own commands take it, which is without [`PREFIX`](Self::PREFIX).
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let text = ["https://", "http://", "//"].iter().find_map(|scheme| text.strip_prefix(scheme)).unwrap_or(text);
        // A colon before a slash is that of a host's port.
        let (path, tag) = text.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((text, DEFAULT_TAG));
        match path.split('/').collect::<Vec<_>>()[..] {
            [model] => Self::new([DEFAULT_HOST, DEFAULT_NAMESPACE, model, tag]),
            [namespace, model] => Self::new([DEFAULT_HOST, namespace, model, tag]),
            [host, namespace, model] => Self::new([host, namespace, model, tag]),
            _ => None,
        }
    }

    /// The name of the manifest at this path below `manifests`. A stray file, such as `.DS_Store`, has none.
    pub(super) fn of_manifest(path: &str) -> Option<Self> {
        Self::new(path.split('/').collect::<Vec<_>>().try_into().ok()?)
    }

    fn new([host, namespace, model, tag]: [&str; 4]) -> Option<Self> {
        let is_valid = is_valid_part(&host.replace(':', "")) && [namespace, model, tag].into_iter().all(is_valid_part);
        is_valid.then(|| Self { host: host.into(), namespace: namespace.into(), model: model.into(), tag: tag.into() })
    }

    /// As in Ollama, case does not matter.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.is_same_model(other) && self.tag.eq_ignore_ascii_case(&other.tag)
    }

    /// Whether the two differ at most in their tags.
    pub(super) fn is_same_model(&self, other: &Self) -> bool {
        canonical_host(&self.host) == canonical_host(&other.host)
            && self.namespace.eq_ignore_ascii_case(&other.namespace)
            && self.model.eq_ignore_ascii_case(&other.model)
    }

    /// The name as `ollama list` shows it.
    pub fn as_ollama_writes_it(&self) -> String {
        let Self { host, namespace, model, tag } = self;
        match (host.as_str(), namespace.as_str()) {
            (DEFAULT_HOST, DEFAULT_NAMESPACE) => format!("{model}:{tag}"),
            (DEFAULT_HOST, _) => format!("{namespace}/{model}:{tag}"),
            _ => format!("{host}/{namespace}/{model}:{tag}"),
        }
    }
}

impl fmt::Display for OllamaName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", Self::PREFIX, self.as_ollama_writes_it())
    }
}

/// The store keeps a model under whichever of a registry's two names it was pulled by.
fn canonical_host(host: &str) -> String {
    match host.to_ascii_lowercase().as_str() {
        "huggingface.co" => "hf.co".into(),
        "ollama.com" => DEFAULT_HOST.into(),
        other => other.into(),
    }
}

fn is_valid_part(part: &str) -> bool {
    (1..=MAX_PART_BYTES).contains(&part.len())
        && !part.starts_with(['-', '.'])
        && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

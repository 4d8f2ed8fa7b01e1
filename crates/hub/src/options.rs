//! Where the hub and the cache are.

use std::{fs, io, path::PathBuf, time::Duration};

use crate::{Error, Result};

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_TIMEOUT: Duration = Duration::from_secs(600);

/// How a [`Hub`](crate::Hub) is set up. It has no `Debug`, which would print the token.
#[derive(Clone)]
pub struct Options {
    /// The hub's address, such as `https://huggingface.co`.
    pub endpoint: String,
    /// The folder that holds `models--OWNER--NAME`.
    pub cache: PathBuf,
    /// Sent to the endpoint's own scheme, host and port only.
    pub token: Option<String>,
    pub offline: bool,
    /// The longest silence of the server. A download that keeps moving has no limit.
    pub timeout: Duration,
    /// The pause before the first retry; it doubles with each failure in a row.
    pub retry_pause: Duration,
}

impl Options {
    pub fn new(endpoint: impl Into<String>, cache: impl Into<PathBuf>) -> Self {
        Self {
            endpoint: endpoint.into(),
            cache: cache.into(),
            token: None,
            offline: false,
            timeout: TIMEOUT,
            retry_pause: Duration::from_millis(250),
        }
    }

    /// Reads the `HF_*` variables through `variable`, with `huggingface_hub`'s precedence.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>, home: Option<PathBuf>) -> Result<Self> {
        let text = |name: &str| variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let path = |name: &str| {
            let path = PathBuf::from(text(name)?);
            Some(match (path.strip_prefix("~"), &home) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => path,
            })
        };
        let hf_home = path("HF_HOME")
            .or_else(|| Some(path("XDG_CACHE_HOME")?.join("huggingface")))
            .or_else(|| Some(home.as_ref()?.join(".cache").join("huggingface")));
        let cache = path("HF_HUB_CACHE")
            .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(hf_home.as_ref()?.join("hub")))
            .ok_or_else(|| Error("there is no home folder to keep models in; set HF_HOME".into()))?;

        let mut options = Self::new(text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()), cache);
        let is_true = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        options.offline = text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE")).is_some_and(is_true);
        options.token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
        let saved = path("HF_TOKEN_PATH").or_else(|| Some(hf_home?.join("token")));
        let unwanted = text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_true);
        if let (None, Some(file), false) = (&options.token, saved, unwanted) {
            match fs::read_to_string(&file) {
                Ok(saved) => {
                    let token = saved.trim_start_matches('\u{feff}').trim();
                    options.token = (!token.is_empty()).then(|| token.to_owned());
                }
                Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {}
                Err(error) => return Err(Error(format!("{}: {error}; repair it or set HF_TOKEN", file.display()))),
            }
        }
        for name in ["HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"] {
            if let Some(value) = text(name) {
                let seconds =
                    value.parse().map_err(|_| Error(format!("{name} is {value:?}; set it to whole seconds")))?;
                options.timeout = Duration::from_secs(seconds).clamp(options.timeout, MAX_TIMEOUT);
            }
        }
        Ok(options)
    }
}

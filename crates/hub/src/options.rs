//! Where the hub and the cache are, and how the environment variables of `huggingface_hub` say so.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{Error, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_RETRY_PAUSE: Duration = Duration::from_millis(250);
/// The hub's store refuses to send more than 50 GB in one response.
const DEFAULT_MAX_RANGE_BYTES: u64 = 4 << 30;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// How a [`Hub`](crate::Hub) is set up. It has no `Debug`, which would print the token.
#[derive(Clone)]
pub struct Options {
    /// The hub's address, such as `https://huggingface.co`.
    pub endpoint: String,
    /// The folder that holds `models--OWNER--NAME`.
    pub cache: PathBuf,
    /// The access token. It is sent to the endpoint's own scheme, host and port only.
    pub token: Option<String>,
    /// Whether only the cache may be used.
    pub offline: bool,
    /// The longest silence of the server. A download that keeps moving has no limit.
    pub timeout: Duration,
    /// The pause before the first retry; it doubles with each failure in a row.
    pub retry_pause: Duration,
    /// The most that one request asks for. A larger file is fetched in ranges.
    pub max_range_bytes: u64,
}

impl Options {
    pub fn new(endpoint: impl Into<String>, cache: impl Into<PathBuf>) -> Self {
        Self {
            endpoint: endpoint.into(),
            cache: cache.into(),
            token: None,
            offline: false,
            timeout: DEFAULT_TIMEOUT,
            retry_pause: DEFAULT_RETRY_PAUSE,
            max_range_bytes: DEFAULT_MAX_RANGE_BYTES,
        }
    }

    /// Reads the `HF_*` variables through `variable`, with `huggingface_hub`'s precedence. `home` is the user's folder.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>, home: Option<PathBuf>) -> Result<Self> {
        let environment = Environment { variable: &variable, home };
        let endpoint = environment.text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        let cache = environment.cache_folder()?;
        let offline = environment.flag("HF_HUB_OFFLINE").or_else(|| environment.flag("TRANSFORMERS_OFFLINE"));
        Ok(Self {
            offline: offline.unwrap_or(false),
            token: environment.token()?,
            timeout: environment.timeout()?,
            ..Self::new(endpoint, cache)
        })
    }
}

/// Makes a leading `~` stand for the home folder.
pub(crate) fn expand_home(path: PathBuf, home: Option<&Path>) -> PathBuf {
    match (path.strip_prefix("~"), home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

/// The environment variables. One that is empty counts as unset.
struct Environment<'a> {
    variable: &'a dyn Fn(&str) -> Option<String>,
    home: Option<PathBuf>,
}

impl Environment<'_> {
    fn text(&self, name: &str) -> Option<String> {
        (self.variable)(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn flag(&self, name: &str) -> Option<bool> {
        let value = self.text(name)?.to_lowercase();
        Some(["1", "on", "yes", "true"].contains(&value.as_str()))
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        Some(expand_home(self.text(name)?.into(), self.home.as_deref()))
    }

    fn hf_home(&self) -> Option<PathBuf> {
        self.path("HF_HOME")
            .or_else(|| Some(self.path("XDG_CACHE_HOME")?.join("huggingface")))
            .or_else(|| Some(self.home.as_ref()?.join(".cache").join("huggingface")))
    }

    fn cache_folder(&self) -> Result<PathBuf> {
        self.path("HF_HUB_CACHE")
            .or_else(|| self.path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(self.hf_home()?.join("hub")))
            .ok_or_else(|| Error::new("there is no home folder to keep models in; set HF_HOME".into()))
    }

    /// The token from a variable, or else the one that `huggingface_hub` saved at login.
    fn token(&self) -> Result<Option<String>> {
        if let Some(token) = self.text("HF_TOKEN").or_else(|| self.text("HUGGING_FACE_HUB_TOKEN")) {
            return Ok(Some(token));
        }
        if self.flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") == Some(true) {
            return Ok(None);
        }
        let Some(file) = self.path("HF_TOKEN_PATH").or_else(|| Some(self.hf_home()?.join("token"))) else {
            return Ok(None);
        };
        match fs::read_to_string(&file) {
            Ok(saved) => {
                let token = saved.trim_start_matches(BYTE_ORDER_MARK).trim();
                Ok((!token.is_empty()).then(|| token.to_owned()))
            }
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
            Err(error) => Err(Error::new(format!("{}: {error}; repair it or set HF_TOKEN", file.display()))),
        }
    }

    /// The variables can only lengthen the default timeout, and the longer of them counts.
    fn timeout(&self) -> Result<Duration> {
        let mut timeout = DEFAULT_TIMEOUT;
        for name in ["HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"] {
            let Some(value) = self.text(name) else { continue };
            let seconds =
                value.parse().map_err(|_| Error::new(format!("{name} is {value:?}; set it to whole seconds")))?;
            timeout = Duration::from_secs(seconds).clamp(timeout, MAX_TIMEOUT);
        }
        Ok(timeout)
    }
}

//! Reads the manifest of one of Ollama's models, and the small layers that it lists.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{Error, Result, hash::is_sha256};

/// What the media type of each of Ollama's layers begins with.
const MEDIA_TYPE_PREFIX: &str = "application/vnd.ollama.image.";
/// The largest manifest, and the largest layer of text.
const MAX_TEXT_BYTES: u64 = 4 << 20;
/// The most layers of a model in GGUF. One that Ollama keeps tensor by tensor has more, and is refused for that.
const MAX_LAYERS: usize = 64;
const REPAIR: &str = "have Ollama pull or create the model again";

/// A model in Ollama's store: its weights, and what its Modelfile says.
#[derive(Debug, Default)]
pub struct OllamaModel {
    /// The GGUF file.
    pub weights: PathBuf,
    /// The vision tower, if that is a GGUF file of its own.
    pub projector: Option<PathBuf>,
    /// `ADAPTER`: LoRA adapters in GGUF.
    pub adapters: Vec<PathBuf>,
    /// `TEMPLATE`: a chat template in Go's template language.
    pub go_template: Option<String>,
    /// `RENDERER`: the name of Ollama's own code that writes the prompt in place of a template.
    pub renderer: Option<String>,
    /// `SYSTEM`: the system prompt of a conversation that has none.
    pub system: Option<String>,
    /// `MESSAGE`: the turns that come before each conversation.
    pub messages: Vec<Value>,
    /// `PARAMETER`: settings by Ollama's names.
    pub parameters: Map<String, Value>,
    /// The kinds of its other layers, such as `draft`. Licences are left out.
    pub other_layers: Vec<String>,
}

#[derive(Deserialize)]
struct Manifest {
    config: Option<Layer>,
    /// This is null for a model that runs in Ollama's cloud.
    layers: Option<Vec<Layer>>,
}

#[derive(Deserialize)]
struct Layer {
    #[serde(rename = "mediaType")]
    media_type: String,
    digest: String,
}

/// The part of a manifest's `config` layer that matters here.
#[derive(Default, Deserialize)]
struct Config {
    renderer: Option<String>,
    remote_host: Option<String>,
}

impl OllamaModel {
    /// `store` is the folder that holds `blobs`.
    pub fn read(store: &Path, manifest_path: &Path) -> Result<Self> {
        let manifest: Manifest = read_json(manifest_path)?;
        let config: Config = match manifest.config.filter(|config| !config.digest.is_empty()) {
            Some(config) => read_json(&config.blob(store)?)?,
            None => Config::default(),
        };
        let layers = manifest.layers.unwrap_or_default();
        check_has_one_gguf(&layers, &config)?;

        let mut model = Self { renderer: config.renderer.filter(|name| !name.is_empty()), ..Self::default() };
        for layer in &layers {
            match layer.kind() {
                "model" => model.weights = layer.blob(store)?,
                "projector" => model.projector = Some(layer.blob(store)?),
                "adapter" => model.adapters.push(layer.blob(store)?),
                "template" | "prompt" => model.go_template = Some(read_text(&layer.blob(store)?)?),
                "system" => model.system = Some(read_text(&layer.blob(store)?)?).filter(|text| !text.is_empty()),
                "messages" => model.messages = read_json(&layer.blob(store)?)?,
                "params" => model.parameters = read_json(&layer.blob(store)?)?,
                "license" => {}
                other => model.other_layers.push(other.into()),
            }
        }
        Ok(model)
    }
}

impl Layer {
    fn kind(&self) -> &str {
        self.media_type.strip_prefix(MEDIA_TYPE_PREFIX).unwrap_or(&self.media_type)
    }

    /// The file of its bytes, which must be there.
    fn blob(&self, store: &Path) -> Result<PathBuf> {
        let digest = self.digest.replacen(':', "-", 1);
        if !digest.strip_prefix("sha256-").is_some_and(is_sha256) {
            return Err(Error::new(format!("its manifest has a digest that is no SHA-256; {REPAIR}")));
        }
        let path = store.join("blobs").join(digest);
        match path.metadata() {
            Ok(_) => Ok(path),
            Err(error) => Err(Error::new(format!("{}: {error}; {REPAIR}", path.display()))),
        }
    }
}

fn check_has_one_gguf(layers: &[Layer], config: &Config) -> Result<()> {
    let count_of = |kind| layers.iter().filter(|layer| layer.kind() == kind).count();
    let problem = match count_of("model") {
        0 if config.remote_host.is_some() => {
            "it runs in Ollama's cloud and has no weights here; choose a local tag".into()
        }
        0 if count_of("tensor") > 0 => "Ollama keeps it tensor by tensor, for MLX; choose a tag that is a GGUF".into(),
        _ if layers.len() > MAX_LAYERS => format!("its manifest has over {MAX_LAYERS} layers; {REPAIR}"),
        1 => return Ok(()),
        count => format!("its manifest lists {count} files of weights, not one; {REPAIR}"),
    };
    Err(Error::new(problem))
}

fn read_text(path: &Path) -> Result<String> {
    let failure = |cause: &dyn std::fmt::Display| Error::new(format!("{}: {cause}; {REPAIR}", path.display()));
    let metadata = path.metadata().map_err(|error| failure(&error))?;
    // Opening a pipe could block.
    if !metadata.is_file() || metadata.len() > MAX_TEXT_BYTES {
        return Err(failure(&format!("this is not a file of at most {} MiB", MAX_TEXT_BYTES >> 20)));
    }
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(MAX_TEXT_BYTES).read_to_string(&mut text));
    read.map_err(|error| failure(&error))?;
    // An editor may have added a byte order mark.
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|error| {
        // The parser's message may quote a string of any length.
        Error::new(format!("{} is damaged: {:.200}; {REPAIR}", path.display(), error.to_string()))
    })
}

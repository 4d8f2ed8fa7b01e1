//! A kernel's code in one language, with the hashes of what it computes and of the code itself.

use crate::{Digest, Language, Platform, Result, translate::Shader};

/// A kernel's code. Its entry point is `main_kernel`.
#[derive(Clone, Debug)]
pub struct Emitted {
    name: String,
    /// The hash of what the kernel computes.
    meaning: Digest,
    /// Text, or the bytes of SPIR-V, with no header.
    code: Vec<u8>,
    language: Language,
}

impl Emitted {
    pub(crate) fn new(name: &str, meaning: Digest, code: Vec<u8>, language: Language) -> Self {
        Self { name: name.to_owned(), meaning, code, language }
    }

    /// Emits one of the runtime's kernels. `source` is CUDA if that is the platform's language, and otherwise WGSL.
    #[doc(hidden)]
    pub fn from_source(name: &str, meaning: Digest, source: &str, platform: &Platform) -> Result<Self> {
        let code = match platform.language {
            Language::Cuda => source.into(),
            language => Shader::new(name, source, platform)?.translate(language)?,
        };
        Ok(Self::new(name, meaning, code, platform.language))
    }

    /// The hash of what the kernel computes, in hex: the same for all its schedules and languages.
    pub fn meaning_hash(&self) -> String {
        self.meaning.to_string()
    }

    /// The hash of the code, in hex.
    pub fn source_hash(&self) -> String {
        Digest::of(&[&self.code]).to_string()
    }

    /// Three lines of comment: the name and the two hashes.
    pub fn header(&self) -> String {
        let name = self.name.escape_debug();
        format!("// kernel:  {name}\n// meaning: {}\n// source:  {}\n", self.meaning_hash(), self.source_hash())
    }

    /// The header and the code. SPIR-V has no text.
    pub fn text(&self) -> Option<String> {
        (self.language != Language::SpirV).then(|| self.header() + &String::from_utf8_lossy(&self.code))
    }

    /// What to write to a file: the [text](Self::text), or SPIR-V's words in little-endian order.
    pub fn bytes(&self) -> Vec<u8> {
        self.text().map_or_else(|| self.code.clone(), String::into_bytes)
    }
}

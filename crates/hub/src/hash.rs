//! The hashes that name commits and blobs. A large file's blob is named by its SHA-256, and a small file's by the SHA-1
//! that git gives it. All are in lower-case hexadecimal, and so are safe as file names.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use sha2::digest::DynDigest;

use crate::{Error, Result, disk::disk_error};

const SHA1_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;
const READ_BYTES: usize = 256 << 10;

pub(crate) fn is_commit(text: &str) -> bool {
    is_hex(text, SHA1_DIGITS)
}

pub(crate) fn is_blob_hash(text: &str) -> bool {
    is_hex(text, SHA1_DIGITS) || is_sha256(text)
}

pub(crate) fn is_sha256(text: &str) -> bool {
    is_hex(text, SHA256_DIGITS)
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Checks a file's bytes, as they come, against the hash that it should have.
pub(crate) struct Verifier<'a> {
    expected_hash: &'a str,
    hasher: Box<dyn DynDigest>,
}

impl<'a> Verifier<'a> {
    /// The length of `expected_hash` tells the algorithm. `file_bytes` is the size of the whole file.
    pub fn new(expected_hash: &'a str, file_bytes: u64) -> Self {
        if expected_hash.len() == SHA1_DIGITS {
            let mut hasher: Box<dyn DynDigest> = Box::new(sha1::Sha1::default());
            // Git hashes this header before the content.
            hasher.update(format!("blob {file_bytes}\0").as_bytes());
            Self { expected_hash, hasher }
        } else {
            Self { expected_hash, hasher: Box::new(sha2::Sha256::default()) }
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
    }

    /// Takes in all that the reader has.
    pub fn update_from(&mut self, mut reader: impl Read) -> io::Result<()> {
        let mut buffer = vec![0; READ_BYTES];
        loop {
            match reader.read(&mut buffer)? {
                0 => return Ok(()),
                count => self.update(&buffer[..count]),
            }
        }
    }

    pub fn matches(self) -> bool {
        let hash: String = self.hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        hash == self.expected_hash
    }
}

/// If `file` is a blob of the cache or of Ollama's store, or a link to one, checks it against the hash that names it.
/// Returns `None` if it is neither, so that there is nothing to check it against.
pub fn verify_cached(file: &Path) -> Result<Option<()>> {
    // Only one link is followed, because the blob may itself be a link into a store that names files differently.
    let blob = match fs::read_link(file) {
        Ok(target) => file.with_file_name(target),
        Err(_) => file.to_owned(),
    };
    let Some(name) = blob.file_name().and_then(|name| name.to_str()) else { return Ok(None) };
    let hash = name.strip_prefix("sha256-").unwrap_or(name);
    let Some(folder) = blob.parent().and_then(|folder| folder.canonicalize().ok()) else { return Ok(None) };
    if !is_blob_hash(hash) || !folder.ends_with("blobs") {
        return Ok(None);
    }
    if has_hash(&blob, hash).map_err(disk_error(file))? {
        return Ok(Some(()));
    }
    let remedy = format!("delete {} and pull the model again", folder.join(name).display());
    Err(Error::new(format!("{} does not match its hash; {remedy}", file.display())))
}

pub(crate) fn has_hash(path: &Path, hash: &str) -> io::Result<bool> {
    let file = File::open(path)?;
    let file_bytes = file.metadata()?.len();
    let mut verifier = Verifier::new(hash, file_bytes);
    verifier.update_from(file.take(file_bytes))?;
    Ok(verifier.matches())
}

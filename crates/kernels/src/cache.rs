//! Hashes, and a disk cache of compiled kernels that is safe to delete at any time.

use std::{
    env, fmt, fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use sha2::{Digest as _, Sha256};

/// A SHA-256 hash. It displays in hex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest([u8; 32]);

impl Digest {
    /// Each part is hashed with its length, so that moving bytes from one part to the next changes the hash.
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut hasher = Sha256::new();
        for part in parts {
            hasher.update((part.len() as u64).to_le_bytes());
            hasher.update(part);
        }
        Self(hasher.finalize().into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for byte in self.0 {
            write!(f, "{byte:02x}")?;
        }
        Ok(())
    }
}

/// A folder with a file for each key. A file holds a checksum, and then the content.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// `lowbeam/kernels` in the user's cache folder, if there is one.
    pub fn of_user() -> Option<Self> {
        let variable = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let base = variable("XDG_CACHE_HOME")
            .or_else(|| variable("LOCALAPPDATA"))
            .or_else(|| Some(variable("HOME")?.join(".cache")))?;
        Some(Self::new(base.join("lowbeam").join("kernels")))
    }

    /// A cache in a folder of this name, next to this one's.
    pub fn beside(&self, name: &str) -> Self {
        Self::new(self.folder.with_file_name(name))
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Succeeds if there is no such entry.
    pub fn remove(&self, key: Digest) -> io::Result<()> {
        match fs::remove_file(self.path(key)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// A damaged entry counts as absent.
    pub fn get(&self, key: Digest) -> Option<Vec<u8>> {
        let file = fs::read(self.path(key)).ok()?;
        let (stored_checksum, content) = file.split_first_chunk()?;
        (checksum(key, content).0 == *stored_checksum).then(|| content.to_vec())
    }

    /// Writes a temporary file and renames it, so that a reader never sees half an entry.
    pub fn put(&self, key: Digest, content: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&checksum(key, content).0)?;
        file.write_all(content)?;
        file.persist(self.path(key))?;
        Ok(())
    }

    fn path(&self, key: Digest) -> PathBuf {
        self.folder.join(key.to_string())
    }
}

/// It covers the key too, so that a file under the wrong name counts as damaged.
fn checksum(key: Digest, content: &[u8]) -> Digest {
    Digest::of(&[&key.0, content])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn returns_what_was_put_unless_it_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path().join("new"));
        let key = Digest::of(&[b"a", b"bc"]);
        cache.put(key, b"machine code").unwrap();
        assert_eq!(cache.get(key).unwrap(), b"machine code");
        assert_eq!(cache.get(Digest::of(&[b"ab", b"c"])), None);

        let path = folder.path().join("new").join(key.to_string());
        let whole = fs::read(&path).unwrap();
        for damaged in [&whole[..0], &whole[..whole.len() - 1], &[&whole[..40], b"x", &whole[41..]].concat()] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(cache.get(key), None);
        }
    }

    /// Windows may refuse to replace a file that another thread is replacing.
    #[cfg(unix)]
    #[test]
    fn writers_at_once_leave_a_whole_entry_at_every_moment() {
        let folder = tempfile::tempdir().unwrap();
        let cache = &Cache::new(folder.path().join("new"));
        let key = Digest::of(&[b"a"]);
        let write = move |byte: u8| {
            for _ in 0..50 {
                cache.put(key, &[byte; 10_000]).unwrap();
                assert_eq!(cache.get(key).unwrap().len(), 10_000);
            }
        };
        std::thread::scope(|scope| {
            for byte in 0..3 {
                scope.spawn(move || write(byte));
            }
        });
        assert_eq!(fs::read_dir(cache.folder()).unwrap().count(), 1);
    }
}

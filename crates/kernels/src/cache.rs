//! Hashes, and a disk cache of compiled kernels that is safe to delete at any time.

use sha2::{Digest as _, Sha256};
use std::io::Write;
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut hasher = Sha256::new();
        for part in parts {
            hasher.update((part.len() as u64).to_le_bytes());
            hasher.update(part);
        }
        Self(hasher.finalize().into())
    }
}

impl std::fmt::Display for Digest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// A file for each key: a hash of the key and the content, then the content.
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
        let set = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let base =
            set("XDG_CACHE_HOME").or_else(|| set("LOCALAPPDATA")).or_else(|| Some(set("HOME")?.join(".cache")))?;
        Some(Self::new(base.join("lowbeam").join("kernels")))
    }

    /// A cache in a folder of this name, next to this one's.
    pub fn beside(&self, name: &str) -> Self {
        Self::new(self.folder.with_file_name(name))
    }

    pub fn folder(&self) -> &std::path::Path {
        &self.folder
    }

    pub fn remove(&self, key: Digest) -> std::io::Result<()> {
        match std::fs::remove_file(self.folder.join(key.to_string())) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// A damaged entry counts as absent.
    pub fn get(&self, key: Digest) -> Option<Vec<u8>> {
        let file = std::fs::read(self.folder.join(key.to_string())).ok()?;
        let (check, content) = file.split_first_chunk()?;
        (Digest::of(&[&key.0, content]).0 == *check).then(|| content.to_vec())
    }

    pub fn put(&self, key: Digest, content: &[u8]) -> std::io::Result<()> {
        std::fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&Digest::of(&[&key.0, content]).0)?;
        file.write_all(content)?;
        file.persist(self.folder.join(key.to_string()))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn returns_what_was_put_unless_it_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, key) = (Cache::new(folder.path().join("new")), Digest::of(&[b"a", b"bc"]));
        cache.put(key, b"machine code").unwrap();
        assert_eq!(cache.get(key).unwrap(), b"machine code");
        assert_eq!(cache.get(Digest::of(&[b"ab", b"c"])), None);

        let path = folder.path().join("new").join(key.to_string());
        let whole = std::fs::read(&path).unwrap();
        for damaged in [&whole[..0], &whole[..whole.len() - 1], &[&whole[..40], b"x", &whole[41..]].concat()] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(cache.get(key), None);
        }
    }

    /// Windows may refuse to replace a file that another thread is replacing.
    #[cfg(unix)]
    #[test]
    fn writers_at_once_leave_a_whole_entry_at_every_moment() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, key) = (&Cache::new(folder.path().join("new")), Digest::of(&[b"a"]));
        let write = move |byte: u8| {
            for _ in 0..50 {
                cache.put(key, &[byte; 10_000]).unwrap();
                assert_eq!(cache.get(key).unwrap().len(), 10_000);
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|byte| drop(scope.spawn(move || write(byte)))));
        assert_eq!(std::fs::read_dir(cache.folder()).unwrap().count(), 1);
    }
}

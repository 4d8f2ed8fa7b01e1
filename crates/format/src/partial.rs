//! Files that get their name only when they are whole.

use std::{
    fs::{self, File},
    io::{self, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};
use tempfile::NamedTempFile;

/// The temporary names of this process's partial files. They are created and renamed under this lock.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A file under a temporary name beside its own. It is removed unless [`finish`](Self::finish) succeeds.
pub struct PartialFile {
    file: NamedTempFile,
    path: PathBuf,
    _listing: Listing,
}

/// An entry of [`UNFINISHED`].
struct Listing(PathBuf);

impl Drop for Listing {
    fn drop(&mut self) {
        unfinished().retain(|path| *path != self.0);
    }
}

impl PartialFile {
    /// If a file has that name already, the new one gets its owner and its mode.
    pub fn create(path: &Path) -> io::Result<Self> {
        let old = path.metadata().ok();
        let names_a_file = path.file_name().is_some() && !path.to_string_lossy().ends_with(std::path::is_separator);
        if !names_a_file || old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(io::Error::other("this is not a regular file; give the name of the file to write"));
        }
        if !folder_of(path).is_dir() {
            return Err(io::Error::other("its folder does not exist; create it first"));
        }
        check_outside_hub_cache(path)?;

        let mut unfinished = unfinished();
        let mut builder = tempfile::Builder::new();
        let file =
            builder.prefix("lowbeam-").suffix(".partial").make_in(folder_of(path), |path| File::create_new(path))?;
        if let Some(old) = old {
            // Only root may give a file away, but its owner may still choose among their own groups.
            #[cfg(unix)]
            {
                use std::os::unix::fs::{MetadataExt, fchown};
                let _ =
                    fchown(&file, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(&file, None, Some(old.gid())));
            }
            file.as_file().set_permissions(old.permissions())?;
        }
        unfinished.push(file.path().into());
        Ok(Self { _listing: Listing(file.path().into()), file, path: path.into() })
    }

    /// Where the file lies until it is finished.
    pub(crate) fn temporary_path(&self) -> &Path {
        self.file.path()
    }

    /// Gives the file its name, in place of any other that has it.
    pub fn finish(self) -> io::Result<()> {
        self.file.as_file().sync_all()?;
        let _unfinished = unfinished();
        self.file.persist(&self.path)?;
        Ok(())
    }

    /// Removes every partial file, for a process that is about to die. No thread can start or finish one afterwards.
    pub fn abandon_all() {
        let unfinished = unfinished();
        unfinished.iter().for_each(|path| drop(fs::remove_file(path)));
        std::mem::forget(unfinished);
    }
}

impl Write for PartialFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Seek for PartialFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Refuses a file of a Hugging Face cache, or a link to one. The cache names its files by their hashes, and other
/// programs share it.
pub(crate) fn check_outside_hub_cache(path: &Path) -> io::Result<()> {
    let is_store = |folder: &Path| {
        let repository = folder.parent().and_then(Path::file_name).unwrap_or_default();
        (folder.ends_with("blobs") || folder.ends_with("snapshots"))
            && repository.to_string_lossy().starts_with("models--")
    };
    let mut places = [path, folder_of(path)].into_iter().filter_map(|place| place.canonicalize().ok());
    if path.exists() && places.any(|place| place.ancestors().any(is_store)) {
        return Err(io::Error::other("it is in the Hugging Face cache, which must not change; work on a copy"));
    }
    Ok(())
}

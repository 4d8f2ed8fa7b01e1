//! Files that get their name only when they are whole.

use crate::Fault;
use std::{
    fs::{self, File, Metadata},
    io::{self, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};
use tempfile::NamedTempFile;

/// A partial file's name is random between these.
const PREFIX: &str = "lowbeam-";
const SUFFIX: &str = ".partial";

/// The temporary paths of this process's partial files, so that a signal's handler can remove them. The files are
/// created and renamed under this lock.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn lock_unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A file under a temporary name, in the folder of its final one. It is removed unless [`finish`](Self::finish)
/// succeeds.
pub struct PartialFile {
    file: NamedTempFile,
    final_path: PathBuf,
    /// This comes after `file`, so that the file is gone before it is taken off the list.
    _entry: UnfinishedEntry,
}

/// Takes a path out of [`UNFINISHED`] when it is dropped.
struct UnfinishedEntry(PathBuf);

impl Drop for UnfinishedEntry {
    fn drop(&mut self) {
        lock_unfinished().retain(|path| *path != self.0);
    }
}

impl PartialFile {
    /// If a file has that name already, the new one gets its owner and its mode.
    pub fn create(path: &Path) -> io::Result<Self> {
        let old_file = path.metadata().ok();
        let names_a_file = path.file_name().is_some() && !path.to_string_lossy().ends_with(std::path::is_separator);
        if !names_a_file || old_file.as_ref().is_some_and(|old_file| !old_file.is_file()) {
            return Err(io::Error::other("this is not a regular file; give the name of the file to write"));
        }
        if !folder_of(path).is_dir() {
            return Err(io::Error::other("its folder does not exist; create it first"));
        }
        check_outside_hub_cache(path)?;

        let mut unfinished = lock_unfinished();
        let file = tempfile::Builder::new()
            .prefix(PREFIX)
            .suffix(SUFFIX)
            .make_in(folder_of(path), |temporary_path| File::create_new(temporary_path))?;
        if let Some(old_file) = old_file {
            copy_owner_and_mode(&old_file, file.as_file())?;
        }
        unfinished.push(file.path().into());
        Ok(Self { _entry: UnfinishedEntry(file.path().into()), file, final_path: path.into() })
    }

    /// Whether a name, with no folder, is one that a partial file gets.
    pub fn is_temporary_name(name: &str) -> bool {
        name.starts_with(PREFIX) && name.ends_with(SUFFIX) && !name.contains(std::path::is_separator)
    }

    /// Where the file lies until it is finished.
    pub(crate) fn temporary_path(&self) -> &Path {
        self.file.path()
    }

    /// Gives the file its name, in place of any other that has it.
    pub fn finish(self) -> io::Result<()> {
        self.file.as_file().sync_all()?;
        let _lock = lock_unfinished();
        self.file.persist(&self.final_path)?;
        Ok(())
    }

    /// Removes every partial file, for a process that is about to die. No thread can start or finish one afterwards.
    pub fn abandon_all() {
        let unfinished = lock_unfinished();
        for path in unfinished.iter() {
            let _ = fs::remove_file(path);
        }
        // The lock is never released.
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
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

/// The owner is copied only as far as the user is allowed to.
fn copy_owner_and_mode(old: &Metadata, new: &File) -> io::Result<()> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        // Only root may give a file away, but its owner may still choose among their own groups.
        if fchown(new, Some(old.uid()), Some(old.gid())).is_err() {
            let _ = fchown(new, None, Some(old.gid()));
        }
    }
    new.set_permissions(old.permissions())
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Refuses a file of a Hugging Face cache, or a link to one. The cache names its files by their hashes, and other
/// programs share it.
pub(crate) fn check_outside_hub_cache(path: &Path) -> io::Result<()> {
    // The file's folder is looked at too, since a link in the cache may lead out of it.
    if path.exists() && (leads_into_hub_cache(path) || leads_into_hub_cache(folder_of(path))) {
        return Err(io::Error::other("it is in the Hugging Face cache, which must not change; work on a copy"));
    }
    Ok(())
}

/// Whether a path, with its links resolved, lies in `models--*/blobs` or `models--*/snapshots`.
fn leads_into_hub_cache(path: &Path) -> bool {
    let is_store = |folder: &Path| {
        let repository = folder.parent().and_then(Path::file_name).unwrap_or_default();
        (folder.ends_with("blobs") || folder.ends_with("snapshots"))
            && repository.to_string_lossy().starts_with("models--")
    };
    path.canonicalize().is_ok_and(|resolved| resolved.ancestors().any(is_store))
}

/// Starts the file of a model.
pub(crate) fn create_partial_file(path: &Path) -> Result<PartialFile, Fault> {
    PartialFile::create(path).map_err(|error| match error.kind() {
        // These are `PartialFile`'s own refusals, which come with their remedies.
        io::ErrorKind::Other => Fault(error.to_string()),
        _ => unwritable(error),
    })
}

pub(crate) fn unwritable(error: io::Error) -> Fault {
    Fault(format!("cannot be written ({}); make room there, or choose another place", error.kind()))
}

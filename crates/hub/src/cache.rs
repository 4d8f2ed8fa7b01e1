//! The Hugging Face cache. A repository's folder, `models--OWNER--NAME`, holds:
//!
//! | Path | Content |
//! | --- | --- |
//! | `blobs/HASH` | a file's bytes |
//! | `snapshots/COMMIT/FILE` | a link to the blob that the file has in that commit |
//! | `refs/REVISION` | the commit that a branch or a tag stood for |
//! | `listings/COMMIT.json` | the files that the commit has on the hub, as lowbeam records them |
//! | `trees/COMMIT.json` | the same, as `huggingface_hub` records them |
//! | `.no_exist/COMMIT/FILE` | `huggingface_hub`'s mark that the commit has no such file |

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use serde::de::IgnoredAny;

use crate::{
    CachedModel, Error, Result,
    choose::{self, ALWAYS_RECORDED_TEXT_FILES, TEXT_FILES},
    disk::{create_parent, disk_error, entry_names, files_under, read_json, write_atomically},
    hash::is_commit,
    name::{DEFAULT_REVISION, HubName, is_plain_path},
    tower::is_only_for_images,
};

/// What a snapshot must show to count as complete, if there is no listing of its commit's files.
#[derive(Clone, Copy)]
pub(crate) enum Completeness {
    /// Each text file is there, or is marked as absent from the hub.
    Certain,
    /// It is as transformers' `from_pretrained` leaves it, which will do where the hub cannot be asked.
    Likely,
}

/// Whether a folder is a snapshot in some cache, or lies within one.
pub fn is_in_snapshot(folder: &Path) -> bool {
    let is_repository =
        |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("models--"));
    folder.ancestors().skip(1).any(|above| above.ends_with("snapshots") && above.parent().is_some_and(is_repository))
}

/// One repository's part of the cache.
pub(crate) struct RepoCache {
    root: PathBuf,
    locks_folder: PathBuf,
}

/// A complete model, and what it is made of.
pub(crate) struct Found {
    pub model: CachedModel,
    pub commit: String,
    /// Its files in that commit's snapshot.
    pub files: Vec<String>,
}

/// A commit in the cache.
struct Revision {
    /// A ref that stands for the commit, or else the commit itself.
    name: String,
    commit: String,
}

impl RepoCache {
    /// `repo` is `owner/name`.
    pub fn new(cache_folder: &Path, repo: &str) -> Self {
        let folder = format!("models--{}", repo.replace('/', "--"));
        Self { root: cache_folder.join(&folder), locks_folder: cache_folder.join(".locks").join(folder) }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn blob_path(&self, hash: &str) -> PathBuf {
        self.root.join("blobs").join(hash)
    }

    pub fn snapshot_path(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.root.join("listings").join(format!("{commit}.json"))
    }

    fn tree_path(&self, commit: &str) -> PathBuf {
        self.root.join("trees").join(format!("{commit}.json"))
    }

    fn absence_marks_path(&self, commit: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit)
    }

    /// The files that tell about a commit, outside its snapshot: its listings, its marks of absence and its refs.
    pub fn records_of(&self, commit: &str) -> Vec<PathBuf> {
        let mut records = vec![self.listing_path(commit), self.tree_path(commit)];
        let absence_marks = self.absence_marks_path(commit);
        records.extend(files_under(&absence_marks).iter().map(|file| absence_marks.join(file)));
        let refs = self.root.join("refs");
        for revision in files_under(&refs) {
            if self.resolve(&revision).as_deref() == Some(commit) {
                records.push(refs.join(revision));
            }
        }
        records.retain(|record| record.exists());
        records
    }

    /// Waits for the lock that `huggingface_hub` also takes on a blob. It is held until the returned file is closed.
    pub fn lock_blob(&self, hash: &str) -> Result<File> {
        let path = self.locks_folder.join(format!("{hash}.lock"));
        create_parent(&path)?;
        let file = File::options().create(true).truncate(false).write(true).open(&path).map_err(disk_error(&path))?;
        file.lock().map_err(disk_error(&path))?;
        Ok(file)
    }

    pub fn save_listing(&self, commit: &str, files: &BTreeSet<String>) -> Result<()> {
        let json = serde_json::Value::from_iter(files.iter().cloned());
        write_atomically(&self.listing_path(commit), &json.to_string())
    }

    pub fn save_ref(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit {
            return Ok(());
        }
        write_atomically(&self.root.join("refs").join(revision), commit)
    }

    /// Makes a blob appear as a file of a snapshot.
    pub fn link(&self, commit: &str, file: &str, hash: &str) -> Result<()> {
        let blob = self.blob_path(hash);
        let path = self.snapshot_path(commit).join(file);
        // The way up leads out of the file's own folders, the commit's folder and `snapshots`.
        let levels_up = file.matches('/').count() + 2;
        let relative_blob: PathBuf = std::iter::repeat_n("..", levels_up).chain(["blobs", hash]).collect();
        if fs::read_link(&path).is_ok_and(|target| target == relative_blob) {
            return Ok(());
        }
        create_parent(&path)?;
        // The link is made under a temporary name, so that it replaces any old one in a single step.
        let temporary = tempfile::Builder::new()
            .make_in(&self.root, |temporary| link_or_copy(&blob, &relative_blob, temporary))
            .map_err(disk_error(&path))?;
        fs::rename(temporary.path(), &path).map_err(disk_error(&path))
    }

    /// Finds the model if every file of it is here. Otherwise the error says what is not.
    pub fn find(&self, name: &HubName, completeness: Completeness) -> Result<Found> {
        let commit = self.resolve(name.revision()).ok_or_else(|| Error::new("it is not in the cache".into()))?;
        let snapshot = self.snapshot_path(&commit);
        let lacks = |file: &str| Error::new(format!("the cached copy lacks {file}"));
        let mut local_path = |file: &str| {
            let path = snapshot.join(file);
            if path.is_file() { Ok(path) } else { Err(lacks(file)) }
        };
        let on_hub = self.files_on_hub(&commit, completeness);
        let mut chosen = choose::choose(&on_hub, name.tag.as_deref(), &mut local_path)?;
        chosen.files.retain(|file| !is_only_for_images(file) || local_path(file).is_ok());
        let mut bytes = 0;
        for file in &chosen.files {
            bytes += fs::metadata(local_path(file)?).map_err(|_| lacks(file))?.len();
        }
        let model = CachedModel { name: name.to_string(), bytes, path: chosen.path_in(&snapshot) };
        Ok(Found { model, commit, files: chosen.files })
    }

    /// The commit that a revision stands for.
    fn resolve(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let saved = fs::read_to_string(self.root.join("refs").join(revision)).ok()?;
        let commit = saved.trim();
        is_commit(commit).then(|| commit.to_owned())
    }

    /// The files that a commit has on the hub, as far as the cache can tell.
    fn files_on_hub(&self, commit: &str, completeness: Completeness) -> BTreeSet<String> {
        let mut files = self.read_listing(commit).unwrap_or_else(|| self.infer_listing(commit, completeness));
        files.retain(|file| is_plain_path(file));
        files
    }

    /// Reads our listing, or else the one that `huggingface_hub` keeps.
    fn read_listing(&self, commit: &str) -> Option<BTreeSet<String>> {
        #[derive(serde::Deserialize)]
        struct Tree {
            files: BTreeMap<String, IgnoredAny>,
        }
        if let Ok(files) = read_json(&self.listing_path(commit)) {
            return Some(files);
        }
        let tree: Tree = read_json(&self.tree_path(commit)).ok()?;
        Some(tree.files.into_keys().collect())
    }

    /// Assumes that the hub has the snapshot's files, and each expected text file that is not marked as absent.
    fn infer_listing(&self, commit: &str, completeness: Completeness) -> BTreeSet<String> {
        let expected: &[&str] = match completeness {
            Completeness::Certain => &TEXT_FILES,
            Completeness::Likely => &ALWAYS_RECORDED_TEXT_FILES,
        };
        let absence_marks = self.absence_marks_path(commit);
        let mut files = BTreeSet::from_iter(files_under(&self.snapshot_path(commit)));
        for &file in expected {
            if !absence_marks.join(file).exists() {
                files.insert(file.to_owned());
            }
        }
        files
    }

    /// Each cached commit once. Of several names for one, `main` is preferred, and then any other ref.
    fn revisions(&self) -> Vec<Revision> {
        let mut names = files_under(&self.root.join("refs"));
        names.sort_by_key(|name| name != DEFAULT_REVISION);
        names.extend(entry_names(&self.root.join("snapshots")));
        let mut seen_commits = BTreeSet::new();
        let mut revisions = Vec::new();
        for name in names {
            if let Some(commit) = self.resolve(&name)
                && seen_commits.insert(commit.clone())
            {
                revisions.push(Revision { name, commit });
            }
        }
        revisions
    }

    /// The complete models of all cached revisions. `repo` is the name that this was made with.
    pub fn complete_models(&self, repo: &str) -> Vec<Found> {
        let mut models = Vec::new();
        for Revision { name, commit } in self.revisions() {
            let revision = (name != DEFAULT_REVISION).then_some(name);
            let files = self.files_on_hub(&commit, Completeness::Likely);
            let snapshot = self.snapshot_path(&commit);
            for tag in choose::tags(&files, |first_file| snapshot.join(first_file).exists()) {
                let name = HubName { repo: repo.to_owned(), tag, revision: revision.clone() };
                models.extend(self.find(&name, Completeness::Likely).ok());
            }
        }
        models
    }
}

/// The complete models in the whole cache, sorted by name. A cache that does not exist has none.
pub(crate) fn list(cache_folder: &Path) -> Result<Vec<CachedModel>> {
    if let Err(error) = fs::read_dir(cache_folder)
        && error.kind() != io::ErrorKind::NotFound
    {
        return Err(disk_error(cache_folder)(error));
    }
    let mut models = Vec::new();
    for folder in entry_names(cache_folder) {
        if let Some(escaped_repo) = folder.strip_prefix("models--") {
            let repo = escaped_repo.replace("--", "/");
            let complete = RepoCache::new(cache_folder, &repo).complete_models(&repo);
            models.extend(complete.into_iter().map(|found| found.model));
        }
    }
    models.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(models)
}

/// Creates `path` as a symbolic link to `relative_blob`. Where the system has none, it is a hard link or else a copy.
fn link_or_copy(blob: &Path, relative_blob: &Path, path: &Path) -> io::Result<()> {
    #[cfg(unix)]
    use std::os::unix::fs::symlink;
    #[cfg(windows)]
    use std::os::windows::fs::symlink_file as symlink;

    match symlink(relative_blob, path).or_else(|_| fs::hard_link(blob, path)) {
        Ok(()) => {}
        // A copy would overwrite what is there. On this error the caller tries another name.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Err(error),
        Err(_) => {
            fs::copy(blob, path)?;
        }
    }
    Ok(())
}

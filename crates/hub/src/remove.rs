//! Removes models from the Hugging Face cache.
//!
//! Several snapshots and files may share a blob, so a blob goes only with the last link to it. No link is followed out
//! of the repository's folder: what a user has linked into the cache from elsewhere stays where it is.

use std::{
    collections::BTreeSet,
    fs::{self, Metadata},
    path::{Path, PathBuf},
};

use crate::{
    Error, Result,
    cache::{Completeness, RepoCache},
    disk::{disk_error, entry_names, files_under},
    hash::{has_hash, is_blob_hash},
    name::HubName,
};

/// What a removal did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Removal {
    /// What was removed: a model's name as the list of the cache gives it, or a repository's.
    pub name: String,
    /// The `owner/name` of its repository.
    pub repository: String,
    pub freed_bytes: u64,
    /// What the cache still holds of that repository: other models, unfinished downloads and other programs' files.
    pub remaining_bytes: u64,
}

/// Removes the files of the one model that the name means.
pub(crate) fn remove_model(cache_folder: &Path, name: &HubName) -> Result<Removal> {
    let cache = RepoCache::new(cache_folder, &name.repo);
    let models = cache.complete_models(&name.repo);
    let Ok(mut found) = cache.find(name, Completeness::Likely) else {
        return Err(explain_absence(&cache, &name.repo, models.into_iter().map(|other| other.model.name).collect()));
    };
    // The quantisations of a model share its vision tower, which goes with the last of them.
    for other in models.iter().filter(|other| other.commit == found.commit && other.model.path != found.model.path) {
        found.files.retain(|file| !other.files.contains(file));
    }
    let mut listed = models.into_iter().map(|other| other.model);
    let listed = listed.find(|model| model.path == found.model.path).unwrap_or(found.model);
    let root = cache.root().canonicalize().map_err(disk_error(cache.root()))?;
    let snapshot = cache.snapshot_path(&found.commit);
    let files: Vec<PathBuf> = found.files.iter().map(|file| snapshot.join(file)).collect();
    if let Some(outside) = files.iter().find(|file| !lies_in(file, &root)) {
        let message = format!("{} is in a folder that links out of the cache; delete it yourself", outside.display());
        return Err(Error::new(message));
    }

    // The links go first, so that a removal which is interrupted leaves no model that seems complete.
    let mut blobs: BTreeSet<String> = files.iter().filter_map(|file| blob_of(&cache, file)).collect();
    let mut freed_bytes = 0;
    for file in &files {
        freed_bytes += remove_file(file)?;
    }
    let snapshots = cache.root().join("snapshots");
    for blob in files_under(&snapshots).iter().filter_map(|file| linked_blob(&snapshots.join(file))) {
        blobs.remove(&blob);
    }
    for hash in blobs {
        let blob = cache.blob_path(&hash);
        if lies_in(&blob, &root) && fs::symlink_metadata(&blob).is_ok() {
            freed_bytes += remove_file(&blob)?;
        }
    }

    remove_empty_folders(&snapshot);
    if !snapshot.exists() {
        for record in cache.records_of(&found.commit).iter().filter(|record| lies_in(record, &root)) {
            fs::remove_file(record).map_err(disk_error(record))?;
        }
    }
    if files_under(&root).is_empty() {
        remove_empty_folders(cache.root());
    }
    Ok(Removal { name: listed.name, repository: name.repo.clone(), freed_bytes, remaining_bytes: bytes_under(&root) })
}

/// Removes all that the cache holds of a repository.
pub(crate) fn remove_repository(cache_folder: &Path, name: &HubName) -> Result<Removal> {
    let repo = &name.repo;
    if name.tag.is_some() || name.revision.is_some() {
        return Err(Error::new(format!("--all takes every tag and revision; write only {repo}, or leave --all out")));
    }
    let cache = RepoCache::new(cache_folder, repo);
    let root = cache.root();
    if fs::symlink_metadata(root).is_err() {
        return Err(explain_absence(&cache, repo, Vec::new()));
    }
    let freed_bytes = bytes_under(root);
    fs::remove_dir_all(root).map_err(disk_error(root))?;
    Ok(Removal { name: repo.clone(), repository: repo.clone(), freed_bytes, remaining_bytes: 0 })
}

/// The error for a name that means no complete model. `others` are the repository's models that the cache has.
fn explain_absence(cache: &RepoCache, repo: &str, others: Vec<String>) -> Error {
    Error::new(if !others.is_empty() {
        format!("it is not downloaded; the cache has {}", others.join(", "))
    } else if cache.root().exists() {
        format!("the cache has no complete model of that name; `lowbeam rm --all {repo}` removes what it has")
    } else {
        "it is not downloaded, as `lowbeam list` shows".into()
    })
}

/// Whether the folder that holds `path` is in `root`, once all links are resolved. `root` must be canonical.
fn lies_in(path: &Path, root: &Path) -> bool {
    path.parent().and_then(|folder| folder.canonicalize().ok()).is_some_and(|folder| folder.starts_with(root))
}

/// The hash of the blob that a file of a snapshot is a symbolic link to.
fn linked_blob(file: &Path) -> Option<String> {
    let hash = fs::read_link(file).ok()?.file_name()?.to_str()?.to_owned();
    is_blob_hash(&hash).then_some(hash)
}

/// The hash of the blob that a file of a snapshot stands for. Only its content tells that of a hard link or a copy.
fn blob_of(cache: &RepoCache, file: &Path) -> Option<String> {
    if file.is_symlink() {
        return linked_blob(file);
    }
    let file_bytes = fs::metadata(file).ok()?.len();
    entry_names(&cache.root().join("blobs")).into_iter().find(|hash| {
        is_blob_hash(hash)
            && fs::metadata(cache.blob_path(hash)).is_ok_and(|blob| blob.len() == file_bytes)
            && has_hash(file, hash).unwrap_or(false)
    })
}

/// Removes a file or a link, and returns the bytes that this frees.
fn remove_file(path: &Path) -> Result<u64> {
    let metadata = fs::symlink_metadata(path).map_err(disk_error(path))?;
    fs::remove_file(path).map_err(disk_error(path))?;
    Ok(if metadata.is_file() && hard_links(&metadata) == 1 { metadata.len() } else { 0 })
}

/// The bytes of the files in a folder and below it. A file with several hard links is shared out among them.
fn bytes_under(path: &Path) -> u64 {
    match fs::symlink_metadata(path) {
        Ok(metadata) if metadata.is_dir() => entry_names(path).iter().map(|name| bytes_under(&path.join(name))).sum(),
        Ok(metadata) if metadata.is_file() => metadata.len() / hard_links(&metadata).max(1),
        _ => 0,
    }
}

#[cfg(unix)]
fn hard_links(metadata: &Metadata) -> u64 {
    std::os::unix::fs::MetadataExt::nlink(metadata)
}

/// The standard library cannot count them on other systems.
#[cfg(not(unix))]
fn hard_links(_: &Metadata) -> u64 {
    1
}

/// Removes the folders below `folder` that hold no file, and then that one if it holds none.
fn remove_empty_folders(folder: &Path) {
    if !fs::symlink_metadata(folder).is_ok_and(|metadata| metadata.is_dir()) {
        return;
    }
    for name in entry_names(folder) {
        remove_empty_folders(&folder.join(name));
    }
    // This fails for a folder that is not empty.
    let _ = fs::remove_dir(folder);
}

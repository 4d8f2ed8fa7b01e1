//! The Hugging Face cache: `blobs/HASH`, `snapshots/COMMIT/FILE` linking to them, and `refs/REVISION`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, BufReader, Read, Write},
    path::{Path, PathBuf},
};

use serde::de::{DeserializeOwned, IgnoredAny};

use crate::{
    Cached, Error, HubName, Result,
    choose::{self, TEXT_FILES},
    disk_error,
    name::{is_commit, is_plain_path},
};

/// The most that is read of a file listing or a shard index.
pub(crate) const MAX_JSON_BYTES: u64 = 64 << 20;
/// How deep the cache's folders are searched.
const MAX_DEPTH: usize = 8;

/// How much a snapshot without a listing must show to count as whole.
#[derive(Clone, Copy)]
pub(crate) enum Proof {
    /// Each text file is there, or is recorded as absent from the hub.
    Full,
    /// It is as transformers' `from_pretrained` leaves it, which will do where the hub cannot be asked.
    Pretrained,
}

/// One repository's part of the cache.
pub(crate) struct Repo {
    root: PathBuf,
    locks: PathBuf,
}

impl Repo {
    pub fn new(cache: &Path, repo: &str) -> Self {
        let folder = format!("models--{}", repo.replace('/', "--"));
        Self { root: cache.join(&folder), locks: cache.join(".locks").join(folder) }
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.root.join("blobs").join(hash)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.root.join("listings").join(format!("{commit}.json"))
    }

    /// Waits for the lock that `huggingface_hub` also takes on a blob. It ends with the file, or with the process.
    pub fn lock(&self, hash: &str) -> Result<File> {
        let path = self.locks.join(format!("{hash}.lock"));
        make_parent(&path)?;
        let file = File::options().create(true).truncate(false).write(true).open(&path).map_err(disk_error(&path))?;
        file.lock().map_err(disk_error(&path))?;
        Ok(file)
    }

    pub fn save_listing(&self, commit: &str, files: &BTreeSet<String>) -> Result<()> {
        save(&self.listing_path(commit), &serde_json::Value::from_iter(files.iter().cloned()).to_string())
    }

    pub fn save_ref(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit { Ok(()) } else { save(&self.root.join("refs").join(revision), commit) }
    }

    /// Makes a blob appear in a snapshot: a relative symbolic link, else a hard link, else a copy.
    pub fn link(&self, commit: &str, file: &str, hash: &str) -> Result<()> {
        #[cfg(unix)]
        use std::os::unix::fs::symlink;
        #[cfg(windows)]
        use std::os::windows::fs::symlink_file as symlink;

        let (blob, path) = (self.blob(hash), self.snapshot(commit).join(file));
        let target: PathBuf = std::iter::repeat_n("..", file.split('/').count() + 1).chain(["blobs", hash]).collect();
        if fs::read_link(&path).is_ok_and(|old| old == target) {
            return Ok(());
        }
        make_parent(&path)?;
        let make = |temporary: &Path| {
            symlink(&target, temporary).or_else(|_| fs::hard_link(&blob, temporary)).or_else(|error| {
                if error.kind() == io::ErrorKind::AlreadyExists {
                    Err(error)
                } else {
                    fs::copy(&blob, temporary).map(drop)
                }
            })
        };
        let temporary = tempfile::Builder::new().make_in(&self.root, make).map_err(disk_error(&path))?;
        fs::rename(temporary.path(), &path).map_err(disk_error(&path))
    }

    /// The model, if every file of it is here; otherwise the error says what is not.
    pub fn find(&self, name: &HubName, proof: Proof) -> Result<Cached> {
        let commit = self.commit(name.revision()).ok_or_else(|| Error("it is not in the cache".into()))?;
        let snapshot = self.snapshot(&commit);
        let lacks = |file: &str| Error(format!("the cached copy lacks {file}"));
        let mut get = |file: &str| Some(snapshot.join(file)).filter(|path| path.is_file()).ok_or_else(|| lacks(file));
        let choice = choose::choose(&self.files(&commit, proof), name.tag.as_deref(), &mut get)?;
        let mut bytes = 0;
        for file in &choice.files {
            bytes += fs::metadata(get(file)?).map_err(|_| lacks(file))?.len();
        }
        Ok(Cached { name: name.to_string(), bytes, path: choice.path_in(&snapshot) })
    }

    fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let saved = fs::read_to_string(self.root.join("refs").join(revision)).ok()?;
        Some(saved.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    /// The files that a commit has on the hub: from our listing, or from the one that `huggingface_hub` keeps.
    /// Without either, those in the snapshot, and each text file that `proof` covers and that is not recorded as absent from the hub.
    fn files(&self, commit: &str, proof: Proof) -> BTreeSet<String> {
        #[derive(serde::Deserialize)]
        struct Tree {
            files: BTreeMap<String, IgnoredAny>,
        }
        let tree = self.root.join("trees").join(format!("{commit}.json"));
        let mut files: BTreeSet<String> = read_json(&self.listing_path(commit))
            .or_else(|_| read_json(&tree).map(|tree: Tree| tree.files.into_keys().collect()))
            .unwrap_or_else(|_| {
                let absent = self.root.join(".no_exist").join(commit);
                let covered = match proof {
                    Proof::Full => &TEXT_FILES[..],
                    Proof::Pretrained => &TEXT_FILES[..3],
                };
                let expected = covered.iter().filter(|file| !absent.join(file).exists()).map(|&file| file.to_owned());
                files_under(&self.snapshot(commit), MAX_DEPTH).into_iter().chain(expected).collect()
            });
        files.retain(|file| is_plain_path(file));
        files
    }

    /// Each cached commit, with a name for it: its ref, else itself. `main` comes first.
    fn revisions(&self) -> Vec<(String, String)> {
        let mut names = files_under(&self.root.join("refs"), MAX_DEPTH);
        names.sort_by_key(|name| name != "main");
        names.extend(entries(&self.root.join("snapshots")));
        let mut seen = BTreeSet::new();
        let named = names.into_iter().filter_map(|name| Some((self.commit(&name)?, name)));
        named.filter(|(commit, _)| seen.insert(commit.clone())).collect()
    }
}

pub(crate) fn list(cache: &Path) -> Result<Vec<Cached>> {
    match fs::read_dir(cache) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(disk_error(cache)(error)),
        _ => {}
    }
    let mut models = Vec::new();
    for folder in entries(cache) {
        let Some(name) = folder.strip_prefix("models--").map(|name| name.replace("--", "/")) else { continue };
        let repo = Repo::new(cache, &name);
        for (commit, revision) in repo.revisions() {
            let revision = Some(revision).filter(|revision| revision != "main");
            for tag in
                choose::tags(&repo.files(&commit, Proof::Pretrained), |file| repo.snapshot(&commit).join(file).exists())
            {
                models.extend(
                    repo.find(&HubName { repo: name.clone(), tag, revision: revision.clone() }, Proof::Pretrained),
                );
            }
        }
    }
    models.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(models)
}

fn entries(folder: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}

/// Relative paths, joined by `/` as on the hub.
fn files_under(folder: &Path, depth: usize) -> Vec<String> {
    let mut files = Vec::new();
    for name in entries(folder) {
        let path = folder.join(&name);
        if !path.is_dir() {
            files.push(name);
        } else if depth > 0 {
            files.extend(files_under(&path, depth - 1).iter().map(|file| format!("{name}/{file}")));
        }
    }
    files
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let file = File::open(path).map_err(disk_error(path))?;
    serde_json::from_reader(BufReader::new(file.take(MAX_JSON_BYTES)))
        .map_err(|error| Error(format!("{} is damaged or over {} MiB: {error}", path.display(), MAX_JSON_BYTES >> 20)))
}

pub(crate) fn make_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(disk_error(parent)))
}

/// Replaces a small file in one step, unless it already holds `text`.
fn save(path: &Path, text: &str) -> Result<()> {
    if fs::read_to_string(path).is_ok_and(|old| old == text) {
        return Ok(());
    }
    make_parent(path)?;
    let write = || {
        // `create_new` follows the umask, so a shared cache stays readable; a plain temporary file is private.
        let mut file =
            tempfile::Builder::new().make_in(path.parent().unwrap_or(path), |path| File::create_new(path))?;
        file.write_all(text.as_bytes())?;
        file.persist(path).map(drop).map_err(|error| error.error)
    };
    write().map_err(disk_error(path))
}
